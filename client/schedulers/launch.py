"""`Launch`, what an adapter is asked to submit."""

import math
import string
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from glideway.client.glidein_settings import Kind
from glideway.common.messages.glideins import Shape


@dataclass(frozen=True)
class Launch:
    """One submission of `count` equal glideins."""

    tag: str  # letters, digits and dots; `read` must return it as each job's `label`
    kind: Kind  # the site's settings for these glideins, such as `submit_arguments`
    queue: str  # empty for the scheduler's default
    shape: Shape  # the CPUs, memory, disk, GPUs and walltime of one glidein
    count: int  # always 1 for an adapter without `has_arrays`
    body: str  # the script, in bash, without a `#!` line or directives
    log_dir: Path  # each glidein's output must go to <log_dir>/<tag>.<any unique text>.log
    inputs: tuple[Path, ...] = ()  # without `shares_files`: files to copy to the job's folder
    can_retire: bool = False  # whether `body` polls the adapter's `retire_test`

    @property
    def memory_mb(self) -> int:
        """The memory to ask of the scheduler, for one glidein.

        It is the shape's memory plus a margin for the worker itself, as far as the kind's limits
        allow.
        """
        return self.kind.memory_for(self.shape)

    def directives(self, for_size: Sequence[str]) -> list[str]:
        """Returns the script's directives: those for the size, and then the site's own.

        `for_size` holds the adapter's templates, such as "#SBATCH --mem={memory_mb}M". A site's
        `size_directives` replace them. `_placeholders` lists what a template may name.

        A template with {gpus} is left out for a glidein without GPUs, one with {if_no_gpus} for a
        glidein with GPUs, and one with {if_multicore} for a glidein with a single CPU.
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
            "memory_per_cpu_bytes": memory_per_cpu * 1024**2,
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
