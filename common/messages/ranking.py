"""The question that a job router asks, and its answer."""

from typing import Annotated

from msgspec import Meta, Struct, field

from glideway.common.messages.fields import Name, Text, Time

MAX_CANDIDATES = 10_000

Quantity = Annotated[float, Meta(ge=0, le=1e18)]


class Dataset(Struct):
    object_store_id: Text | None = None
    size: Annotated[float, Meta(le=1e18)] | None = None  # bytes; negative is unknown


Datasets = list[Dataset] | dict[str, Dataset]  # the second as TPV's helper gives them


class JobQuery(Struct):
    tool_id: Text | None = None
    cpus: Quantity | None = None
    memory_mb: Quantity | None = None
    gpus: Quantity | None = None
    walltime: Time | None = None
    datasets: Datasets | None = None


class RankCall(Struct):
    job: JobQuery = field(default_factory=JobQuery)
    candidates: Annotated[list[Name], Meta(max_length=MAX_CANDIDATES)] | None = None  # None is all
    dry_run: bool = False  # no job will follow, so later answers need not allow for one


class Estimate(Struct, gc=False):
    p50: int
    p95: int


class Ranked(Struct, gc=False):
    site: str
    wait: Estimate
    run: Estimate
    transfer: int
    reason: str


class Excluded(Struct, gc=False):
    site: str
    reason: str
    unknown: bool = False  # we know nothing of it, so nothing against it either


class Ranking(Struct):
    ranked: list[Ranked]
    excluded: list[Excluded]
