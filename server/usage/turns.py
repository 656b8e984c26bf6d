"""Lets callers take turns at a thread."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import TypeVar

from glideway.common.errors import RpcError
from glideway.common.messages.calls import ErrorCode
from glideway.server.storage.store import Store, StoreThread

T = TypeVar("T")
MAX_WAITING = 100  # calls of one caller


class Turns:
    """A store's thread, in whose queue each caller has one call at most.

    However much one site asks for, the others then wait for only one of its calls.
    """

    def __init__(self, store: Store) -> None:
        self.thread = StoreThread(store)
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._waiting: Counter[str] = Counter()

    async def run(self, caller: str, work: Callable[[Store], T]) -> T:
        if self._waiting[caller] >= MAX_WAITING:
            problem = f"{MAX_WAITING} of your calls are still waiting; wait for their answers"
            raise RpcError(ErrorCode.TOO_FAST, problem)
        self._waiting[caller] += 1
        try:
            async with self._locks[caller]:
                return await self.thread.run(work)
        finally:
            self._waiting[caller] -= 1
            if not self._waiting[caller]:
                del self._waiting[caller], self._locks[caller]
