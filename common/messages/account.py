"""The jobs of the account that a job router uses, as sites report them. They hold no name."""

from typing import Annotated

from msgspec import Meta, Struct

from glideway.common.messages.fields import Count, Name, Time
from glideway.common.messages.job_events import Start

MAX_ACCOUNT_EVENTS = 200


class Arrival(Struct, frozen=True, array_like=True):
    """`count` identical jobs that entered the queue."""

    submitted_at: Time  # by the scheduler's clock; it serves only to find these jobs' starts
    cpus: Count
    gpus: Count
    walltime: Count  # as requested; 0 if unknown
    ago: Time  # how long before the report they arrived
    count: Count = 1


class AccountStart(Start, frozen=True):
    """A start of the account's jobs, with the `submitted_at` of their arrival."""

    submitted_at: Time = 0


class AccountJobs(Struct, omit_defaults=True):
    """The account's jobs in one partition, or at the whole site."""

    idle: Count = 0
    idle_cpus: Count = 0
    max_idle_time: Time = 0
    running: Count = 0
    running_cpus: Count = 0
    avg_time_left: Time = 0  # until the running jobs reach their time limits; 0 if none has one
    # Since the previous report, the earliest first.
    arrivals: Annotated[list[Arrival], Meta(max_length=MAX_ACCOUNT_EVENTS)] = []
    starts: Annotated[list[AccountStart], Meta(max_length=MAX_ACCOUNT_EVENTS)] = []


class Account(Struct):
    """The account's jobs at a site. It has none in a partition that is not listed."""

    total: AccountJobs
    partitions: dict[Name, AccountJobs] = {}

    def jobs_in(self, partition: str) -> AccountJobs:
        """Returns the jobs in a partition, or all of them for the name ""."""
        return self.partitions.get(partition, AccountJobs()) if partition else self.total
