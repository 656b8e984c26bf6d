"""The InfluxDB sink: its settings, the write API, and what to write when."""

import logging
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode

from glideway.common.checks import check_private
from glideway.common.config.loader import read_secret
from glideway.common.config.units import HttpUrl
from glideway.common.errors import SinkError
from glideway.common.messages.names import PYGLIDEIN_SITE
from glideway.common.messages.statistics import DestinationState, Stats, StatsQuery
from glideway.common.messages.status import SiteState
from glideway.server.auth import tokens
from glideway.server.settings import Destination, ServerSettings
from glideway.server.sinks.base import Sink
from glideway.server.sinks.batches import batches
from glideway.server.sinks.demand import DemandMetrics
from glideway.server.sinks.http import BATCH_BYTES, HttpTarget, basic_auth, excerpt
from glideway.server.sinks.influxdb import line_protocol, site_lines
from glideway.server.sites.state import state_of as site_state
from glideway.server.statistics.paging import read_page
from glideway.server.statistics.rules import destinations_of, place_of
from glideway.server.statistics.tables import Key, Tables
from glideway.server.storage.store import LoggedReport, Store

log = logging.getLogger(__name__)

PAGE_ROWS = 1000
LOOK_SECONDS = 3.0  # between looks for sites and destinations whose state has changed
STATES_SECONDS = 60.0  # between writes of all states, changed or not
STATISTICS_SECONDS = 900.0
WARNING_SECONDS = 600.0
_LOOK_SHARE = 0.02  # the most of our time that looking may take, however many sites there are

_BAD_POINTS = re.compile(rb"(unable|failed) to parse|field type conflict|retention policy")
_FIXES = {
    401: "check the user and password, or the token",
    403: "give the user or token the right to write",
    404: "create the database or bucket, or fix its name or `url`",
}

_StateKey = tuple[str, str]  # "site" or "destination", and its name


@dataclass(frozen=True)
class InfluxSettings:
    """The table [influxdb] of the server's settings."""

    url: HttpUrl
    ca_file: Path | None = None
    database: str | None = None
    user: str | None = None
    password_file: Path | None = None
    org: str | None = None
    bucket: str | None = None
    token_file: Path | None = None

    def __post_init__(self) -> None:
        version_1 = (self.database, self.user, self.password_file)
        version_2 = (self.org, self.bucket, self.token_file)
        if not (self.database or all(version_2)) or (any(version_1) and any(version_2)):
            raise ValueError(
                "needs either `database` (InfluxDB 1.x) or `org`, `bucket` and `token_file` (2.x)"
            )
        if bool(self.user) != bool(self.password_file):
            raise ValueError("needs both `user` and `password_file`, or neither")


class InfluxApi:
    """The write endpoint of InfluxDB 1.x or 2.x, and what each of its answers means."""

    def __init__(self, settings: InfluxSettings) -> None:
        if settings.token_file:
            headers = {"Authorization": f"Token {read_secret(settings.token_file)}"}
            place = {"org": settings.org, "bucket": settings.bucket}
            self._path = f"/api/v2/write?{urlencode(place)}"
        else:
            headers = basic_auth(settings.user, settings.password_file) if settings.user else {}
            self._path = f"/write?{urlencode({'db': settings.database})}"
        self._target = HttpTarget(settings.url, headers, settings.ca_file, "InfluxDB")

    def check(self) -> str:
        """Sends an empty write, which tests that the database exists and that we may write."""
        status, reply = self._post([])
        if status != 204 and b"requires points" not in reply:  # early 2.x refuses an empty write
            raise self._error(status, reply)
        return f"{self._target.name} accepts writes"

    def write(self, lines: Sequence[str]) -> list[tuple[int, str]]:
        """Writes lines, and returns the count and cause of points that are refused for good.

        Raises SinkError for any fault that a retry might get past. If InfluxDB refuses the whole
        batch because of some points, each half is written separately to find them.
        """
        status, reply = self._post(lines)
        if status == 204:
            return []
        about_points = status in (400, 422)  # a wrong `org` or a proxy can cause these too
        if about_points and b"partial write" in reply:  # the other points are stored
            dropped = re.findall(rb"dropped=([1-9]\d{0,8})", reply) or [1]
            return [(int(dropped[-1]), excerpt(reply))]
        if status != 413 and not (about_points and _BAD_POINTS.search(reply)):
            raise self._error(status, reply)
        if len(lines) == 1:
            return [(1, excerpt(reply) or "too large")]
        half = len(lines) // 2
        return self.write(lines[:half]) + self.write(lines[half:])

    def _post(self, lines: Sequence[str]) -> tuple[int, bytes]:
        body = "\n".join(lines).encode()
        return self._target.request("POST", self._path, body, "text/plain; charset=utf-8")

    def _error(self, status: int, reply: bytes) -> SinkError:
        fix = _FIXES.get(status, "see its log" if status >= 429 else "check [influxdb]")
        return SinkError(f"{self._target.name} answered {status} ({excerpt(reply)}); {fix}")


