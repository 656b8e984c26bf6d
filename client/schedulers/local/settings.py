"""The table [local] of a site's settings."""

from dataclasses import dataclass
from typing import Annotated

from glideway.common.config.loader import between
from glideway.common.config.units import Megabytes


@dataclass(frozen=True)
class LocalSettings:
    cpus: Annotated[int, between(1, 1e6)] | None = None
    memory: Megabytes | None = None
    gpus: Annotated[int, between(0, 1e3)] = 0
