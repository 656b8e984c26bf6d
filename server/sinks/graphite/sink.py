"""Fresh reports go through statsd, and the rest to Carbon.

docs/integrations/graphite.md gives the rule.
"""

import logging
import math
import time
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence

from glideway.common.errors import SinkError
from glideway.common.messages.names import PYGLIDEIN_SITE
from glideway.common.messages.report import Report
from glideway.server.settings import ServerSettings
from glideway.server.sinks.base import Sink
from glideway.server.sinks.graphite.carbon import Carbon, Point
from glideway.server.sinks.graphite.series import gauges, job_points, pyglidein_gauges
from glideway.server.sinks.graphite.statsd import Statsd
from glideway.server.storage.store import LoggedReport

log = logging.getLogger(__name__)

FRESH_SECONDS = 3.0  # with deploy/'s flush of 5 s, a point stays within one step of 10 s
SETTLE_SECONDS = 20.0  # statsd's default flush, and then the storage step that it lands in
STATSD_RETRY_SECONDS = 5.0
_CURRENT_SECONDS = 60.0
_COMPLAINT_SECONDS = 600.0


class GraphiteSink(Sink):
    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings)
        self._carbon: Carbon | None = None
        self._statsd: Statsd | None = None
        self._statsd_had_tcp = False
        self._statsd_retry_at = 0.0
        self._unsettled = OrderedDict[str, tuple[float, LoggedReport]]()  # by site; deadlines rise
        self._unconfirmed: deque[tuple[float, int]] = deque()  # deadlines and positions
        self._confirmed = 0
        self._quiet_until: dict[str, float] = {}

    @staticmethod
    def is_configured(settings: ServerSettings) -> bool:
        return bool(settings.statsd or settings.carbon)

    def send(self, reports: Sequence[LoggedReport]) -> None:
        self._check_links()
        self._send_watched([each for each in reports if each.report.watched])
        readable = [each for each in reports if each.report.total or each.report.partitions]
        live, dated = self._route(self._send_pyglidein(readable))
        if self._carbon:
            self._send_with_carbon(self._carbon, live, dated)
        else:
            self._send_without_carbon(live, dated)
        deadline = math.ceil(time.monotonic() + SETTLE_SECONDS)  # one cursor write a second
        self._unconfirmed.append((deadline if self._carbon else 0, reports[-1].position))

    def confirm(self, sent: int) -> int:
        """Neither service says what it has stored, so we trust what both have long outlived."""
        now, position = time.monotonic(), self._confirmed
        while self._unconfirmed and self._unconfirmed[0][0] <= now:
            _, position = self._unconfirmed.popleft()
        if self._carbon and position > self._confirmed:
            self._carbon.send([])
        self._check_links()
        self._confirmed = position
        return position

    def close(self) -> None:
        for link in self._links():
            link.close()
        self._carbon = self._statsd = None
        self._unsettled.clear()
        self._unconfirmed.clear()
        self._confirmed = 0

    def _send_watched(self, reports: list[LoggedReport]) -> None:
        for logged in reports:
            if self._carbon:
                self._carbon.send(job_points(self.settings.prefix, logged))
            else:
                self._complain("the samples of watched jobs are left out of Graphite")

    def _send_pyglidein(self, reports: list[LoggedReport]) -> list[LoggedReport]:
        """Returns the rest. pyglidein wrote straight to Carbon, outside statsd's namespace."""
        theirs = [each for each in reports if each.site.startswith(PYGLIDEIN_SITE)]
        if not theirs:
            return reports
        if not self._carbon:
            self._complain("pyglidein's series are under `stats.gauges`, not at their old paths")
            return reports
        self._carbon.send(self._points(theirs), root="")
        return [each for each in reports if not each.site.startswith(PYGLIDEIN_SITE)]

    def _route(
        self, reports: Sequence[LoggedReport]
    ) -> tuple[list[LoggedReport], list[LoggedReport]]:
        """Those for statsd, and those that only a point with its own time can place."""
        now = time.monotonic()
        while self._unsettled and next(iter(self._unsettled.values()))[0] <= now:
            self._unsettled.popitem(last=False)
        live, dated = [], []
        for logged in reports:
            # A flush or a step keeps only its last value, so this may overwrite its forerunner.
            if overtaken := self._unsettled.pop(logged.site, None):
                dated.append(overtaken[1])
            if self._statsd and self._is_fresh(logged.report):
                self._unsettled[logged.site] = (now + SETTLE_SECONDS, logged)
                live.append(logged)
            else:
                dated.append(logged)
        return live, dated

    def _is_fresh(self, report: Report) -> bool:
        age = time.time() - report.time
        if self._carbon:
            return age <= FRESH_SECONDS
        # It is statsd or nothing, so a report counts as current until the next one is due.
        return age <= FRESH_SECONDS + min(report.interval + report.read_seconds, _CURRENT_SECONDS)

    def _send_with_carbon(
        self, carbon: Carbon, live: list[LoggedReport], dated: list[LoggedReport]
    ) -> None:
        """`submitted` is summed, so it always keeps its own time: a repeat then overwrites it."""
        levels, points = [], list(self._points(dated))
        for path, value, at in self._points(live):
            if path.endswith(".submitted"):
                points.append((path, value, at))
            else:
                levels.append((path, value))
        if points:
            carbon.send(points)
        if self._statsd:
            self._statsd.send(levels)

    def _send_without_carbon(self, live: list[LoggedReport], dated: list[LoggedReport]) -> None:
        assert self._statsd
        self._statsd.send([(path, value) for path, value, _ in self._points(live)])
        if any(not self._is_fresh(each.report) for each in dated):
            self._complain("late reports are left out of Graphite")
        elif dated:
            self._complain("a site's reports come so fast that they may overwrite each other")

    def _points(self, reports: Sequence[LoggedReport]) -> Iterator[Point]:
        for logged in reports:
            if logged.site.startswith(PYGLIDEIN_SITE):
                numbers = pyglidein_gauges(
                    self.settings.pyglidein_namespace, logged.site, logged.report
                )
            else:
                numbers = gauges(self.settings.prefix, logged.site, logged.report)
            for path, value in numbers:
                yield path, round(value, 3), logged.report.time  # so never in exponent form

    def _complain(self, loss: str) -> None:
        if time.monotonic() >= self._quiet_until.get(loss, 0):
            self._quiet_until[loss] = time.monotonic() + _COMPLAINT_SECONDS
            log.warning("%s; set `carbon` to place each report at its own time", loss)

    def _links(self) -> list[Carbon | Statsd]:
        return [link for link in (self._carbon, self._statsd) if link]

    def _check_links(self) -> None:
        """Connects, and raises if a service has gone away since the last call."""
        if self.settings.carbon and not self._carbon:
            self._carbon = Carbon(self.settings.carbon)
        if not self._statsd:
            self._connect_statsd()
        for link in self._links():
            link.check()

    def _connect_statsd(self) -> None:
        if not self.settings.statsd or time.monotonic() < self._statsd_retry_at:
            return
        try:
            self._statsd = Statsd(self.settings.statsd, had_tcp=self._statsd_had_tcp)
        except SinkError as error:
            if not self._carbon:
                raise
            if not self.warning:
                log.warning("%s; reports go straight to Carbon", error)
            self.warn(f"{error}; reports go straight to Carbon")
            self._statsd_retry_at = time.monotonic() + STATSD_RETRY_SECONDS
        else:
            self.end_warning()
            self._statsd_had_tcp = self._statsd.uses_tcp
