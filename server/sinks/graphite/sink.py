"""The Graphite sink and its `doctor` checks.

docs/integrations/graphite.md explains which reports go which way, and what can be lost.
"""

import logging
import math
import socket
import time
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain

import msgspec

from glideway.common.checks import Advice, Finding, examine
from glideway.common.config.retentions import parse_retentions
from glideway.common.errors import SinkError
from glideway.common.messages.names import PYGLIDEIN_SITE
from glideway.common.messages.report import Report
from glideway.server.settings import ServerSettings
from glideway.server.sinks import sockets
from glideway.server.sinks.base import Sink
from glideway.server.sinks.demand import DemandMetrics
from glideway.server.sinks.graphite.carbon import Carbon
from glideway.server.sinks.graphite.repair import Repair
from glideway.server.sinks.graphite.series import (
    Point,
    daily_points,
    demand_gauges,
    gauges,
    job_points,
    pyglidein_gauges,
    usage_gauges,
)
from glideway.server.sinks.graphite.statsd import HANG_SECONDS, Statsd
from glideway.server.sinks.graphite.steps import Merger, Step
from glideway.server.sinks.usage import SiteUsage
from glideway.server.storage.store import LoggedReport, Store
from glideway.server.storage.tables import reports as report_log

log = logging.getLogger(__name__)

FRESH_SECONDS = 3.0  # if statsd flushes every 5 s, a point is then at most one 10 s step late
SETTLE_SECONDS = 20.0  # statsd's default time between flushes, plus one storage step
STATSD_RETRY_SECONDS = 5.0
_CURRENT_SECONDS = 60.0  # without Carbon, a report stays fresh for up to this much longer
_LOSS_LOG_SECONDS = 600.0
JOB_RETENTIONS = "10s:6h,1m:2d,10m:14d"  # as in deploy/graphite/storage-schemas.conf


