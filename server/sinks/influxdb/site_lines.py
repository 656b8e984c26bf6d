"""Sites' reports and states in InfluxDB's line protocol.

docs/integrations/influxdb.md lists the names.
"""

from collections.abc import Iterable, Iterator, Mapping

from glideway.common.messages.budgets import BudgetStatus
from glideway.common.messages.names import PYGLIDEIN_SITE
from glideway.common.messages.report import Section, numbers
from glideway.common.messages.status import SiteState, Status
from glideway.server.sinks.budgets import budget_metrics
from glideway.server.sinks.demand import DemandMetrics
from glideway.server.sinks.influxdb.line_protocol import Value, line

_USAGE_NAMES = {  # total, busy and free, as the Pulsar sites' scripts call them
    "cpus": ("total_detected_cpus", "claimed_cpus", "unclaimed_cpus"),
    "memory_mb": ("total_memory", "claimed_memory", "unclaimed_memory"),
    "gpus": ("total_gpu_slots", "claimed_gpus", "unclaimed_gpus"),
}


def status_lines(status: Status) -> Iterator[str]:
    """Yields the lines of `glideway status --format influx`.

    Numbers carry their report's time, so running the command twice adds no second point.
    """
    for site in status.sites:
        yield from state_lines(site.site, site.state, site.age, status.time)
        current = site.state == "online" and site.time is not None
        if current:
            yield from section_lines(site.site, site.total, site.partitions, site.time or 0)
            yield from budget_lines(site.site, site.budgets, site.time or 0)
        if not site.site.startswith(PYGLIDEIN_SITE):
            if current:
                yield from destination_lines(site.site, site.total, site.time or 0)
            yield from online_lines(site.site, current, status.time)
    for sink in status.sinks:
        health = {"healthy": int(sink.error is None), "backlog": sink.backlog}
        yield from _point("glideway_sink", {"sink": sink.name}, health, status.time)


def section_lines(
    site: str, total: Section | None, partitions: Mapping[str, Section], time: float
) -> Iterator[str]:
    """Yields a report's metrics.

    The total is a measurement of its own, because a job in two partitions counts in both.
    """
    if total:
        yield from _point("glideway_site", {"site": site}, _fields(total), time)
    for name, section in partitions.items():
        tags = {"site": site, "partition": name}
        yield from _point("glideway_partition", tags, _fields(section), time)


def budget_lines(site: str, budgets: Iterable[BudgetStatus], time: float) -> Iterator[str]:
    for (kind, unit), fields in budget_metrics(budgets).items():
        tags = {"site": site, "unit": unit}
        if kind is None:
            yield from _point("glideway_site_budget", tags, fields, time)
        else:
            yield from _point("glideway_kind_budget", {**tags, "kind": kind}, fields, time)


def demand_lines(demand: DemandMetrics, time: float) -> Iterator[str]:
    return _point("glideway_demand", {}, _fields(demand), time)


def state_lines(site: str, state: SiteState, age: float | None, time: float) -> Iterator[str]:
    fields: dict[str, Value] = {"state": state, "online": int(state == "online"), "age": age}
    return _point("glideway_status", {"site": site}, fields, time)


def destination_lines(name: str, section: Section | None, time: float) -> Iterator[str]:
    """Yields what one report says of a destination. With no section, it is marked offline."""
    fields: dict[str, Value] = {"querytime": time}
    if section and section.capacity:
        for resource, (total, busy, free) in _USAGE_NAMES.items():
            amount = getattr(section.capacity, resource)
            fields |= {total: amount.total, busy: max(0, amount.total - amount.free)}
            fields[free] = amount.free
    yield from _usage(name, section is not None, fields, time)
    if section and section.jobs:
        for state, count in (("queued", section.jobs.idle), ("running", section.jobs.running)):
            tags = {"destination_id": name, "state": state}
            yield from _point("queue_by_destination", tags, {"count": count}, time)


def online_lines(name: str, online: bool, time: float) -> Iterator[str]:
    return _usage(name, online, {}, time)


def _usage(name: str, online: bool, fields: Mapping[str, Value], time: float) -> Iterator[str]:
    # The Pulsar sites' scripts write the id as a field. In a database with their points, WHERE
    # looks only at the field, so we write both a field and a tag.
    more = {"destination_id": name, "destination_status": "online" if online else "offline"}
    return _point("htcondor_cluster_usage", {"destination_id": name}, {**fields, **more}, time)


def _fields(group: Section | DemandMetrics) -> dict[str, Value]:
    return {path[1:].replace(".", "_"): value for path, value in numbers("", group)}


def _point(
    measurement: str, tags: Mapping[str, str], fields: Mapping[str, Value], time: float
) -> Iterator[str]:
    if text := line(measurement, tags, fields, time):
        yield text
