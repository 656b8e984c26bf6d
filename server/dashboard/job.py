"""The page of one watched job."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from glideway.common.messages.jobwatch import Sample
from glideway.server.dashboard import charts
from glideway.server.dashboard.base import PageError, ReaderPage
from glideway.server.dashboard.charts import number, share, size
from glideway.server.dashboard.history import Series
from glideway.server.jobwatch.watched_jobs import WatchedJob

_WASTEFUL = 0.5  # a job that uses less than this share of its request gets advice
_LONG_ENOUGH = 600  # seconds; a younger job may still be starting up, so it gets no advice
_MB = 2**20


class JobPage(ReaderPage):
    """`/job`: what a watched job has used, beside what it requested."""

    async def get(self) -> None:
        key = [self.get_query_argument(name, "", strip=False) for name in ("site", "cluster", "id")]
        watched = self.dashboard.watched_jobs
        if not (found := await self.dashboard.page_store.run(lambda s: watched.load(s, *key))):
            raise PageError(404, "This job was not watched, or its samples are no longer kept.")
        job, samples = found
        await self.render(
            "job.html",
            job=job,
            advice=list(_advice(job)),
            tiles=list(_tiles(job)),
            charts=list(_charts(job, samples)),
        )


def _tiles(job: WatchedJob) -> Iterator[tuple[str, str, str]]:
    used, asked = job.efficiency, job.requested
    yield "CPU use", share(used.cpu_share), f"{number(used.mean_cpus)} of {asked.cpus} on average"
    peak = f"{size(used.peak_memory_mb)} of {size(asked.memory_mb or None)} at the peak"
    yield "Memory use", share(used.memory_share), peak
    if asked.gpus:
        mean = f"{number(used.mean_gpus)} of {asked.gpus} on average"
        yield "GPU use", share(used.gpu_share), mean
    for label, amount in ("Read", used.read_bytes), ("Written", used.written_bytes):
        yield label, size(amount and amount / _MB), "in all"


def _advice(job: WatchedJob) -> Iterator[str]:
    used = job.efficiency
    shares = {"CPUs": used.cpu_share, "memory": used.memory_share, "GPUs": used.gpu_share}
    idle = [name for name, part in shares.items() if part is not None and part < _WASTEFUL]
    if idle and (job.ended or job.last - job.first > _LONG_ENOUGH):
        yield f"It used under half of its {' and '.join(idle)}. A smaller request may start sooner."


def _charts(job: WatchedJob, samples: Sequence[Sample]) -> Iterator[charts.Chart]:
    asked = job.requested
    plots: list[tuple[str, str, float, Callable[[float | None], str], float]] = [
        ("CPUs", "cpus", 1, number, asked.cpus),
        ("Memory", "memory_mb", 1, size, asked.memory_mb),
        ("GPUs", "gpus", 1, number, asked.gpus),
        ("GPU memory", "gpu_memory_mb", 1, size, 0),
        ("Read per second", "read_rate", _MB, size, 0),
        ("Written per second", "write_rate", _MB, size, 0),
    ]
    for title, field, unit, label, limit in plots:
        if series := _series(samples, field, unit):
            yield charts.draw(title, series, job.first, job.last, label, limit)


def _series(samples: Sequence[Sample], field: str, unit: float) -> Series:
    """Returns one field of the samples as a series, broken where samples are missing.

    A long job's samples are thinned out, so a gap is judged by their median distance.
    """
    distances = sorted(b.time - a.time for a, b in pairwise(samples))
    longest = 2.5 * distances[len(distances) // 2] if distances else 0
    runs: Series = []
    for sample in samples:
        if (value := getattr(sample, field)) is not None:
            if not runs or sample.time - runs[-1][-1][0] > longest:
                runs.append([])
            runs[-1].append((sample.time, value / unit))
    return runs
