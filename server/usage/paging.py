"""Cuts a usage table into answers that fit one message."""

from bisect import bisect_right

import msgspec

from glideway.common.errors import ConfigError
from glideway.common.messages.usage import UsageQuery, UsageTable
from glideway.common.usage.queries import PAGE_BYTES, groupings, key_of


def page_of(table: UsageTable, query: UsageQuery) -> UsageTable:
    """Returns the page that the query asks for. Raises ConfigError if it wants more at once."""
    by, rows = groupings(query), table.rows
    first = end = bisect_right(rows, query.after or [], key=lambda row: key_of(row, by))
    size = 0
    while end < len(rows) and size < PAGE_BYTES:
        size += len(msgspec.json.encode(rows[end]))
        end += 1
    if end < len(rows) and query.after is None:
        problem = f"the table's {len(rows):,} rows do not fit one answer"
        raise ConfigError(f"{problem}; ask for pages with `after`, or for a shorter period")
    following = key_of(rows[end - 1], by) if end < len(rows) else None
    return UsageTable(table.since, table.until, rows[first:end], table.notes, following)
