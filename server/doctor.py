"""Checks a server's set-up for `glideway doctor`, whether or not the server is running."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from glideway.common.allocation.wording import describe_needs
from glideway.common.checks import Advice, Finding, check_folder, check_private, examine
from glideway.common.config.postgres_url import PostgresUrl
from glideway.common.config.units import Address, is_loopback
from glideway.common.errors import ConfigError
from glideway.common.text import counted
from glideway.server import sinks
from glideway.server.auth import tokens
from glideway.server.daemon import listen, tls_context
from glideway.server.history import cuts
from glideway.server.settings import ServerSettings
from glideway.server.sinks.sockets import accepts_tcp
from glideway.server.sources.pool.demand import read_once
from glideway.server.sources.pulsar import consumer
from glideway.server.standby import role_of
from glideway.server.storage.dialects.choice import open_postgres
from glideway.server.storage.store import NoDatabaseError, Store

_METRICS_SINKS = ("graphite", "influxdb")  # listed before Pulsar's brokers, and other sinks after


def findings(settings: ServerSettings, file: Path | None = None) -> Iterator[Finding]:
    """Yields the rows of `glideway doctor server`. Each sink brings its own checks.

    `file` is the one that the settings came from.
    """
    yield examine("state folder", lambda: check_folder(settings.state_dir))
    if file and settings.database and settings.database.has_password:
        yield examine("password", lambda: check_private(file))
    yield (database := examine("database", lambda: _database(settings)))
    if database.result != "failed":  # or these would wait as long, and repeat the error
        if url := settings.database:
            yield examine("PostgreSQL", lambda: _postgres(url))
        yield examine("history", lambda: _history(settings))
    yield examine("address", lambda: _address(settings.listen))
    yield examine("TLS", lambda: _tls(settings))
    for name in _METRICS_SINKS:
        yield from sinks.findings(name, settings)
    yield from consumer.findings(settings)
    for name in sinks.names(settings):
        if name not in _METRICS_SINKS:
            yield from sinks.findings(name, settings)
    if primary := settings.standby_for:
        yield examine("standby", lambda: _standby(primary))
    if settings.collector:
        yield examine("pool", lambda: _pool(settings))


def _database(settings: ServerSettings) -> str:
    site_count = token_count = 0
    with (
        suppress(NoDatabaseError),
        closing(Store.existing(settings)) as store,
        store.transaction() as database,
    ):
        database.check()
        site_count, token_count = len(store.sites()), len(tokens.by_digest(store))
    if not token_count and not settings.no_auth:
        raise Advice("no token exists, so nobody can connect; run: glideway token add SITE")
    return f"{counted(site_count, 'site')}, {counted(token_count, 'token')}"


def _postgres(url: PostgresUrl) -> str:
    with closing(open_postgres(url, migrate=False, create=False)) as database:
        return database.check_durable()


def _history(settings: ServerSettings) -> str:
    used = 0
    with suppress(NoDatabaseError), closing(Store.existing(settings)) as store:
        if store.database.format < 2:
            return "the server makes roll-ups of it at its next start"
        if cut_short := cuts.describe(store, time.time()):
            raise Advice(cut_short)
        used = store.limited_bytes()
    return f"it takes {used >> 20:,} of {settings.history_limit:,} MB"


def _standby(primary: str) -> str:
    if asyncio.run(role_of(primary)) != "active":
        raise Advice(
            f"{primary} does not answer as the active server; if it is up, fix `standby_for`"
        )
    return f"{primary} is active"


def _address(address: Address) -> str:
    try:
        for each in listen(address):
            each.close()
    except ConfigError:
        if accepts_tcp(address):
            return f"{address} is being served"
        raise
    return f"{address} is free"


def _tls(settings: ServerSettings) -> str:
    if tls_context(settings) and (key := settings.tls_key or settings.tls_cert):
        return f"the certificate loads, and {check_private(key)}"
    if not is_loopback(settings.listen.host):
        raise Advice("tokens would travel unencrypted; set `tls_cert` and `tls_key`")
    return "not needed on loopback"


def _pool(settings: ServerSettings) -> str:
    reading = read_once(settings)
    summary = describe_needs([each.need for each in reading.classes])
    if reading.notes:
        raise Advice("; ".join([summary, *reading.notes]))
    return summary
