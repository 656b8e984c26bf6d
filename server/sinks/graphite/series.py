"""The Graphite series of reports, of usage and of the pool's demand: the path of each number."""

import re
from collections.abc import Iterator

from glideway.common.messages.names import PYGLIDEIN_SITE, escape
from glideway.common.messages.report import Report, numbers
from glideway.server.sinks.budgets import budget_metrics
from glideway.server.sinks.demand import DemandMetrics
from glideway.server.sinks.usage import SiteUsage
from glideway.server.storage.store import LoggedReport

Point = tuple[str, float, float]  # path, value, time


def job_points(prefix: str, logged: LoggedReport) -> Iterator[Point]:
    """Yields the samples of a report's watched jobs.

    The rules in deploy/graphite match these metrics by name, so no queue metric may share one.
    """
    for trace in logged.report.watched:
        job = f"{prefix}.{escape(logged.site)}.jobs.{escape(trace.cluster)}.{trace.id}"
        for sample in trace.samples:
            values = {
                "cpus_used": sample.cpus,
                "cpus_requested": trace.requested.cpus or None,
                "memory_used_mb": sample.memory_mb,
                "memory_requested_mb": trace.requested.memory_mb or None,
                "read_bytes_per_second": sample.read_rate,
                "write_bytes_per_second": sample.write_rate,
                "gpus_used": sample.gpus,
                "gpus_requested": trace.requested.gpus or None,
                "gpu_memory_used_mb": sample.gpu_memory_mb,
            }
            for metric, value in values.items():
                if value is not None:
                    yield f"{job}.{escape(trace.node)}.{metric}", round(value, 3), sample.time


def gauges(prefix: str, site: str, report: Report) -> Iterator[tuple[str, float]]:
    """Yields every known number of a report, with its path below statsd's `stats.gauges.`."""
    root = f"{prefix}.{escape(site)}"
    if report.total:
        yield from numbers(f"{root}.total", report.total)
    for name, section in report.partitions.items():
        yield from numbers(f"{root}.partitions.{escape(name)}", section)
    for (kind, unit), metrics in budget_metrics(report.budgets).items():
        owner = "" if kind is None else f".kinds.{escape(kind)}"
        for name, value in metrics.items():
            yield f"{root}.total.glideins{owner}.budget.{unit}.{name}", value


def demand_gauges(prefix: str, demand: DemandMetrics) -> Iterator[tuple[str, float]]:
    """Yields the demand's numbers. No site has a level `demand`, not even one named `_pool`."""
    return numbers(f"{prefix}._pool.demand", demand)


def usage_gauges(prefix: str, usage: SiteUsage) -> Iterator[tuple[str, float]]:
    for name, hours in usage.total.items():
        yield f"{prefix}.{escape(usage.site)}.total.glideins.usage.{name}", hours


def daily_points(prefix: str, usage: SiteUsage) -> Iterator[Point]:
    for midnight, day in usage.days.items():
        for name, hours in day.items():
            yield f"{prefix}.{escape(usage.site)}.total.glideins.daily.{name}", hours, midnight


def pyglidein_gauges(namespace: str, site: str, report: Report) -> Iterator[tuple[str, float]]:
    """Yields a pyglidein client's numbers, with the paths that pyglidein's server gave them."""
    root = f"{namespace}.{site.removeprefix(PYGLIDEIN_SITE)}"
    for name, section in report.partitions.items():
        levels = name if re.fullmatch(r"[\w-]+(\.[\w-]+)+", name, re.ASCII) else escape(name)
        for path, value in numbers(f"{root}.{levels}", section):
            group, _, field = path.rpartition(".")
            yield f"{group}.launched" if field == "submitted" else path, value
