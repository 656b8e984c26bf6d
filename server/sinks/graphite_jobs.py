"""The series of watched jobs. server/jobwatch.py decides which jobs get any."""

from collections.abc import Iterator

from glideway.common.names import escape
from glideway.server.sinks.carbon import Point
from glideway.server.store import LoggedReport


def job_points(prefix: str, logged: LoggedReport) -> Iterator[Point]:
    """No queue metric has one of these names, and deploy/graphite's rules rely on that."""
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
