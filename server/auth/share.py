"""A token's share of the server: its turn, its CPU time, and the connections that it holds.

A token has one message in work at a time, so in every queue of the server another token waits
for one of its calls at most. A token whose calls cost much also rests between them.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from glideway.common.errors import RpcError
from glideway.common.messages.calls import ErrorCode

T = TypeVar("T")
CPU_SHARE = 0.5  # of the time, in the long run
CREDIT_SECONDS = 2.0  # so much rest may be owed before a call has to wait
FREE_SECONDS = 0.001  # of each call; the rate limit looks after cheap calls
MAX_WAITING = 256  # messages
MAX_UNREAD_BYTES = 16 << 20


class Held(Protocol):
    """What a share needs of a connection."""

    unread: int  # the bytes that wait for the peer to read

    def close(self) -> None: ...


class Share:
    """What one token is using. Callers without a token have one for each network."""

    def __init__(
        self,
        clock: Callable[[], float] = time.monotonic,
        cpu_clock: Callable[[], float] = time.process_time,
        at_once: int = 1,
    ) -> None:
        self.links: set[Held] = set()
        self._clock, self._cpu_clock = clock, cpu_clock
        self._turn, self._waiting = asyncio.Semaphore(at_once), 0
        self._paid_at = 0.0  # when the work so far will be paid for
        self._charged_until = 0.0  # by the CPU clock
        self._revoked = False

    async def in_turn(self, work: Callable[[], Awaitable[T]]) -> T:
        """Does the work after the token's earlier work. Raises RpcError if too much is waiting."""
        if self._waiting >= MAX_WAITING:
            problem = f"{MAX_WAITING} of your messages are still waiting; wait for their answers"
            raise RpcError(ErrorCode.TOO_FAST, problem)
        self._waiting += 1
        try:
            async with self._turn:
                began = await self.begin()
                try:
                    return await work()
                finally:
                    self.charge(began)
        finally:
            self._waiting -= 1

    async def begin(self) -> float:
        """Waits out the rest that the token owes, and returns what to pass to `charge`."""
        while (rest := self.rest()) and not self._revoked:
            await asyncio.sleep(min(rest, 1))
        return self._cpu_clock()

    def charge(self, began: float) -> None:
        """Charges the CPU time of all threads since `began`, but none of it twice.

        That is more than the work cost if others worked meanwhile, and never less. To wait on an
        idle server is free.
        """
        now = self._cpu_clock()
        cost, self._charged_until = now - max(began, self._charged_until) - FREE_SECONDS, now
        if cost > 0:
            self._paid_at = max(self._paid_at, self._clock() - cost) + cost / CPU_SHARE

    def rest(self) -> float:
        """Returns the seconds until the token's next call may begin."""
        return max(0.0, self._paid_at - CREDIT_SECONDS - self._clock())

    def check(self) -> None:
        """Raises RpcError if no more work should be done for this token."""
        if self._revoked:
            raise RpcError(ErrorCode.UNAUTHORIZED, "the token was revoked")
        if sum(link.unread for link in self.links) > MAX_UNREAD_BYTES:
            problem = f"over {MAX_UNREAD_BYTES >> 20} MiB of answers to this token are unread"
            raise RpcError(ErrorCode.TOO_FAST, f"{problem}; read them, then try again")

    def revoke(self) -> None:
        """Refuses the calls that wait, and drops the answers that are unread."""
        self._revoked = True
        for link in [each for each in self.links if each.unread]:
            link.close()
