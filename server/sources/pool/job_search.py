"""Finds one job among the pool's schedds, asking each through a child process."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from msgspec.structs import replace

from glideway.common.errors import RpcError, SchedulerError
from glideway.common.htcondor import child
from glideway.common.messages.calls import ErrorCode
from glideway.common.runner import Runner
from glideway.server.settings import ServerSettings
from glideway.server.sources.pool.demand import PARALLEL_QUERIES, constraint
from glideway.server.sources.pool.messages import FoundJob, JobRequest, Reading, ScheddAddress

COMMAND = child.module_command("glideway.server.sources.pool.job_query")
PATIENCE_SECONDS = 12  # for all schedds together; a caller waits 20 s by default
_JOB_ID = re.compile(r"(?:(.+)#)?(\d{1,10})(?:\.(\d{1,10}))?", re.ASCII)
_NAMED = 5  # schedds, in one message


class JobId(NamedTuple):
    """A job's id, as a user gives it."""

    schedd: str | None
    cluster: int
    proc: int | None

    @classmethod
    def parse(cls, text: str) -> "JobId":
        if not (match := _JOB_ID.fullmatch(text.strip())):
            problem = f"{text!r:.200} is no job id; write it as 12.0, 12 or SCHEDD#12.0"
            raise RpcError(ErrorCode.INVALID_PARAMS, problem)
        return cls(match[1], int(match[2]), int(match[3]) if match[3] else None)

    @property
    def number(self) -> str:
        return str(self.cluster) if self.proc is None else f"{self.cluster}.{self.proc}"


async def find_job(
    job: JobId, reading: Reading, settings: ServerSettings
) -> tuple[FoundJob, list[str]]:
    """Reads a job afresh. Also returns notes on the schedds that failed. Raises RpcError."""
    schedds = reading.state.schedds
    if job.schedd:
        known = ", ".join(sorted(each.name for each in schedds)[:_NAMED]) or "none"
        if not (schedds := [each for each in schedds if each.name.lower() == job.schedd.lower()]):
            problem = f"the pool has no schedd named {job.schedd}; among its schedds are: {known}"
            raise RpcError(ErrorCode.INVALID_PARAMS, problem)
    runner = Runner(2 * PATIENCE_SECONDS, timeout_setting=None)
    demand, threads = constraint(settings), ThreadPoolExecutor(PARALLEL_QUERIES, "why")

    def ask(schedd: ScheddAddress) -> list[FoundJob] | SchedulerError:
        request = JobRequest(
            schedd, job.cluster, job.proc, demand, settings.job_user, reading.job_attributes
        )
        try:
            return child.ask(runner, COMMAND, request, list[FoundJob], name="the query")
        except SchedulerError as error:
            return error

    queries = {each.name: asyncio.wrap_future(threads.submit(ask, each)) for each in schedds}
    found, notes = [], []
    try:
        if queries:
            await asyncio.wait(queries.values(), timeout=PATIENCE_SECONDS)
        for name, query in sorted(queries.items()):
            answer = query.result() if query.done() else f"no answer in {PATIENCE_SECONDS} s"
            if isinstance(answer, list):
                found += [replace(each, id=f"{name}#{each.id}") for each in answer]
            else:
                notes.append(f"schedd {name} could not be asked: {answer}")
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        runner.stop()
    return _the_only(job, found, notes[:_NAMED]), notes[:_NAMED]


def _the_only(job: JobId, found: list[FoundJob], notes: list[str]) -> FoundJob:
    if len(found) > 1:
        ids = ", ".join(each.id for each in found[:_NAMED])
        problem = f"{len(found)} schedds have a job {job.number}; name one, such as: {ids}"
        raise RpcError(ErrorCode.INVALID_PARAMS, problem)
    if found:
        return found[0]
    if notes:
        problem = "; ".join([f"job {job.number} was not found", *notes])
        raise RpcError(ErrorCode.UNAVAILABLE, problem)
    where = f"the queue of {job.schedd}" if job.schedd else "any queue of the pool"
    problem = f"job {job.number} is not in {where}; if it has ended, see `condor_history`"
    raise RpcError(ErrorCode.INVALID_PARAMS, problem)
