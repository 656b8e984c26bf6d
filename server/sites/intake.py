"""Groups the reports that wait for the disk, so that many of them share one commit."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from glideway.common.errors import StateError
from glideway.common.messages.calls import Receipt, ReportCall

_Waiting = tuple[ReportCall, asyncio.Future[Receipt]]


class Intake:
    """A queue of reports. Those that arrive during one commit go into the next."""

    def __init__(self, commit: Callable[[Sequence[ReportCall]], Awaitable[list[Receipt]]]) -> None:
        self._commit = commit
        self._waiting: list[_Waiting] = []
        self._has_work = asyncio.Event()

    async def add(self, call: ReportCall) -> Receipt:
        """Returns the report's receipt once it is committed. Raises StateError if that failed."""
        receipt: asyncio.Future[Receipt] = asyncio.get_running_loop().create_future()
        self._waiting.append((call, receipt))
        self._has_work.set()
        return await receipt

    async def run(self) -> None:
        while await self._has_work.wait():
            group = self._take_one_per_site()
            if not self._waiting:
                self._has_work.clear()
            await self._answer(group)

    def _take_one_per_site(self) -> list[_Waiting]:
        """A site's second report waits, since it builds on the record that the first commits."""
        taken: dict[str, _Waiting] = {}
        self._waiting = [w for w in self._waiting if taken.setdefault(w[0].site, w) is not w]
        return list(taken.values())

    async def _answer(self, group: list[_Waiting]) -> None:
        try:
            receipts = await self._commit([call for call, _ in group])
        except StateError as error:
            for _, answer in group:
                if not answer.done():
                    answer.set_exception(error)
            return
        for (_, answer), receipt in zip(group, receipts, strict=True):
            if not answer.done():
                answer.set_result(receipt)
