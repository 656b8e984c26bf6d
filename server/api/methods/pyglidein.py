"""The two methods that unchanged pyglidein clients call. Each client is stored as a site.

`get_state` has no parameters, and only `monitoring` names the client. So the server knows who asks
for the demand by the address from which both calls come.
"""

import math
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct

from glideway.common.errors import RpcError
from glideway.common.messages.calls import DrainCall, ErrorCode, NoParameters
from glideway.common.messages.fields import MAX_NAME, Name, Text
from glideway.common.messages.glideins import Downtime, Need
from glideway.common.messages.names import PYGLIDEIN_SITE
from glideway.common.messages.report import CLOCK_TOLERANCE, QueueMetrics, Report, Section
from glideway.common.messages.status import SiteStatus
from glideway.server.allocation import downtimes
from glideway.server.allocation.coordinator import Coordinator
from glideway.server.auth.caller import Caller
from glideway.server.settings import ServerSettings
from glideway.server.sites.registry import Sites
from glideway.server.sites.state import STALE_AFTER, AddressedCall
from glideway.server.storage.store import SiteRecord

MAX_CLIENTS = 200  # that have called within `retention`
MAX_PARTITIONS = 32

_DEFAULT_PARTITION = "Cluster"
_DEFAULT_MEMORY_MB, _DEFAULT_DISK_MB = 2000, 10_000  # pyglidein's, for a job that states none
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 300, 3600
_MAX_VALUE = 10**9  # a client with no idle glidein sends a far larger `min_idle_time`
_MAX_IDLE = 20_000  # glideins; a client that claims more is not believed
_MAX_ASKERS = 10 * MAX_CLIENTS
_MAX_ADDRESSES = 8  # of one client, which may be behind a NAT that has several
_ADDRESS_SECONDS = 86400  # for how long after its last use an address is still the client's
_COUNTS = ("submitted", "running", "idle")
_NOT_COUNTED = (
    "pyglidein counts its glideins only while it gets demand, so some may still run or wait"
)
_FIELDS = {
    "glideins_launched": "submitted",
    "glideins_running": "running",
    "glideins_idle": "idle",
    "min_idle_time": "min_idle_time",
    "avg_idle_time": "avg_idle_time",
    "max_idle_time": "max_idle_time",
}

_Scalar = float | str | bool | None
_Metric = Annotated[dict[Name, _Scalar], Meta(max_length=MAX_PARTITIONS)] | _Scalar


class _Metrics(Struct, kw_only=True):
    glideins_launched: _Metric = None
    glideins_running: _Metric = None
    glideins_idle: _Metric = None
    min_idle_time: _Metric = None
    avg_idle_time: _Metric = None
    max_idle_time: _Metric = None


class Monitoring(_Metrics):
    """The parameters of `monitoring`.

    The client's `timestamp` is ignored, because it is wrong by the offset of its time zone.
    """

    uuid: Text
    metrics: _Metrics | None = None  # clients before version 1.1 send them beside `uuid`


class PyglideinMethods:
    """The handlers of `get_state` and `monitoring`."""

    def __init__(self, settings: ServerSettings, sites: Sites, coordinator: Coordinator) -> None:
        self._sites, self._coordinator = sites, coordinator
        self._clients = _Clients(sites.values(), settings.retention)
        self._walltime = settings.pyglidein_walltime
        self._got_demand: dict[str, bool] = {}  # in the last answer, by address; oldest first

    async def get_state(self, caller: Caller, _: NoParameters) -> list[dict[str, Any]]:
        demand = self._coordinator.demand_to_serve()
        closed = self._drained_at(caller.address, time.time())
        rows = _state(demand.needs) if demand and not closed else []
        if rows and not await self._coordinator.may_grant():
            rows = []
        if caller.address:
            self._got_demand.pop(caller.address, None)
            self._got_demand[caller.address] = bool(rows)
            if len(self._got_demand) > _MAX_ASKERS:
                del self._got_demand[next(iter(self._got_demand))]
        return rows

    async def monitoring(self, caller: Caller, call: Monitoring) -> str:
        if caller.digest:
            problem = "`monitoring` takes no token; call it from one of `pyglidein_addresses`"
            raise RpcError(ErrorCode.FORBIDDEN, problem)
        site, now = _site_name(call.uuid), time.time()
        interval, got_demand = self._clients.admit(site, now), self._got_demand.get(caller.address)
        report = _report(call.metrics or call, now, interval, had_no_demand=got_demand is False)
        addresses = self._sites[site].addresses if site in self._sites else {}
        if got_demand is not None:  # with `ssh_state`, another host asks for the demand
            addresses = _latest(addresses | {caller.address: now}, now)
            if (drained := self._drained_at(caller.address, now)) and site not in drained:
                report.add_note(
                    f"it gets no demand, because it calls from the same address as {drained[0]}, "
                    "which is drained; undrain that site"
                )
        await self._sites.accept(AddressedCall(site, report, addresses=addresses))
        return ""

    def _drained_at(self, address: str, now: float) -> list[str]:
        """Returns the sites at an address whose new glideins could run into a downtime."""
        return [
            site
            for site, plans in self._coordinator.downtimes.items()
            if site in self._sites
            and address in self._sites[site].addresses
            and any(each.start < now + self._walltime for each in downtimes.upcoming(plans, now))
        ]


