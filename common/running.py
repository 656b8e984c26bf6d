"""What both daemons need around their event loop."""

import asyncio
import concurrent.futures
import logging
import random
import signal
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from glideway.common.names import printable

T = TypeVar("T")


async def until_signalled(*tasks: Coroutine[Any, Any, None]) -> None:
    """Runs the tasks until one ends or fails, or SIGTERM or SIGINT arrives."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    running = [asyncio.create_task(task) for task in (*tasks, stop.wait())]
    try:
        done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
    for task in done:
        task.result()


async def in_daemon_thread(work: Callable[[], T]) -> T:
    """Like asyncio.to_thread, for blocking calls that must not hold up the process's exit."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)


class Backoff:
    """Doubling pauses with jitter, so that many senders do not return in step."""

    def __init__(self, first: float, longest: float) -> None:
        self._first, self._longest = first, longest
        self._next = first

    def reset(self) -> None:
        self._next = self._first

    def pause(self) -> float:
        ceiling, self._next = self._next, min(2 * self._next, self._longest)
        return random.uniform(ceiling / 2, ceiling)


class Trouble:
    """Logs a lasting problem when it begins, changes and ends, not at each try."""

    def __init__(self, log: logging.Logger, recovered: str) -> None:
        self._log, self._recovered = log, recovered
        self.problem: str | None = None

    def update(self, problem: str | None) -> None:
        if problem and problem != self.problem:
            self._log.warning(printable(problem))
        elif self.problem and not problem:
            self._log.info(self._recovered)
        self.problem = problem
