"""Machine and job reports as JSON objects with the keys of KBase's system metrics."""

import hashlib
import json
from datetime import UTC, datetime
from typing import Any

from glideway.common.config.machine_reports import MachineReportSettings
from glideway.common.messages.machine_report import Amounts, GroupUsage, MachineReport, period_start

Line = dict[str, Any]
TYPE = "schedulermetrics2"


def lines(
    site: str, usage: MachineReport, time: float, settings: MachineReportSettings
) -> list[Line]:
    """Returns a line for each group. The same site, group and period give the same `report_id`."""
    environment = settings.environment or site
    period = period_start(usage.time, settings.interval)
    timestamp = datetime.fromtimestamp(time, UTC).isoformat(timespec="milliseconds")
    return [
        {
            "type": TYPE,
            "site": site,
            "environment": environment,
            "queue": name,
            "timestamp": timestamp,
            "@timestamp": timestamp,  # else Logstash dates a late line by its arrival
            "report_id": hashlib.sha256(encode([site, environment, name, period])).hexdigest()[:32],
            **_jobs(group),
            **_machines(group),
        }
        for name, group in usage.groups.items()
    ]


def encode(value: object) -> bytes:
    """Returns one line of JSON in ASCII, so the reader's character set cannot alter a name."""
    return json.dumps(value, allow_nan=False).encode() + b"\n"


def _jobs(group: GroupUsage) -> Line:
    return {
        "total_in_queue": group.idle,
        "total_running": group.running,
        "total_held": group.held,
        "average_q_time_sec": _whole(group.queue_time),
        "average_q_time_hr": _whole(group.queue_time, 3600),
        "average_run_time_sec": _whole(group.run_time),
        "average_run_time_hr": _whole(group.run_time, 3600),
    }


def _machines(group: GroupUsage) -> Line:
    available, reserved = group.available, group.reserved
    return {
        "claimed": group.claimed,
        "unclaimed": group.unclaimed,
        "closed": group.closed,
        "available": {
            "cpus": _whole(available.cpus),
            **_sizes(available),
            "hosts": group.unclaimed,
        },
        "reserved": {"cpus": _whole(reserved.cpus), **_sizes(reserved), "hosts": group.claimed},
        "actual": {"cpus": group.used.cpus, **_sizes(group.used)},
        "utilization_hosts": _ratio(group.claimed, group.unclaimed),  # as at KBase; may exceed 1
        "utilization_cpus": _ratio(reserved.cpus, available.cpus),
        "utilization_memory": _ratio(reserved.memory_mb, available.memory_mb),
        "utilization_disk": _ratio(reserved.disk_mb, available.disk_mb),
    }


def _sizes(amounts: Amounts) -> Line:
    return {
        "memory_gb": _whole(amounts.memory_mb, 1024),
        "disk_gb": _whole(amounts.disk_mb, 1024),
        "memory_mb": _whole(amounts.memory_mb),
        "disk_mb": _whole(amounts.disk_mb),
    }


def _whole(amount: float | None, unit: int = 1) -> int | None:
    return None if amount is None else int(amount // unit)


def _ratio(part: float | None, whole: float | None) -> float | None:
    return None if part is None or whole is None or whole < 1 else part / whole