def require_drainable(sites: Mapping[str, SiteRecord], call: DrainCall, now: float) -> None:
    """Raises RpcError if the site runs pyglidein, and the drain would not do what it says."""
    if not call.site.startswith(PYGLIDEIN_SITE):
        return
    addresses = sites[call.site].addresses if call.site in sites else {}
    neighbours = [
        (name, address)
        for name, record in sites.items()
        for address in _latest(record.addresses, now)
        if name != call.site and address in addresses
    ]
    if call.retire:
        problem = "its workers take no orders from this server; leave out --retire"
    elif not addresses:
        problem = (
            "the server has not seen it ask for demand; try again after its next report, or, if "
            "it uses `ssh_state`, have its admin stop the client"
        )
    elif neighbours:
        other, address = min(neighbours)
        problem = (
            f"it calls from {address}, as {other} does, and pyglidein asks for demand without "
            f"giving its name; have its admin stop the client, or run `glideway forget {other}` "
            "if that one is gone"
        )
    else:
        return
    raise RpcError(ErrorCode.INVALID_PARAMS, f"{call.site} cannot be drained: {problem}")


def drop_placeholders(site: SiteStatus) -> None:
    """Removes the partitions of a client that has not counted. Only Graphite gets their zeros."""
    if site.site.startswith(PYGLIDEIN_SITE) and site.total and not site.total.glideins:
        site.partitions = {}


def _latest(addresses: dict[str, float], now: float) -> dict[str, float]:
    recent = sorted((at, each) for each, at in addresses.items() if now - at < _ADDRESS_SECONDS)
    return {address: at for at, address in recent[-_MAX_ADDRESSES:]}


def waiting_glideins(
    sites: Mapping[str, SiteRecord],
    now: float,
    plans: Mapping[str, Sequence[Downtime]] | None = None,
) -> list[tuple[float, int]]:
    """Returns the average age and the number of each pyglidein client's idle glideins.

    Clients that are drained, have stopped reporting, or claim an absurd number are left out.
    """
    waiting = []
    for name in (name for name in sites if name.startswith(PYGLIDEIN_SITE)):
        report = sites[name].latest
        silence, glideins = max(0, now - report.time), report.total and report.total.glideins
        live = -CLOCK_TOLERANCE < now - report.time <= STALE_AFTER * report.interval
        drained = downtimes.has_begun((plans or {}).get(name, ()), now)
        if live and not drained and glideins and 0 < glideins.idle <= _MAX_IDLE:
            waiting.append(((glideins.avg_idle_time or 0) + silence, glideins.idle))
    return waiting


class _Clients:
    """When each pyglidein client last called, so that their number can be limited.

    The sites' records would not do, since they lack the calls that still wait for the disk.
    """

    def __init__(self, records: Iterable[SiteRecord], retention: float) -> None:
        self._retention = retention
        self._heard = {r.name: r.latest.time for r in records if r.name.startswith(PYGLIDEIN_SITE)}

    def admit(self, site: str, now: float) -> float:
        """Notes a call, or refuses one client too many. Returns the client's report interval.

        A client does not state its interval, so this is the time since its previous call.
        """
        if now - self._heard.get(site, -math.inf) >= self._retention:  # new, so drop the expired
            self._heard = {s: at for s, at in self._heard.items() if now - at < self._retention}
        if site not in self._heard and len(self._heard) >= MAX_CLIENTS:
            problem = f"the server knows {MAX_CLIENTS} pyglidein clients already; reuse a `uuid`"
            raise RpcError(ErrorCode.FORBIDDEN, problem)
        gap, self._heard[site] = now - self._heard.get(site, now), now
        return min(max(round(gap), _SHORTEST_INTERVAL), _LONGEST_INTERVAL)


