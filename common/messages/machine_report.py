"""A machine and job report, as a site sends it. None is unknown."""

from typing import Annotated

from msgspec import Meta, Struct

from glideway.common.messages.fields import MAX_COUNT, Count, Name, Time

MAX_GROUPS = 200
Quantity = Annotated[float, Meta(ge=0, le=MAX_COUNT)]


class Amounts(Struct, frozen=True, gc=False, omit_defaults=True):
    """CPUs, memory and disk, summed over machines."""

    cpus: Quantity | None = None
    memory_mb: Quantity | None = None
    disk_mb: Quantity | None = None


class GroupUsage(Struct, omit_defaults=True):
    """The machines and jobs of one queue, partition or client group."""

    claimed: Count | None = None  # machines that hold a job
    unclaimed: Count | None = None
    closed: Count | None = None  # empty and starting no job; left out of the other numbers
    available: Amounts = Amounts()  # all that the machines have, reserved or not
    reserved: Amounts = Amounts()
    used: Amounts = Amounts()
    idle: Count | None = None
    running: Count | None = None
    held: Count | None = None
    queue_time: Time | None = None  # the mean over idle and running jobs
    run_time: Time | None = None  # the mean over running jobs


class MachineReport(Struct):
    """The use of a site's machines at one time, by group."""

    time: Time  # by the site's clock, without correction
    groups: Annotated[dict[Name, GroupUsage], Meta(max_length=MAX_GROUPS)]


def period_start(time: float, interval: float) -> int:
    """Returns the start of the reporting period that contains `time`.

    Periods count from 1970, so all processes agree on them, and hourly ones begin on the hour.
    """
    return int(time // interval * interval)
