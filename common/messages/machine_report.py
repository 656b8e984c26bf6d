"""A machine and job report, as a site sends it. None is unknown."""

from typing import Annotated

from msgspec import Meta, Struct

from glideway.common.messages.fields import MAX_COUNT, Count, Name, Time

MAX_GROUPS = 200
Quantity = Annotated[float, Meta(ge=0, le=MAX_COUNT)]


class Amounts(Struct, frozen=True, gc=False, omit_defaults=True):
    cpus: Quantity | None = None
    memory_mb: Quantity | None = None
    disk_mb: Quantity | None = None


class GroupUsage(Struct, omit_defaults=True):
    """One queue, partition or client group."""

    claimed: Count | None = None  # machines that hold a job
    unclaimed: Count | None = None
    closed: Count | None = None  # hold no job and would start none; in no other number
    available: Amounts = Amounts()  # all that the machines have, reserved or not
    reserved: Amounts = Amounts()
    used: Amounts = Amounts()
    idle: Count | None = None
    running: Count | None = None
    held: Count | None = None
    queue_time: Time | None = None  # the mean over idle and running jobs
    run_time: Time | None = None  # the mean over running jobs


class MachineReport(Struct):
    time: Time  # by the site's own clock, which decided that it was due
    groups: Annotated[dict[Name, GroupUsage], Meta(max_length=MAX_GROUPS)]


def period_start(time: float, interval: float) -> int:
    """Periods count from 1970, so every process agrees on them, and hours are the clock's."""
    return int(time // interval * interval)
