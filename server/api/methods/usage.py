"""The RPC methods of accounting."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec

from glideway.common.errors import ConfigError, RpcError
from glideway.common.messages.calls import ErrorCode, PurgeCall
from glideway.common.messages.fields import Name
from glideway.common.messages.usage import (
    MAX_RECORDS,
    GlideinRecord,
    RecordsPage,
    RecordsQuery,
    RecordsReceipt,
    UsageQuery,
    UsageTable,
)
from glideway.server.auth.caller import Caller
from glideway.server.usage.accounting import Accounting

log = logging.getLogger(__name__)
Q = TypeVar("Q", UsageQuery, RecordsQuery)
T = TypeVar("T")


class UncheckedRecords(msgspec.Struct):
    """A `RecordsCall` whose records are checked one by one, so that a bad one spoils no other."""

    site: Name
    records: Annotated[list[Any], msgspec.Meta(max_length=MAX_RECORDS)]
    clock_offset: Annotated[float, msgspec.Meta(ge=-1e11, le=1e11)] = 0


@dataclass
class UsageMethods:
    """The handlers of `add_records`, `usage`, `records` and `purge_usage`."""

    accounting: Accounting

    async def add_records(self, caller: Caller, call: UncheckedRecords) -> RecordsReceipt:
        caller.require_site(call.site)
        records, notes = [], []
        for number, each in enumerate(call.records, 1):
            try:
                records.append(msgspec.convert(each, GlideinRecord))
            except msgspec.ValidationError as error:
                notes.append(f"record {number} of the call is not counted: {str(error)[:200]!r}")
        notes += await self.accounting.add(call.site, records, call.clock_offset)
        if notes:
            more = f" (and {len(notes) - 1} more)" if notes[1:] else ""
            log.warning("site %s: %s%s", call.site, notes[0], more)
        return RecordsReceipt(notes)

    async def purge_usage(self, caller: Caller, call: PurgeCall) -> None:
        caller.require_admin()
        if call.site not in self.accounting.totals.sites():
            problem = f"no usage of a site named {call.site!r} is stored; see `glideway usage`"
            raise RpcError(ErrorCode.INVALID_PARAMS, problem)
        await self.accounting.purge(call.site, call.since)
        log.warning("%s has purged the usage of site %s", caller.name, call.site)

    async def usage(self, caller: Caller, query: UsageQuery) -> UsageTable:
        return await _read(self.accounting.usage, caller, query)

    async def records(self, caller: Caller, query: RecordsQuery) -> RecordsPage:
        return await _read(self.accounting.records, caller, query)


async def _read(read: Callable[[str, Q], Awaitable[T]], caller: Caller, query: Q) -> T:
    """Answers a query for as much as the caller may see."""
    if caller.role == "site" and query.site is None:
        query.site = caller.name
    if not caller.may_read(query.site or ""):
        raise RpcError(ErrorCode.FORBIDDEN, "a site's token reads only its own site")
    try:
        return await read(caller.name, query)
    except ConfigError as error:
        raise RpcError(ErrorCode.INVALID_PARAMS, str(error)) from None
