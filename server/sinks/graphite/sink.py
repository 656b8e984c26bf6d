"""The Graphite sink and its `doctor` checks.

docs/integrations/graphite.md explains which reports go which way, and what can be lost.
"""

import logging
import math
import socket
import time
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from glideway.common.checks import Advice, Finding, examine
from glideway.common.errors import SinkError
from glideway.common.messages.names import PYGLIDEIN_SITE
from glideway.common.messages.report import Report
from glideway.server.settings import ServerSettings
from glideway.server.sinks import sockets
from glideway.server.sinks.base import Sink
from glideway.server.sinks.demand import DemandMetrics
from glideway.server.sinks.graphite.carbon import Carbon
from glideway.server.sinks.graphite.series import (
    Point,
    daily_points,
    demand_gauges,
    gauges,
    job_points,
    pyglidein_gauges,
    usage_gauges,
)
from glideway.server.sinks.graphite.statsd import Statsd
from glideway.server.sinks.usage import SiteUsage
from glideway.server.storage.store import LoggedReport

log = logging.getLogger(__name__)

FRESH_SECONDS = 3.0  # if statsd flushes every 5 s, a point is then at most one 10 s step late
SETTLE_SECONDS = 20.0  # statsd's default time between flushes, plus one storage step
STATSD_RETRY_SECONDS = 5.0
_CURRENT_SECONDS = 60.0  # without Carbon, a report stays fresh for up to this much longer
_LOSS_LOG_SECONDS = 600.0
_BATCH_POINTS = 5000  # so that Carbon reads each batch well within the time-out


