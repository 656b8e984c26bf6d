"""The parameters and the result of `rank`, which job routers call."""

from typing import Annotated

from msgspec import Meta, Struct, field

from glideway.common.messages.fields import Name, Text, Time

MAX_CANDIDATES = 10_000

Quantity = Annotated[float, Meta(ge=0, le=1e18)]


class Dataset(Struct):
    """One input of a job: where it is stored, and its size."""

    object_store_id: Text | None = None
    size: Annotated[float, Meta(le=1e18)] | None = None  # bytes; negative is unknown


Datasets = list[Dataset] | dict[str, Dataset]  # the second as TPV's helper gives them


class JobQuery(Struct):
    """The job to rank sites for. None is unknown."""

    tool_id: Text | None = None
    cpus: Quantity | None = None
    memory_mb: Quantity | None = None
    gpus: Quantity | None = None
    walltime: Time | None = None
    datasets: Datasets | None = None


class RankCall(Struct):
    """The parameters of `rank`."""

    job: JobQuery = field(default_factory=JobQuery)
    candidates: Annotated[list[Name], Meta(max_length=MAX_CANDIDATES)] | None = None  # None is all
    dry_run: bool = False  # no job will be sent, so later rankings do not count one


class Estimate(Struct, gc=False):
    """A predicted time in seconds: its median and its 95th percentile."""

    p50: int
    p95: int


class Ranked(Struct, gc=False):
    """A site that can run the job. `transfer` is the seconds to move the job's inputs there."""

    site: str
    wait: Estimate
    run: Estimate
    transfer: int
    reason: str


class Excluded(Struct, gc=False):
    """A candidate that is not ranked, and why."""

    site: str
    reason: str
    unknown: bool = False  # excluded only because the server knows nothing about it


class Ranking(Struct):
    """The result of `rank`, with the best site first."""

    ranked: list[Ranked]
    excluded: list[Excluded]
