"""The resource use of watched jobs, as their samplers record it. It names no user or job."""

from typing import Annotated

from msgspec import Meta, Struct

from glideway.common.messages.fields import Count, Name, Time

MAX_TRACES = 500  # in one report
MAX_SAMPLES = 4000  # in one report, and so in one trace

JobId = Annotated[str, Meta(pattern=r"\A[0-9]{1,20}\Z")]
Level = Annotated[float, Meta(ge=0, le=1e15)]


class Request(Struct, frozen=True):
    """The resources that a job was given. 0 means none, or unknown."""

    cpus: Count = 0
    memory_mb: Count = 0
    gpus: Count = 0


class Sample(Struct, frozen=True, array_like=True):
    """Use during the `seconds` up to `time`; memory is as it was at `time`. None is unknown."""

    time: Annotated[int, Meta(ge=0, le=10**11)]  # a multiple of the interval, so nodes agree
    seconds: Time
    cpus: Level
    memory_mb: Level
    read_rate: Level | None = None  # bytes a second
    write_rate: Level | None = None
    gpus: Level | None = None  # two that are half busy make 1
    gpu_memory_mb: Level | None = None


class Trace(Struct):
    """Some samples of one job on one node."""

    cluster: Name
    id: JobId
    node: Name
    requested: Request  # on this node
    samples: Annotated[list[Sample], Meta(max_length=MAX_SAMPLES)] = []
    ended: bool = False
    collected: Time = 0  # the report's time by the site's clock, before any correction
