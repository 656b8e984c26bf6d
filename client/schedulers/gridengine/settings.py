"""The table [gridengine] of a site's settings."""

import re
from dataclasses import dataclass
from typing import Annotated


def _gridengine_name(value: object) -> str:
    if not re.fullmatch(r"[\w*][\w.*-]*", name := str(value).strip()):
        raise ValueError("not a name; use one that `qconf -spl` or `qconf -sc` lists")
    return name


@dataclass(frozen=True)
class GridEngineSettings:
    parallel_environment: Annotated[str, _gridengine_name] = "smp"
    memory_resource: Annotated[str, _gridengine_name] = "h_vmem"
    gpu_resource: Annotated[str, _gridengine_name] = "gpu"
    accounting: bool = True