class GraphiteSink(Sink):
    """Sends fresh reports through statsd, and all others straight to Carbon with their own time."""

    settings_class = None  # `statsd`, `carbon` and `prefix` are settings of the server itself

    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings)
        self._carbon: Carbon | None = None
        self._statsd: Statsd | None = None
        self._store: Store | None = None
        self._statsd_had_tcp = False
        self._statsd_retry_at = 0.0
        # Each site's latest report to statsd, and when it will be in Graphite. Oldest first.
        self._unsettled = OrderedDict[str, tuple[float, LoggedReport]]()
        self._unconfirmed: deque[tuple[float, int]] = deque()  # deadlines and positions
        self._confirmed = 0
        self._quiet_until: dict[str, float] = {}
        self._unflushed: list[LoggedReport] = []  # without Carbon: what a lost statsd may have held
        self._repair = Repair()
        archives = parse_retentions(settings.carbon_retentions)
        self._reports = Merger(archives, self._points_of, self._stored)
        self._jobs = Merger(parse_retentions(JOB_RETENTIONS), partial(job_points, settings.prefix))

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
            self._carbon.send(point for site in sites for point in daily_points(prefix, site))
        elif self._statsd:
            self._statsd.send(totals)
            self._log_loss("each day's usage is left out of Graphite")

    def confirm(self, sent: int) -> int:
        """Confirms a report once both services have kept running for SETTLE_SECONDS after it.

        Neither of them says what it has stored.
        """
        now, position = time.monotonic(), self._confirmed
        while self._unconfirmed and self._unconfirmed[0][0] <= now:
            _, position = self._unconfirmed.popleft()
        if self._carbon and position > self._confirmed:
            self._carbon.probe()
        self._check_clients()
        if self._carbon:
            self._carbon.send(self._points(self._repair.due(wall := time.time())))
            self._repair.finish(wall)
        self._confirmed = position
        return position

    def close(self) -> None:
        if self._statsd:
            self._repair.statsd_lost()
        for client in self._clients():
            client.close()
        if self._store:
            self._store.close()
        self._carbon = self._statsd = self._store = None
        if not self.settings.carbon:
            self._unflushed += [logged for _, logged in self._unsettled.values()]
        self._reports.forget()
        self._unsettled.clear()
        self._unconfirmed.clear()
        self._confirmed = 0

    def _send_watched(self, reports: list[LoggedReport]) -> None:
        if self._carbon:
            self._carbon.send(self._jobs.points(reports, time.time()))
        elif reports:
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
        self._carbon.send(self._reports.points(theirs, time.time()), root="")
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
        Nothing shows that a datagram has arrived, so over UDP all of `live` goes to Carbon too.
        """
        over_udp = bool(self._statsd and not self._statsd.uses_tcp)
        fresh = list(self._points(live))
        sure = [point for point in fresh if over_udp or _is_count(point)]
        self._repair.note(dated, time.time())
        carbon.send(chain(self._reports.points(dated, time.time()), sure))
        if self._statsd:
            self._statsd.send(_levels(fresh))

    def _send_without_carbon(self, live: list[LoggedReport], dated: list[LoggedReport]) -> None:
        assert self._statsd
        self._statsd.send([(path, value) for path, value, _ in self._points(live)])
        if any(not self._is_fresh(each.report) for each in dated):
            self._log_loss("late reports are left out of Graphite")
        elif dated:
            self._log_loss("a site's reports come so fast that they may overwrite each other")

    def _points(self, reports: Sequence[LoggedReport]) -> Iterator[Point]:
        for logged in reports:
            yield from self._points_of(logged)

    def _points_of(self, logged: LoggedReport) -> Iterator[Point]:
        site, report = logged.site, logged.report
        if site.startswith(PYGLIDEIN_SITE):
            numbers = pyglidein_gauges(self.settings.pyglidein_namespace, site, report)
        else:
            numbers = gauges(self.settings.prefix, site, report)
        for path, value in numbers:
            yield path, round(value, 3), report.time  # rounding avoids 1e-07

    def _stored(self, site: str, step: Step) -> Iterator[LoggedReport]:
        self._store = self._store or Store.open(self.settings)
        with (
            self._store.transaction() as database,
            closing(report_log.after(database, site, step.start, ties_from=0)) as found,
        ):
            for at, body in found:
                if at >= step.end:
                    return
                # Merging needs no position.
                yield LoggedReport(0, site, msgspec.json.decode(body, type=Report))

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
        if self._statsd and self._unflushed:
            self._repeat_unflushed(self._statsd)

    def _repeat_unflushed(self, statsd: Statsd) -> None:
        """Sends current levels again. Counts are left out, since statsd may have flushed them."""
        current = [each for each in self._unflushed if self._is_fresh(each.report)]
        statsd.send(_levels(self._points(current)))
        self._unflushed = []

    def _connect_statsd(self) -> None:
        if not self.settings.statsd or time.monotonic() < self._statsd_retry_at:
            return
        try:
            self._statsd = Statsd(self.settings.statsd, had_tcp=self._statsd_had_tcp)
            self._statsd.check()
        except SinkError as error:
            if self._statsd:
                self._statsd.close()
                self._statsd = None
            if not self._carbon:
                raise
            self._repair.statsd_lost()
            if not self.warning:
                log.warning("%s; reports go straight to Carbon", error)
            self.warn(f"{error}; reports go straight to Carbon")
            self._statsd_retry_at = time.monotonic() + STATSD_RETRY_SECONDS
        else:
            self.end_warning()
            self._repair.statsd_back(time.time() + SETTLE_SECONDS)
            self._statsd_had_tcp = self._statsd.uses_tcp


def _is_count(point: Point) -> bool:
    return point[0].endswith(".submitted")


def _levels(points: Iterable[Point]) -> list[tuple[str, float]]:
    return [point[:2] for point in points if not _is_count(point)]


def _has_numbers(report: Report) -> bool:
    return bool(report.total or report.partitions or report.budgets)


def _check_statsd(settings: ServerSettings) -> str:
    if not (address := settings.statsd):
        if settings.carbon:
            return "not set; all points go straight to Carbon"
        raise Advice("not set, so nothing reaches Graphite; set `statsd` and `carbon`")
    if sockets.accepts_tcp(address):
        with sockets.explained("statsd", address):
            sockets.probe(address, HANG_SECONDS)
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
    with sockets.explained("Carbon", address):
        sockets.probe(address)
    return f"{address} accepts TCP"
