"""`Round`, which keeps several sites in step, so that they share their calls to the scheduler.

Each site runs as if it were alone, and waits when it comes to a shared step. Once no site is busy,
the round makes one call for all that wait at the earliest step. So the number of calls does not
depend on the number of sites.
"""

import asyncio
import contextvars
import random
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum, auto
from functools import partial
from typing import Any, TypeVar

from glideway.client.glideins.cycle import Turn
from glideway.common.errors import SchedulerError

T = TypeVar("T")
PATIENCE = 10.0  # seconds without any progress, after which the others go on without a busy site
AT_ONCE = 8  # sites that work in a thread, and so submissions under way


class Step(IntEnum):
    """Where sites wait for each other, in the order of a cycle."""

    HISTORY = auto()
    OBSERVED = auto()  # here the adapter tidies up
    RETIRE = auto()
    CANCEL = auto()
    READ = auto()  # also the first of all, and again to see what a cancellation has spared
    REMOVE = auto()
    SUBMIT = auto()  # it only holds submissions back, so that a slow one delays no cancellation


# Takes each site's argument, and returns each site's answer or error. It blocks.
CarryOut = Callable[[Step, dict[str, Any]], Mapping[str, object]]
current_turn: contextvars.ContextVar["SharedTurn"] = contextvars.ContextVar("turn")


class Round:
    """One pass of some sites. `on_stop` must end the scheduler's calls that are under way."""

    def __init__(self, carry_out: CarryOut, on_stop: Callable[[], None], at_once: int) -> None:
        self._carry_out, self._on_stop = carry_out, on_stop
        self._busy: set[str] = set()
        self._waiting: dict[Step, dict[str, tuple[object, asyncio.Future[Any]]]] = {}
        self._progress = asyncio.Event()
        self._stopped = False
        self.slots = asyncio.Semaphore(at_once)
        self.loop = asyncio.get_running_loop()

    async def run(
        self, sites: Iterable[str], work: Callable[[str, Turn], Awaitable[T]]
    ) -> dict[str, T]:
        """Runs `work` for each site, and returns the results by name. An error ends the round."""
        names = list(sites)
        random.shuffle(names)  # the first to decide get what is left of the client's caps
        self._busy = set(names)
        # A thread starts only when it is needed: one for each site that waits inside a step.
        with ThreadPoolExecutor(len(names) + 1, "site") as self.threads:
            tasks = [asyncio.create_task(self._take_turn(name, work)) for name in names]
            serving = asyncio.create_task(self._serve())
            try:
                return dict(sorted(zip(names, await asyncio.gather(*tasks), strict=True)))
            except BaseException:
                self._on_stop()
                raise
            finally:
                self._stopped = True
                for task in (serving, *tasks):
                    task.cancel()
                for calls in self._waiting.values():
                    _answer(calls, dict.fromkeys(calls, _stopping()))
                await asyncio.wait([serving, *tasks])

    async def join(self, site: str, step: Step, argument: object) -> Any:
        """Waits at a step, and returns the site's answer or raises its error."""
        if self._stopped:
            raise _stopping()
        answer = self.loop.create_future()
        self._waiting.setdefault(step, {})[site] = argument, answer
        self.rest(site)
        return await answer

    async def _take_turn(self, site: str, work: Callable[[str, Turn], Awaitable[T]]) -> T:
        current_turn.set(turn := SharedTurn(self, site))
        try:
            return await work(site, turn)
        finally:
            self.rest(site)

    def rest(self, site: str) -> None:
        """Lets the others go on without waiting for a site."""
        self._busy.discard(site)
        self._progress.set()

    async def _serve(self) -> None:
        while True:
            while self._busy or not self._waiting:
                self._progress.clear()
                try:
                    async with asyncio.timeout(PATIENCE if self._waiting else None):
                        await self._progress.wait()
                except TimeoutError:
                    self._busy.clear()
            calls = self._waiting.pop(step := min(self._waiting))
            arguments = {site: argument for site, (argument, _) in calls.items()}
            answers: Mapping[str, object] = dict.fromkeys(calls, _stopping())
            try:
                call = partial(self._carry_out, step, arguments)
                answers = await self.loop.run_in_executor(self.threads, call)
            except Exception as error:  # each site handles it, as it would if it were alone
                answers = dict.fromkeys(calls, error)
            finally:
                self._busy |= calls.keys()
                _answer(calls, answers)


class SharedTurn(Turn):
    """One site's part in a round."""

    def __init__(self, round_: Round, site: str) -> None:
        self._round, self.site = round_, site
        self._may_submit = False

    async def in_thread(self, work: Callable[[], T]) -> T:
        async with self._round.slots:
            in_context = contextvars.copy_context().run
            running = self._round.loop.run_in_executor(self._round.threads, in_context, work)
            try:
                return await asyncio.shield(running)
            except asyncio.CancelledError:  # it may have a ledger to save
                await asyncio.gather(running, return_exceptions=True)
                raise

    async def until_all_have_observed(self) -> None:
        await self.join(Step.OBSERVED)

    def leave(self) -> None:
        self._round.rest(self.site)

    async def join(self, step: Step, argument: object = None) -> Any:
        return await self._round.join(self.site, step, argument)

    def wait_at(self, step: Step, argument: object = None) -> Any:
        """Like `join`, from within `in_thread`. Meanwhile another site gets the thread's slot."""

        async def wait() -> Any:
            self._round.slots.release()
            try:
                return await self.join(step, argument)
            finally:
                await self._round.slots.acquire()

        return asyncio.run_coroutine_threadsafe(wait(), self._round.loop).result()

    def wait_to_submit(self) -> None:
        if not self._may_submit:
            self.wait_at(Step.SUBMIT)
            self._may_submit = True


def _stopping() -> SchedulerError:
    return SchedulerError("the client is stopping")


def _answer(
    calls: Mapping[str, tuple[object, asyncio.Future[Any]]], answers: Mapping[str, object]
) -> None:
    for site, (_, future) in calls.items():
        if future.done():
            continue
        if isinstance(answer := answers.get(site), Exception):
            future.set_exception(answer)
        else:
            future.set_result(answer)
