"""Helpers for the event loops of the client and the server."""

import asyncio
import concurrent.futures
import contextvars
import signal
import threading
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


async def until_signalled(*tasks: Coroutine[Any, Any, None]) -> None:
    """Runs the tasks until one ends or fails, or SIGTERM or SIGINT arrives."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await until_one_ends(*tasks, stop.wait())


async def until_one_ends(*tasks: Coroutine[Any, Any, object]) -> None:
    """Runs the tasks until one ends or fails, and then cancels the rest and waits for them."""
    await _run_until(asyncio.FIRST_COMPLETED, tasks)


async def until_one_fails(*tasks: Coroutine[Any, Any, object]) -> None:
    """Runs the tasks until all end or one fails, and then cancels the rest and waits for them."""
    if tasks:
        await _run_until(asyncio.FIRST_EXCEPTION, tasks)


async def _run_until(event: str, tasks: Iterable[Coroutine[Any, Any, object]]) -> None:
    """The tasks must use `asyncio.timeout`: Python 3.11's `wait_for` can swallow a cancellation."""
    running = [asyncio.create_task(task) for task in tasks]
    try:
        done, _ = await asyncio.wait(running, return_when=event)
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

    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    return await asyncio.wrap_future(outcome)
