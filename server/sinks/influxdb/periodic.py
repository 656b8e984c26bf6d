"""The points that no report brings: who is online, and the tool statistics."""

from collections.abc import Iterator, Mapping

from glideway.common.messages.names import PYGLIDEIN_SITE
from glideway.common.messages.statistics import DestinationState, Stats, StatsQuery
from glideway.common.messages.status import SiteState
from glideway.server.auth import tokens
from glideway.server.settings import Destination
from glideway.server.sinks.influxdb import site_lines
from glideway.server.sites import state as sites
from glideway.server.statistics.paging import read_page
from glideway.server.statistics.rules import place_of
from glideway.server.statistics.tables import Key, Tables
from glideway.server.storage.store import Store

PAGE_ROWS = 1000
State = tuple[tuple[str, str], object, list[str]]  # whose it is, its value, and its lines


def states(store: Store, destinations: Mapping[str, Destination], now: float) -> Iterator[State]:
    reports = {record.name: record.latest for record in store.sites()}
    invited = {token.name for token in tokens.by_digest(store).values() if token.role == "site"}
    invited |= {each.site for each in destinations.values() if each.site}  # Pulsar's have no token
    found: dict[str, SiteState] = dict.fromkeys(invited, "offline")
    found |= {site: sites.state_of(report, now)[0] for site, report in reports.items()}
    for site, state in found.items():
        age = round(max(0, now - reports[site].time), 1) if site in reports else None
        yield ("site", site), state, list(site_lines.state_lines(site, state, age, now))
    for name in found.keys() | destinations.keys():
        site, partition = place_of(name, destinations)
        online = found.get(site) == "online" and partition in (None, *reports[site].partitions)
        if not name.startswith(PYGLIDEIN_SITE):
            yield ("destination", name), online, list(site_lines.online_lines(name, online, now))


def statistics_page(store: Store, after: Key | None, now: float, window: float) -> Stats:
    """Returns a page of the tool statistics, with the queues that gxadmin's output gave.

    The queues that sites report are left out, because each report has written its own.
    """
    with store.transaction() as database:
        tables = Tables(database)
        queues = tables.queues()

        def describe(name: str) -> DestinationState:
            if queue := queues.get(name):
                return DestinationState(name, queue.queued, queue.running, age=now - queue.time)
            return DestinationState(name)

        query = StatsQuery(after=after, limit=PAGE_ROWS)
        return read_page(tables, query, {*tables.destinations(), *queues}, describe, now, window)