class GraphiteSink(Sink):
    """Sends fresh reports through statsd, and all others straight to Carbon with their own time."""

    settings_class = None  # `statsd`, `carbon` and `prefix` are settings of the server itself

    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings)
        self._carbon: Carbon | None = None
        self._statsd: Statsd | None = None
        self._statsd_had_tcp = False
        self._statsd_retry_at = 0.0
        # Each site's latest report to statsd, and when it will be in Graphite. Oldest first.
        self._unsettled = OrderedDict[str, tuple[float, LoggedReport]]()
        self._unconfirmed: deque[tuple[float, int]] = deque()  # deadlines and positions
        self._confirmed = 0
        self._quiet_until: dict[str, float] = {}

    @classmethod
    def is_configured(cls, settings: ServerSettings) -> bool:
        return bool(settings.statsd or settings.carbon)

    @classmethod
    def findings(cls, name: str, settings: ServerSettings) -> Iterator[Finding]:
        """Checks both services even if neither is set, to warn that nothing reaches Graphite."""
        yield examine("statsd", lambda: _check_statsd(settings))
        yield examine("Carbon", lambda: _check_carbon(settings))

    def send(self, reports: Sequence[LoggedReport]) -> None:
        self._check_clients()
        self._send_watched([each for each in reports if each.report.watched])
        readable = [each for each in reports if _has_numbers(each.report)]
        live, dated = self._route(self._send_pyglidein(readable))
        if self._carbon:
            self._send_with_carbon(self._carbon, live, dated)
        else:
            self._send_without_carbon(live, dated)
        deadline = math.ceil(time.monotonic() + SETTLE_SECONDS)  # so one cursor write a second
        self._unconfirmed.append((deadline if self._carbon else 0, reports[-1].position))

    def send_demand(self, demand: DemandMetrics, now: float) -> None:
        """Prefers Carbon, since a statsd without `deleteGauges` would fill the gaps."""
        self._check_clients()
        levels = list(demand_gauges(self.settings.prefix, demand))
        if self._carbon:
            self._carbon.send((path, value, now) for path, value in levels)
        elif self._statsd:
            self._statsd.send(levels)

    def send_usage(self, usage: Iterable[SiteUsage], now: float) -> None:
        """Sends the totals at the present time, and each day's hours at that day's time."""
        self._check_clients()
        prefix, sites = self.settings.prefix, list(usage)
        totals = [gauge for site in sites for gauge in usage_gauges(prefix, site)]
        if self._carbon:
            self._carbon.send((path, value, now) for path, value in totals)
            days = (point for site in sites for point in daily_points(prefix, site))
            while batch := list(islice(days, _BATCH_POINTS)):
                self._carbon.send(batch)
        elif self._statsd:
            self._statsd.send(totals)
            self._log_loss("each day's usage is left out of Graphite")

    def confirm(self, sent: int) -> int:
        """Confirms a report once both services have stayed up for SETTLE_SECONDS after it.

        Neither of them says what it has stored.
        """
        now, position = time.monotonic(), self._confirmed
        while self._unconfirmed and self._unconfirmed[0][0] <= now:
            _, position = self._unconfirmed.popleft()
        if self._carbon and position > self._confirmed:
            self._carbon.send([])
        self._check_clients()
        self._confirmed = position
        return position

    def close(self) -> None:
        for client in self._clients():
            client.close()
        self._carbon = self._statsd = None
        self._unsettled.clear()
        self._unconfirmed.clear()
        self._confirmed = 0

    def _send_watched(self, reports: list[LoggedReport]) -> None:
        for logged in reports:
            if self._carbon:
                self._carbon.send(job_points(self.settings.prefix, logged))
            else:
                self._log_loss("the samples of watched jobs are left out of Graphite")

    def _send_pyglidein(self, reports: list[LoggedReport]) -> list[LoggedReport]:
        """Sends the reports of pyglidein's clients to Carbon, and returns those that are unsent.

        pyglidein's own paths are outside statsd's namespace, so only Carbon can store them.
        """
        theirs = [each for each in reports if each.site.startswith(PYGLIDEIN_SITE)]
        if not theirs:
            return reports
        if not self._carbon:
            self._log_loss("pyglidein's series are under `stats.gauges`, not at their old paths")
            return reports
        self._carbon.send(self._points(theirs), root="")
        return [each for each in reports if not each.site.startswith(PYGLIDEIN_SITE)]

    def _route(
        self, reports: Sequence[LoggedReport]
    ) -> tuple[list[LoggedReport], list[LoggedReport]]:
        """Returns the reports for statsd, and those that must be sent with their own time."""
        now = time.monotonic()
        while self._unsettled and next(iter(self._unsettled.values()))[0] <= now:
            self._unsettled.popitem(last=False)
        live, dated = [], []
        for logged in reports:
            # A flush or a step keeps only its last value, so this may overwrite the site's last.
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
        # Without Carbon a late report is lost, so one counts as fresh until the next is due.
        return age <= FRESH_SECONDS + min(report.interval + report.read_seconds, _CURRENT_SECONDS)

    def _send_with_carbon(
        self, carbon: Carbon, live: list[LoggedReport], dated: list[LoggedReport]
    ) -> None:
        """Sends `live` to statsd and `dated` to Carbon, but `submitted` always to Carbon.

        Graphite sums that metric. With its own time, a point that is sent twice counts once.
        """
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
            self._log_loss("late reports are left out of Graphite")
        elif dated:
            self._log_loss("a site's reports come so fast that they may overwrite each other")

    def _points(self, reports: Sequence[LoggedReport]) -> Iterator[Point]:
        for logged in reports:
            if logged.site.startswith(PYGLIDEIN_SITE):
                numbers = pyglidein_gauges(
                    self.settings.pyglidein_namespace, logged.site, logged.report
                )
            else:
                numbers = gauges(self.settings.prefix, logged.site, logged.report)
            for path, value in numbers:
                yield path, round(value, 3), logged.report.time  # rounding avoids 1e-07

    def _log_loss(self, loss: str) -> None:
        """Logs what is lost because `carbon` is not set, but not at every report."""
        if time.monotonic() >= self._quiet_until.get(loss, 0):
            self._quiet_until[loss] = time.monotonic() + _LOSS_LOG_SECONDS
            log.warning("%s; set `carbon`, so that each report is stored at its own time", loss)

    def _clients(self) -> list[Carbon | Statsd]:
        return [client for client in (self._carbon, self._statsd) if client]

    def _check_clients(self) -> None:
        """Connects, and raises if a service has gone away since the last call."""
        if self.settings.carbon and not self._carbon:
            self._carbon = Carbon(self.settings.carbon)
        if not self._statsd:
            self._connect_statsd()
        for client in self._clients():
            client.check()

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


def _has_numbers(report: Report) -> bool:
    return bool(report.total or report.partitions or report.budgets)


def _check_statsd(settings: ServerSettings) -> str:
    if not (address := settings.statsd):
        if settings.carbon:
            return "not set; all points go straight to Carbon"
        raise Advice("not set, so nothing reaches Graphite; set `statsd` and `carbon`")
    if sockets.accepts_tcp(address):
        return f"{address} accepts TCP"
    try:
        family, kind, _, _, target = socket.getaddrinfo(*address, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.settimeout(0.5)
            probe.connect(target)
            probe.send(b"")
            probe.recv(1)
    except TimeoutError:  # over UDP, a statsd that works gives no answer
        pass
    except OSError as error:
        raise SinkError(f"{address}: {error.strerror}; start statsd, or fix `statsd`") from None
    raise Advice(
        f"{address} accepts no TCP, so gauges go over UDP and can be lost; "
        "start statsd with deploy/graphite/statsd.js, which turns on TCP"
    )


def _check_carbon(settings: ServerSettings) -> str:
    if not (address := settings.carbon):
        raise Advice("not set, so late reports never reach Graphite; set `carbon`")
    if not sockets.accepts_tcp(address):
        raise SinkError(f"{address} accepts no connection; start Carbon, or fix `carbon`")
    return f"{address} accepts TCP"
