"""The starts and ends of single jobs, as sites report them. They hold no user's name."""

from typing import Annotated

from msgspec import Meta, Struct

from glideway.common.messages.fields import MAX_NAME, Count, Time, Tool

MAX_STARTS = 500
MAX_FINISHED = 2000

_Partition = Annotated[str, Meta(max_length=MAX_NAME)]


class Start(Struct, frozen=True, array_like=True):
    """`count` identical jobs that began to run."""

    partition: _Partition
    cpus: Count
    gpus: Count
    walltime: Count  # as requested; 0 if unknown
    wait: Time
    ago: Time  # how long before the report they started
    count: Count = 1


class Finished(Struct, omit_defaults=True):
    """`count` identical jobs that ended, with their wait and run times in seconds."""

    wait: Time
    run: Time
    tool: Tool = ""  # empty if the site does not report tools
    partition: _Partition = ""
    succeeded: bool = True
    count: Annotated[int, Meta(ge=0, le=10**7)] = 1
