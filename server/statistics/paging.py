"""Reads the statistics one page at a time, for the `stats` method and for the InfluxDB sink."""

from collections.abc import Callable, Collection, Iterator
from itertools import islice

from glideway.common.messages.statistics import DestinationState, Stats, StatsQuery, StatsRow
from glideway.server.statistics.index import ALL
from glideway.server.statistics.tables import Tables


def read_page(
    tables: Tables,
    query: StatsQuery,
    destinations: Collection[str],
    describe: Callable[[str], DestinationState],
    now: float,
    window: float,
) -> Stats:
    """Returns the page that `query` asks for. Its `next` is the following page's `after`.

    Only `destinations` can appear. `describe` returns the queue and capacity of one of them.
    The first page also has the notes about them.
    """
    names = {name for name in destinations if query.destination in (None, name)}
    page = Stats(now, window, [], [])
    entries = _entries(tables, query, sorted(names), describe)
    for entry in islice(entries, query.limit):
        if isinstance(entry, StatsRow):
            page.tools.append(entry)
            page.next = entry.destination, entry.tool
        else:
            page.destinations.append(entry)
            page.next = entry.destination, ALL
    if next(entries, None) is None:
        page.next = None
    if query.after is None:
        page.notes = [text for name, text in tables.notes() if name == ALL or name in names]
    return page


def _entries(
    tables: Tables,
    query: StatsQuery,
    names: list[str],
    describe: Callable[[str], DestinationState],
) -> Iterator[DestinationState | StatsRow]:
    """Yields each destination and then its tools. A query for a tool skips those without it."""
    last_name, last_tool = query.after or (ALL, ALL)
    for name in names:
        if name == last_name:
            yield from tables.tools(name, last_tool, query.tool)
        elif name > last_name and (not query.tool or any(tables.tools(name, ALL, query.tool))):
            state = describe(name)
            state.all_tools = tables.all_tools(name)
            yield state
            yield from tables.tools(name, ALL, query.tool)
