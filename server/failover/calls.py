"""Lets the calls that are under way finish before their service is dropped."""

import asyncio
import functools
from typing import Any

from jsonrpcserver import Result

from glideway.common.messages.calls import ErrorCode
from glideway.server.api.jsonrpc import Method, Methods, refusal

GONE = "this server is no longer active"
_refuse = refusal(ErrorCode.UNAVAILABLE, GONE)


class Calls:
    """Counts the calls of a table of methods, whose entries it replaces."""

    def __init__(self, methods: Methods) -> None:
        self._running, self._ending = 0, False
        methods.update({name: self._counted(method) for name, method in methods.items()})

    async def finish(self) -> None:
        """Refuses further calls, and returns when the others have their answers."""
        self._ending = True
        while self._running:
            await asyncio.sleep(0.02)

    def _counted(self, method: Method) -> Method:
        @functools.wraps(method)
        async def counted(*by_position: Any, **by_name: Any) -> Result:
            self._running += 1
            try:
                return await (_refuse if self._ending else method)(*by_position, **by_name)
            finally:
                self._running -= 1

        return counted
