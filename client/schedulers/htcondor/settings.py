"""The table [htcondor] of a site's settings."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HTCondorSettings:
    schedd: str | None = None
    collector: str | None = None
    partition_attribute: str | None = None
    machine_attribute: str | None = None  # None is `partition_attribute`
