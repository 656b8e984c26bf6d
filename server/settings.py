"""The server's settings. docs/reference/settings.md describes each."""

import re
from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import Annotated, Any

from glideway.common.config.loader import between, default_state_dir
from glideway.common.config.machine_reports import MachineReportSettings
from glideway.common.config.postgres_url import PostgresUrl
from glideway.common.config.retentions import parse_retentions
from glideway.common.config.units import Address, HostPort, HttpUrl, Megabytes, Seconds, is_loopback
from glideway.common.messages.names import check_name
from glideway.server.plugins import SINKS

STATSD_NAMESPACE = "stats.gauges"
Network = IPv4Network | IPv6Network


def _retentions(value: object) -> str:
    parse_retentions(str(value))
    return str(value)


def _metric_prefix(value: object) -> str:
    if not re.fullmatch(r"[\w-]{1,64}(\.[\w-]{1,64}){0,7}", str(value), re.ASCII):
        raise ValueError(f"{value!r} is not a prefix; use letters, digits, - and _ between dots")
    return str(value)


def _network(value: object) -> Network:
    try:
        return ip_network(str(value).strip(), strict=False)
    except ValueError:
        example = 'write numbers, such as "192.0.2.7" or "192.0.2.0/24"'
        raise ValueError(f"{value!r} is not an address or a network; {example}") from None


def _nested(one: str, other: str) -> bool:
    """Returns whether two metric prefixes are equal, or one lies below the other."""
    return f"{one}.".startswith(f"{other}.") or f"{other}.".startswith(f"{one}.")


@dataclass(frozen=True)
class Location:
    """A place on Earth, in degrees, from which ranking estimates transfer times."""

    latitude: Annotated[float, between(-90, 90)] | None = None
    longitude: Annotated[float, between(-180, 180)] | None = None

    def __post_init__(self) -> None:
        if (self.latitude is None) != (self.longitude is None):
            raise ValueError("needs both `latitude` and `longitude`, or neither")


@dataclass(frozen=True)
class Destination(Location):
    """A name by which a job router knows a site, or one partition of it."""

    site: Annotated[str, check_name] | None = (
        None  # None means the site with the destination's name
    )
    partition: str | None = None
    max_walltime: Seconds | None = None


@dataclass(frozen=True)
class ServerSettings:
    """All that the server's settings file and flags can set."""

    listen: HostPort = Address("127.0.0.1", 11001)  # noqa: RUF009
    state_dir: Path = field(default_factory=lambda: default_state_dir("server"))
    database: Annotated[PostgresUrl, PostgresUrl] | None = None  # None means SQLite
    standby_for: HttpUrl | None = None
    no_auth: bool = False
    public_pages: bool = False
    tls_cert: Path | None = None
    tls_key: Path | None = None
    allowed_origins: list[str] = field(default_factory=list)
    retention: Annotated[Seconds, between(1, 1e9)] = 35 * 86400
    history_limit: Annotated[Megabytes, between(1, 1e9)] = 4096
    max_calls_per_second: Annotated[float, between(0.1, 1e9)] = 50
    max_series_per_site: Annotated[int, between(100, 1e6)] = 5000
    statsd: HostPort | None = None
    carbon: HostPort | None = None
    carbon_retentions: Annotated[str, _retentions] = "10s:6h,1m:7d,10m:35d,2h:2y"
    prefix: Annotated[str, _metric_prefix] = "glideway"
    galaxy_job_conf: Path | None = None
    machine_reports: MachineReportSettings = field(default_factory=MachineReportSettings)
    collector: str | None = None
    job_constraint: str | None = None
    job_user: str | None = None
    demand_interval: Annotated[Seconds, between(0.1, 3600)] = 30
    demand_max_age: Annotated[Seconds, between(1, 86400)] = 300
    statistics_window: Annotated[Seconds, between(86400, 3660 * 86400)] = 90 * 86400
    destinations: dict[Annotated[str, check_name], Destination] = field(default_factory=dict)
    object_stores: dict[Annotated[str, check_name], Location] = field(default_factory=dict)
    transfer_rate: Annotated[Megabytes, between(1, 1e9)] = 100  # per second, when nearby
    router_addresses: list[Annotated[Network, _network]] = field(default_factory=list)
    pyglidein_addresses: list[Annotated[Network, _network]] = field(default_factory=list)
    pyglidein_namespace: Annotated[str, _metric_prefix] = "pyglidein"
    pyglidein_walltime: Annotated[Seconds, between(0, 365 * 86400)] = 48 * 3600
    credit: dict[Annotated[str, check_name], Annotated[int, between(0, 1e9)]] = field(
        default_factory=dict
    )
    # The sinks' own tables, such as [influxdb], by name.
    tables: Annotated[dict[str, Any], SINKS] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.no_auth and not is_loopback(self.listen.host):
            raise ValueError(
                f"--no-auth works only on loopback, not on {self.listen}; "
                "listen on 127.0.0.1, or make tokens with `glideway token add`"
            )
        ours = f"{STATSD_NAMESPACE}.{self.prefix}" if self.carbon else self.prefix
        if self.pyglidein_addresses and _nested(ours, self.pyglidein_namespace):
            raise ValueError(
                "`pyglidein_namespace` overlaps `prefix`, so pyglidein's clients could write "
                "a site's series; change one of them"
            )
        if self.database and self.standby_for:
            raise ValueError(
                "`standby_for` is for SQLite; remove it, since servers that share a `database` "
                "take over from each other by themselves"
            )
        if self.tls_key and not self.tls_cert:
            raise ValueError("`tls_key` needs `tls_cert` too")
