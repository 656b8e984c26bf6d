"""Helpers for the event loops of the client and the server."""

import asyncio
import concurrent.futures
import signal
import threading
from collections.abc import Callable, Coroutine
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
    running = [asyncio.create_task(task) for task in tasks]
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