def _state(needs: Iterable[Need]) -> list[dict[str, Any]]:
    """Returns the demand as pyglidein's clients expect it, with one row for each size.

    The classes of one shape are merged. So are needs that differ only in `os`, because a client
    cannot sort a null `os`.
    """
    by_size = defaultdict(list)
    for need in (each for each in needs if each.count):
        job = need.shape
        memory, disk = job.memory_mb or _DEFAULT_MEMORY_MB, job.disk_mb or _DEFAULT_DISK_MB
        by_size[job.cpus, memory, disk, job.gpus].append(need)
    return [
        dict(zip(("cpus", "memory", "disk", "gpus"), size, strict=True))
        | {"os": _common_os(alike), "count": sum(need.count for need in alike)}
        for size, alike in by_size.items()
    ]


def _common_os(needs: list[Need]) -> str | None:
    """Returns the operating system that all of the needs ask for, or None."""
    first, *others = {need.shape.os for need in needs}
    # Users write this value, and we do not know how a client quotes it, so only plain words pass.
    return first if not others and re.fullmatch(r"\w[\w.-]*", first, re.ASCII) else None


def _site_name(client: str) -> str:
    word, longest = re.sub(r"\W", "", client, flags=re.ASCII), MAX_NAME - len(PYGLIDEIN_SITE)
    if not 0 < len(word) <= longest:
        raise RpcError(ErrorCode.INVALID_PARAMS, f"`uuid` needs 1 to {longest} letters or digits")
    return PYGLIDEIN_SITE + word


def _report(metrics: _Metrics, now: float, interval: float, had_no_demand: bool = False) -> Report:
    """Returns a client's report. The total holds only what the client has measured.

    A client that got no demand does not look at its queue, and sends 0 for each count.
    """
    sent: dict[str, dict[str, int]] = defaultdict(dict)
    for name, field in _FIELDS.items():
        given = getattr(metrics, name)
        by_partition = given if isinstance(given, dict) else {_DEFAULT_PARTITION: given}
        for partition, value in by_partition.items():
            if value is not None:
                sent[partition][field] = _whole(value)
    total = _total(list(sent.values()))
    counted = not had_no_demand or any(total.get(field) for field in _COUNTS)
    # pyglidein's server always wrote every series of the default partition.
    default = dict.fromkeys(_FIELDS.values(), 0) | sent.get(_DEFAULT_PARTITION, {})
    partitions = sent | {_DEFAULT_PARTITION: default}
    report = Report(
        id=secrets.token_hex(16),
        time=now,
        interval=interval,
        scheduler="pyglidein",
        total=_section(total) if counted else Section(),
        partitions={partition: _section(each) for partition, each in partitions.items()},
    )
    if not counted:
        report.add_note(_NOT_COUNTED)
    elif without := [name for name, each in sent.items() if "idle" not in each]:
        report.add_note(
            f"it does not count the idle glideins of {', '.join(without)}; set `idle_cmd`"
        )
    return report


def _total(partitions: list[dict[str, int]]) -> dict[str, int]:
    """Returns the site's total of each number that was sent.

    A client gives the idle times of all of its glideins under one partition.
    """
    rules: dict[str, Callable[[list[int]], int]] = {
        "min_idle_time": min,
        "avg_idle_time": max,
        "max_idle_time": max,
    }
    return {
        field: rules.get(field, sum)([each[field] for each in partitions if each.get(field)] or [0])
        for field in _FIELDS.values()
        if any(field in each for each in partitions)
    }


def _section(numbers: dict[str, Any]) -> Section:
    required: dict[str, Any] = {"running": 0, "idle": 0}
    return Section(glideins=QueueMetrics(**required | numbers))


def _whole(value: _Scalar) -> int:
    """Returns the value rounded down. As in pyglidein, anything but a number counts as 0."""
    try:
        number = float(value or 0)
    except ValueError:
        return 0
    return math.floor(number) if 0 <= number <= _MAX_VALUE else 0
