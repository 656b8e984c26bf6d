"""Reads ended glideins from Slurm's accounting database. Bad text raises ValueError."""

import re
import time
from collections.abc import Iterator

from glideway.client.schedulers.slurm.amounts import (
    parse_time_limit,
    tres_cpus,
    tres_gpus,
    tres_memory_mb,
)
from glideway.client.schedulers.slurm.parse import END_CAUSES, FINISHED_STATES, parse_tasks
from glideway.client.snapshot import Job, State

# The name comes last, since it may hold the separator.
_COLUMNS = (
    *("JobIDRaw", "JobID", "State", "Partition", "Submit", "Start", "End", "Timelimit"),
    *("NodeList", "AllocTRES", "JobName"),
)
_UNIT_SECONDS = {"hour": 3600, "day": 86400, "month": 28 * 86400}


def sacct_command(uid: int, since: float) -> list[str]:
    """Returns the command, to be run in UTC, for an account's jobs that ended since then."""
    start = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(max(1, since - 1)))
    return [
        *("sacct", "--local", "--allocations", "--duplicates", "--noconvert", "--parsable2"),
        *(f"--user={uid}", f"--starttime={start}", "--endtime=now"),
        f"--state={FINISHED_STATES}",
        f"--format={','.join(_COLUMNS)}",
    ]


def parse_ended(output: str, name_prefix: str) -> Iterator[Job]:
    """Yields the jobs in sacct's output whose names begin like that."""
    header, _, rows = output.partition("\n")
    if header != "|".join(_COLUMNS) or not output.endswith("\n"):
        raise ValueError("the output is cut off")
    for row in rows.split("\n"):
        fields = row.split("|", len(_COLUMNS) - 1)
        # A shorter row is the rest of another job's name, which has a line break.
        if len(fields) == len(_COLUMNS) and fields[-1].startswith(name_prefix):
            yield _to_job(fields)


def _to_job(fields: list[str]) -> Job:
    job, address, state, partitions, submitted, started, ended, limit, node, tres, name = fields
    array, in_array, tasks = address.partition("_")
    state = state.partition(" ")[0]  # as in "CANCELLED by 1000"
    ran = started.isdecimal() and node != "None assigned"  # cancelling may set a start time too
    return Job(
        id=job,
        array_id=array if in_array else "",
        count=parse_tasks(tasks.strip("[]"))[0] if in_array else 1,
        state=State.ENDED,
        partitions=tuple(partitions.split(",")),
        cpus=tres_cpus(tres),
        memory_mb=tres_memory_mb(tres),
        gpus=tres_gpus(tres),
        submitted_at=int(submitted),
        started_at=int(started) if ran else 0,
        ended_at=int(ended) if ended.isdecimal() else 0,
        succeeded=state == "COMPLETED",
        walltime=parse_time_limit(limit),
        own=True,
        label=name,
        node=node if ran else "",
        end_cause=END_CAUSES.get(state, ""),
    )


def parse_retention(config: str) -> int | None:
    """Returns for how many seconds the database surely keeps a job, or None if for ever.

    `config` is the output of `sacctmgr show config`.
    """
    found = re.search(r"^PurgeJobAfter *= (?:NONE|(\d+) ?(hour|day|month))", config, re.M | re.I)
    if not found:
        raise ValueError("a setting is missing")
    return int(found[1]) * _UNIT_SECONDS[found[2].lower()] if found[1] else None
