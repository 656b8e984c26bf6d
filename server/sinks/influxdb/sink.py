"""Writes each report at its own time, so that sending it twice changes nothing."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from glideway.common.messages.names import PYGLIDEIN_SITE
from glideway.server.settings import ServerSettings
from glideway.server.sinks.base import Sink
from glideway.server.sinks.influxdb import line_protocol, periodic, site_lines
from glideway.server.sinks.influxdb.api import InfluxApi
from glideway.server.sinks.influxdb.settings import InfluxSettings
from glideway.server.statistics.rules import destinations_of
from glideway.server.statistics.tables import Key
from glideway.server.storage.store import LoggedReport, Store

log = logging.getLogger(__name__)

BATCH_LINES = 5000
LOOK_SECONDS = 3.0  # for a change of state
STATES_SECONDS = 60.0
STATISTICS_SECONDS = 900.0
WARNING_SECONDS = 600.0
_LOOK_SHARE = 0.02  # of our time at most, however many sites there are


class InfluxSink(Sink):
    settings_class = InfluxSettings

    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings)
        self._influxdb: InfluxSettings = settings.tables["influxdb"]
        self._api: InfluxApi | None = InfluxApi(self._influxdb)  # a bad file stops the start
        self._store: Store | None = None
        self._states: dict[tuple[str, str], object] = {}  # as last written
        self._statistics_after: Key | None = None
        self._look_at = self._states_at = self._statistics_at = 0.0

    @staticmethod
    def is_configured(settings: ServerSettings) -> bool:
        return "influxdb" in settings.tables

    def send(self, reports: Sequence[LoggedReport]) -> None:
        self._write(line for logged in reports for line in self._lines(logged))

    def confirm(self, sent: int) -> int:
        store = self._store = self._store or Store(self.settings.state_dir)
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
        if site.startswith(PYGLIDEIN_SITE):
            return
        for name, partition in destinations_of(site, self.settings.destinations).items():
            section = report.total if partition is None else report.partitions.get(partition)
            yield from site_lines.destination_lines(name, section, report.time)

    def _write_changed_states(self, store: Store) -> None:
        began = time.monotonic()
        states = list(periodic.states(store, self.settings.destinations, time.time()))
        self._look_at = began + max(LOOK_SECONDS, (time.monotonic() - began) / _LOOK_SHARE)
        changed = (lines for key, value, lines in states if self._states.get(key) != value)
        self._write(line for lines in changed for line in lines)
        self._states = {key: value for key, value, _ in states}

    def _write_some_statistics(self, store: Store) -> None:
        """A page a call, so that reports never wait for long."""
        window = self.settings.statistics_window
        page = periodic.statistics_page(store, self._statistics_after, time.time(), window)
        self._write(line_protocol.statistics_lines(page))
        self._statistics_after = page.next
        if not page.next:
            self._statistics_at = time.monotonic() + STATISTICS_SECONDS

    def _write(self, lines: Iterable[str]) -> None:
        remaining = iter(lines)
        while batch := list(islice(remaining, BATCH_LINES)):
            for count, cause in self._open_api().write(batch):
                self._set_aside(count, cause)

    def _set_aside(self, count: int, cause: str) -> None:
        if not self.warning:
            log.warning("InfluxDB refuses some points, which are left out: %s", cause)
        self.left_out += count
        text = f"points refused and left out: {self.left_out}; the latest cause: {cause}"
        self.warn(text, WARNING_SECONDS)

    def _open_api(self) -> InfluxApi:
        self._api = self._api or InfluxApi(self._influxdb)
        return self._api
