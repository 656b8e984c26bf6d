"""One submission of equal glideins, as an adapter gets it."""

import math
import string
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from glideway.client.glidein_settings import Kind
from glideway.common.messages.glideins import Shape


@dataclass(frozen=True)
class Launch:
    tag: str  # letters, digits and dots; it must come back as each job's `label`
    kind: Kind
    queue: str  # empty for the scheduler's default
    shape: Shape
    count: int
    body: str  # bash, without a `#!` line or directives
    log_dir: Path  # each glidein's output goes to <log_dir>/<tag>.<any unique text>.log
    inputs: tuple[Path, ...] = ()  # where nodes share no files: to put in the working folder

    @property
    def memory_mb(self) -> int:
        """To ask of the scheduler: the jobs' memory and, where limits allow, the worker's own."""
        sizing = self.kind.sizing
        most = min(sizing.largest.memory_mb, self.shape.cpus * sizing.memory_per_core or math.inf)
        padded = math.ceil(self.shape.memory_mb * self.kind.memory_margin)
        return max(self.shape.memory_mb, int(min(padded, most)))

    def directives(self, for_size: Sequence[str]) -> list[str]:
        """The adapter's templates for the size, or the site's instead; then the site's lines.

        A template that names {gpus} is left out for a glidein without any, one with
        {if_no_gpus} for a glidein with some, and one with {if_multicore} for a single CPU.
        """
        templates = for_size if self.kind.size_directives is None else self.kind.size_directives
        values = self._placeholders()
        unmet = {"if_no_gpus" if self.shape.gpus else "gpus"}
        if self.shape.cpus == 1:
            unmet.add("if_multicore")
        wanted = [template for template in templates if unmet.isdisjoint(_names_in(template))]
        return [template.format(**values) for template in wanted] + self.kind.directives

    def _placeholders(self) -> dict[str, object]:
        shape = self.shape
        memory_per_cpu = math.ceil(self.memory_mb / shape.cpus)
        minutes, seconds = divmod(shape.walltime, 60)
        return {
            "cpus": shape.cpus,
            "gpus": shape.gpus,
            "memory_mb": self.memory_mb,
            "memory_kb": self.memory_mb * 1024,
            "memory_per_cpu_mb": memory_per_cpu,
            "memory_per_cpu_kb": memory_per_cpu * 1024,
            "disk_mb": shape.disk_mb,
            "disk_per_cpu_mb": math.ceil(shape.disk_mb / shape.cpus),
            "walltime_seconds": shape.walltime,
            "walltime_minutes": math.ceil(shape.walltime / 60),
            "walltime_hms": f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}",
            "if_no_gpus": "",
            "if_multicore": "",
        }


def _names_in(template: str) -> list[str | None]:
    return [name for _, name, _, _ in string.Formatter().parse(template)]
