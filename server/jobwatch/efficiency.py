"""What a watched job has used, from all of its samples, and how that compares with its request."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from glideway.common.messages.jobwatch import Request, Sample


class Efficiency(Struct):
    """What a job has used. A share of 1 is all that it requested, and None means unknown."""

    mean_cpus: float | None
    cpu_share: float | None
    peak_memory_mb: float  # the sum of the nodes' peaks
    memory_share: float | None
    read_bytes: float | None
    written_bytes: float | None
    mean_gpus: float | None
    gpu_share: float | None


class Consumption(Struct):
    """The totals of one job on one node."""

    requested: Request = Request()
    first: float = 0
    last: float = 0
    ended: bool = False
    charted: bool = False  # whether it has series in Graphite
    cpu_seconds: float = 0
    peak_memory_mb: float = 0
    read_bytes: float | None = None
    written_bytes: float | None = None
    gpu_seconds: float | None = None

    def add(self, sample: Sample) -> None:
        def grown(amount: float | None, rate: float | None) -> float | None:
            return total([amount, rate and rate * sample.seconds])

        self.first, self.last = self.first or max(1, sample.time - sample.seconds), sample.time
        self.cpu_seconds += sample.cpus * sample.seconds
        self.peak_memory_mb = max(self.peak_memory_mb, sample.memory_mb)
        self.read_bytes = grown(self.read_bytes, sample.read_rate)
        self.written_bytes = grown(self.written_bytes, sample.write_rate)
        self.gpu_seconds = grown(self.gpu_seconds, sample.gpus)


def total(values: Iterable[float | None]) -> float | None:
    """Returns the sum of the known values, or None if none is known."""
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def efficiency(nodes: Sequence[Consumption], requested: Request) -> Efficiency:
    """Returns what a job has used on all of its nodes.

    Means are over the whole job's time, since a node is held even while it does nothing.
    """
    seconds = max(each.last for each in nodes) - min(each.first for each in nodes)
    cpus = _ratio(sum(each.cpu_seconds for each in nodes), seconds)
    gpus = _ratio(total(each.gpu_seconds for each in nodes), seconds)
    memory = sum(each.peak_memory_mb for each in nodes)
    return Efficiency(
        mean_cpus=cpus,
        cpu_share=_ratio(cpus, requested.cpus),
        peak_memory_mb=memory,
        memory_share=_ratio(memory, requested.memory_mb),
        read_bytes=total(each.read_bytes for each in nodes),
        written_bytes=total(each.written_bytes for each in nodes),
        mean_gpus=gpus,
        gpu_share=_ratio(gpus, requested.gpus),
    )


def _ratio(part: float | None, whole: float) -> float | None:
    return part / whole if part is not None and whole > 0 else None
