"""The table [local] of a site's settings."""

from dataclasses import dataclass
from typing import Annotated

from glideway.common.config.loader import between
from glideway.common.config.units import Megabytes


@dataclass(frozen=True)
class LocalSettings:
    """What the queue's jobs may use together. By default: all CPUs and memory, and no GPU."""

    cpus: Annotated[int, between(1, 1e6)] | None = None
    memory: Megabytes | None = None
    gpus: Annotated[int, between(0, 1e3)] = 0
