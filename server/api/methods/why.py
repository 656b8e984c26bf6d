"""The RPC method `why`."""

import asyncio
import time
from dataclasses import dataclass, field

from glideway.common.errors import RpcError, SchedulerError
from glideway.common.messages.calls import ErrorCode
from glideway.common.messages.why import Why, WhyQuery
from glideway.server.allocation.coordinator import Coordinator
from glideway.server.auth.caller import Caller
from glideway.server.problems.finder import SiteProblems
from glideway.server.settings import ServerSettings
from glideway.server.sites.registry import Sites
from glideway.server.sources.pool.job_search import JobId, find_job
from glideway.server.why.explain import explain
from glideway.server.why.sites import surveyor

MAX_AT_ONCE = 2  # each call starts child processes
PATIENCE_SECONDS = 3  # how long a call waits for its turn


@dataclass
class WhyMethods:
    """The handler of `why`."""

    settings: ServerSettings
    sites: Sites
    coordinator: Coordinator
    problems: SiteProblems
    _turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(MAX_AT_ONCE))

    async def why(self, caller: Caller, query: WhyQuery) -> Why:
        caller.require_reader()
        job = JobId.parse(query.job)
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                await self._turns.acquire()
        except TimeoutError:
            problem = "the server is busy explaining other jobs; wait, then try again"
            raise RpcError(ErrorCode.TOO_FAST, problem) from None
        try:
            return await self._explain(job)
        except SchedulerError as error:
            raise RpcError(ErrorCode.UNAVAILABLE, str(error)) from None
        finally:
            self._turns.release()

    async def _explain(self, job: JobId) -> Why:
        coordinator = self.coordinator
        if not (matchmaker := coordinator.matchmaker):
            problem = "it needs a pool to read the job from; start the server with --collector"
            raise RpcError(ErrorCode.UNAVAILABLE, problem)
        if not (matched := coordinator.matched):
            problem = "the server has yet to read the pool; if that lasts, see `glideway status`"
            raise RpcError(ErrorCode.UNAVAILABLE, problem)
        found, notes = await find_job(job, matched.reading, self.settings)
        survey = surveyor(self.sites, coordinator, self.problems, time.time())
        pause = None if coordinator.demand_to_serve() else coordinator.why_no_demand()
        answer = await explain(found, matched, matchmaker.process, survey, pause)
        answer.notes = notes
        return answer