class InfluxSink(Sink):
    """Writes each report at its own time, so that sending it twice changes nothing.

    Between reports it also writes which sites and destinations are online, and the tool statistics.
    """

    settings_class = InfluxSettings
    options: InfluxSettings
    title = "InfluxDB"

    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings)
        self._api: InfluxApi | None = InfluxApi(self.options)  # fails now if a file is unreadable
        self._store: Store | None = None
        self._states: dict[_StateKey, object] = {}  # what InfluxDB is known to show
        self._left_out = 0
        self._statistics_after: Key | None = None
        self._look_at = self._states_at = self._statistics_at = 0.0

    def doctor_check(self) -> str:
        verdict = self._open_api().check()
        secret = self.options.token_file or self.options.password_file
        return f"{verdict}, and {check_private(secret)}" if secret else verdict

    def send(self, reports: Sequence[LoggedReport]) -> None:
        self._write(line for logged in reports for line in self._lines(logged))

    def send_demand(self, demand: DemandMetrics, now: float) -> None:
        self._write(site_lines.demand_lines(demand, now))

    def confirm(self, sent: int) -> int:
        """Confirms all that was sent, after writing the states and statistics that are due."""
        store = self._store = self._store or Store.open(self.settings)
        now = time.monotonic()
        if now >= self._states_at:
            self._open_api().check()  # so that a fault shows even with nothing to write
            self._states, self._look_at, self._states_at = {}, now, now + STATES_SECONDS
        if now >= self._look_at and not self.standby:
            self._write_changed_states(store)
        if now >= self._statistics_at and not self.standby:
            self._write_some_statistics(store)
        return sent

    def close(self) -> None:
        if self._store:
            self._store.close()
        self._api = self._store = None  # a renewed password is read on the next try
        self._states_at = 0

    def _lines(self, logged: LoggedReport) -> Iterator[str]:
        site, report = logged.site, logged.report
        yield from site_lines.section_lines(site, report.total, report.partitions, report.time)
        yield from site_lines.budget_lines(site, report.budgets, report.time)
        if site.startswith(PYGLIDEIN_SITE):
            return
        for name, partition in destinations_of(site, self.settings.destinations).items():
            section = report.total if partition is None else report.partitions.get(partition)
            key = ("destination", name)
            if self._states.get(key) != (section is not None):
                # These lines change the status that InfluxDB shows, but only at the report's time.
                # Without a known state, the next look writes the current one.
                self._states.pop(key, None)
            yield from site_lines.destination_lines(name, section, report.time)

    def _write_changed_states(self, store: Store) -> None:
        began = time.monotonic()
        states = list(current_states(store, self.settings.destinations, time.time()))
        self._look_at = began + max(LOOK_SECONDS, (time.monotonic() - began) / _LOOK_SHARE)
        changed = (lines for key, value, lines in states if self._states.get(key) != value)
        self._write(line for lines in changed for line in lines)
        self._states = {key: value for key, value, _ in states}

    def _write_some_statistics(self, store: Store) -> None:
        """Writes the next page of the statistics: only one, so that reports never wait long."""
        window = self.settings.statistics_window
        page = statistics_page(store, self._statistics_after, time.time(), window)
        self._write(line_protocol.statistics_lines(page))
        self._statistics_after = page.next
        if not page.next:
            self._statistics_at = time.monotonic() + STATISTICS_SECONDS

    def _write(self, lines: Iterable[str]) -> None:
        for batch in batches(lines, BATCH_BYTES, lambda line: len(line.encode()) + 1):
            for count, cause in self._open_api().write(batch):
                self._note_refusal(count, cause)

    def _note_refusal(self, count: int, cause: str) -> None:
        if not self.warning:
            log.warning("InfluxDB refuses some points, which are left out: %s", cause)
        self._left_out += count
        text = f"points refused and left out: {self._left_out}; the latest cause: {cause}"
        self.warn(text, WARNING_SECONDS)

    def _open_api(self) -> InfluxApi:
        self._api = self._api or InfluxApi(self.options)
        return self._api


def current_states(
    store: Store, destinations: Mapping[str, Destination], now: float
) -> Iterator[tuple[_StateKey, object, list[str]]]:
    """Yields each site and destination, with its state and the lines that record that state."""
    reports = {record.name: record.latest for record in store.sites()}
    expected = {token.name for token in tokens.by_digest(store).values() if token.role == "site"}
    expected |= {each.site for each in destinations.values() if each.site}  # Pulsar sites: no token
    found: dict[str, SiteState] = dict.fromkeys(expected, "offline")
    found |= {site: site_state(report, now)[0] for site, report in reports.items()}
    for site, state in found.items():
        age = round(max(0, now - reports[site].time), 1) if site in reports else None
        yield ("site", site), state, list(site_lines.state_lines(site, state, age, now))
    for name in found.keys() | destinations.keys():
        site, partition = place_of(name, destinations)
        online = found.get(site) == "online" and partition in (None, *reports[site].partitions)
        if not name.startswith(PYGLIDEIN_SITE):
            yield ("destination", name), online, list(site_lines.online_lines(name, online, now))


def statistics_page(store: Store, after: Key | None, now: float, window: float) -> Stats:
    """Returns a page of the tool statistics, with the queues imported from gxadmin.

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
