"""What sites tell of single jobs. It holds no user's name."""

from typing import Annotated

from msgspec import Meta, Struct

from glideway.common.messages.fields import MAX_NAME, Count, Time, Tool

MAX_STARTS = 500
MAX_FINISHED = 2000

_Partition = Annotated[str, Meta(max_length=MAX_NAME)]


class Start(Struct, frozen=True, array_like=True):
    """Equal jobs that began to run."""

    partition: _Partition
    cpus: Count
    gpus: Count
    walltime: Count  # as requested; 0 if unknown
    wait: Time
    ago: Time  # before the report
    count: Count = 1


class Finished(Struct, omit_defaults=True):
    wait: Time
    run: Time
    tool: Tool = ""  # empty where the site does not tell
    partition: _Partition = ""
    succeeded: bool = True
    count: Annotated[int, Meta(ge=0, le=10**7)] = 1
