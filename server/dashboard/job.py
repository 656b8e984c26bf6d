"""The page of one watched job."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median_low

from glideway.common.messages.jobwatch import Sample
from glideway.common.text import format_time
from glideway.server.dashboard.base import PageError, link
from glideway.server.dashboard.charts import (
    NUMBER,
    SIZE,
    Chart,
    Line,
    Panel,
    Series,
    duration,
    number,
    share,
    size,
)
from glideway.server.dashboard.site import ChartPage
from glideway.server.jobwatch.watched_jobs import WatchedJob

_WASTEFUL = 0.5  # a job that uses less than this share of its request gets advice
_LONG_ENOUGH = 600  # seconds; a younger job may still be starting up, so it gets no advice
_GAP_DISTANCES = 2.5  # so many usual distances without a sample are a gap
_MB = 2**20


class JobPage(ChartPage):
    """`/job`: what a watched job has used, beside what it requested."""

    async def get(self) -> None:
        if not self.trusted:
            self.set_status(401)
            await self.render("sign-in.html", problem="Watched jobs are for signed-in readers.")
            return
        key = [self.get_query_argument(name, "", strip=False) for name in ("site", "cluster", "id")]
        watched = self.dashboard.watched_jobs
        if not (found := await self.dashboard.page_store.run(lambda s: watched.load(s, *key))):
            raise PageError(404, "This job was not watched, or its samples are no longer kept.")
        job, samples = found
        panel = _panel(job, samples)
        if self.sent_csv(panel):
            return
        await self.render(
            "job.html",
            job=job,
            advice=list(_advice(job)),
            tiles=list(_tiles(job)),
            panel=panel,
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


def _panel(job: WatchedJob, samples: Sequence[Sample]) -> Panel:
    """Returns the charts of the job's samples. Those of a long job are thinned out."""
    length = median_low([each.seconds for each in samples] or [0])
    distance = median_low([b.time - a.time for a, b in pairwise(samples)] or [length])
    is_thinned = distance > 1.5 * length
    asked, mean = job.requested, f"The average over {duration(length)}"
    plots = [
        ("CPUs", "cpus", 1, NUMBER, mean, asked.cpus),
        ("Memory", "memory_mb", 1, SIZE, "At each sample", asked.memory_mb),
        ("GPUs", "gpus", 1, NUMBER, mean, asked.gpus),
        ("GPU memory", "gpu_memory_mb", 1, SIZE, "At each sample", 0),
        ("Read per second", "read_rate", _MB, SIZE, mean, 0),
        ("Written per second", "write_rate", _MB, SIZE, mean, 0),
    ]
    charts, headline = [], ("highest shown" if is_thinned else "peak", max)
    for title, field, divisor, unit, meaning, limit in plots:
        if series := _series(samples, field, divisor, _GAP_DISTANCES * distance):
            request = Line("Requested", [[(job.first, limit), (job.last, limit)]], reference=True)
            lines = [Line("Used", series), request] if limit else [Line(title, series)]
            charts.append(Chart(title, lines, unit, meaning, headline))
    notes = [f"Watching began on {format_time(job.first)}."]
    if is_thinned:
        notes.append(
            f"The charts have one sample every {duration(distance)}, so they may miss a short peak."
            " The figures at the top count every sample."
        )
    return Panel(
        "use",
        charts,
        job.first,
        job.last,
        distance,
        link("job", site=job.site, cluster=job.cluster, id=job.id),
        title="Over time",
        notes=notes,
        stepped=False,
        subject=f"{job.site} {job.id}",
    )


def _series(samples: Sequence[Sample], field: str, divisor: float, longest: float) -> Series:
    """Returns one field of the samples, broken where none follows within `longest` seconds."""
    runs: Series = []
    for sample in samples:
        if (value := getattr(sample, field)) is not None:
            if not runs or sample.time - runs[-1][-1][0] > longest:
                runs.append([])
            runs[-1].append((sample.time, value / divisor))
    return runs
