"""Checks a server's set-up, whether or not it is running."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import closing

from glideway.common.allocation.wording import describe_needs
from glideway.common.checks import Advice, Finding, check_folder, check_private, examine
from glideway.common.config.machine_reports import MachineReportSettings
from glideway.common.config.units import Address, is_loopback
from glideway.common.errors import ConfigError, SinkError, StateError
from glideway.common.text import counted
from glideway.server.auth import tokens
from glideway.server.daemon import listen, tls_context
from glideway.server.settings import ServerSettings
from glideway.server.sinks import SENDERS
from glideway.server.sinks.influxdb.api import InfluxApi
from glideway.server.sinks.influxdb.settings import InfluxSettings
from glideway.server.sinks.machine_reports.sink import Sender
from glideway.server.sources.pool.demand import read_once
from glideway.server.sources.pulsar import consumer
from glideway.server.standby import role_of
from glideway.server.storage.store import Store


def findings(settings: ServerSettings) -> Iterator[Finding]:
    yield examine("state folder", lambda: check_folder(settings.state_dir))
    yield examine("database", lambda: _database(settings))
    yield examine("address", lambda: _address(settings.listen))
    yield examine("TLS", lambda: _tls(settings))
    yield examine("statsd", lambda: _statsd(settings))
    yield examine("Carbon", lambda: _carbon(settings))
    if influxdb := settings.tables.get("influxdb"):
        yield examine("InfluxDB", lambda: _influxdb(influxdb))
    yield from consumer.findings(settings)
    yield from machine_report_findings(settings.machine_reports)
    if primary := settings.standby_for:
        yield examine("standby", lambda: _standby(primary))
    if settings.collector:
        yield examine("pool", lambda: _pool(settings))


def machine_report_findings(table: MachineReportSettings) -> Iterator[Finding]:
    def check(kind: type[Sender]) -> Finding:
        return examine(kind.__name__, lambda: kind(table).check())

    return (check(kind) for kind in SENDERS if kind.is_configured(table))


def _database(settings: ServerSettings) -> str:
    site_count = token_count = 0
    if (settings.state_dir / Store.FILE_NAME).exists():
        with closing(Store(settings.state_dir)) as store, store.transaction() as database:
            if (verdict := database.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise StateError(f"{store.file} is damaged ({verdict}); restore a backup")
            site_count, token_count = len(store.sites()), len(tokens.by_digest(store))
    if not token_count and not settings.no_auth:
        raise Advice("no token exists, so nobody can connect; run: glideway token add SITE")
    return f"{counted(site_count, 'site')}, {counted(token_count, 'token')}"


def _standby(primary: str) -> str:
    if asyncio.run(role_of(primary)) != "active":
        raise Advice(f"{primary} does not answer as active; unless it is down, mend `standby_for`")
    return f"{primary} is active"


def _address(address: Address) -> str:
    try:
        for each in listen(address):
            each.close()
    except ConfigError:
        if _accepts(address):
            return f"{address} is being served"
        raise
    return f"{address} is free"


def _tls(settings: ServerSettings) -> str:
    if tls_context(settings) and (key := settings.tls_key or settings.tls_cert):
        return f"the certificate loads, and {check_private(key)}"
    if not is_loopback(settings.listen.host):
        raise Advice("tokens would travel unencrypted; set `tls_cert` and `tls_key`")
    return "not needed on loopback"


def _statsd(settings: ServerSettings) -> str:
    if not (address := settings.statsd):
        if settings.carbon:
            return "not set; all points go straight to Carbon"
        raise Advice("not set, so nothing reaches Graphite; set `statsd` and `carbon`")
    if _accepts(address):
        return f"{address} accepts TCP"
    try:
        family, kind, _, _, target = socket.getaddrinfo(*address, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.settimeout(0.5)
            probe.connect(target)
            probe.send(b"")
            probe.recv(1)
    except TimeoutError:  # silence is the best that UDP offers
        pass
    except OSError as error:
        raise SinkError(f"{address}: {error.strerror}; start statsd, or mend `statsd`") from None
    raise Advice(f"{address} may take UDP, which can lose gauges; deploy/graphite turns on TCP")


def _carbon(settings: ServerSettings) -> str:
    if not (address := settings.carbon):
        raise Advice("not set, so late reports never reach Graphite; set `carbon`")
    if not _accepts(address):
        raise SinkError(f"{address} takes no connection; start Carbon, or mend `carbon`")
    return f"{address} accepts TCP"


def _influxdb(settings: InfluxSettings) -> str:
    verdict = InfluxApi(settings).check()
    secret = settings.token_file or settings.password_file
    return f"{verdict}, and {check_private(secret)}" if secret else verdict


def _pool(settings: ServerSettings) -> str:
    demand = read_once(settings)
    summary = describe_needs(demand.needs)
    if demand.notes:
        raise Advice("; ".join([summary, *demand.notes]))
    return summary


def _accepts(address: Address) -> bool:
    try:
        socket.create_connection(address, timeout=3).close()
    except OSError:
        return False
    return True
