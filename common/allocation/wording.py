"""Counts and the glidein loop's messages in words, for logs and tables."""

from collections.abc import Sequence

from glideway.common.allocation.sizing import DISK_STEP
from glideway.common.config.units import format_duration
from glideway.common.messages.glideins import Decision, Downtime, Failure, Need, Shape
from glideway.common.text import counted, format_time


def describe_shape(shape: Shape, *, whole: bool = False) -> str:
    """A glidein's walltime and system are those of its kind, so they are left out unless asked."""
    parts = [
        counted(shape.cpus, "CPU"),
        shape.memory_mb and f"{shape.memory_mb} MB",
        shape.gpus and counted(shape.gpus, "GPU"),
        shape.disk_mb > DISK_STEP and f"{shape.disk_mb} MB disk",
    ]
    if whole:
        parts += [shape.walltime and format_duration(shape.walltime), shape.os]
    return ", ".join(str(part) for part in parts if part)


def describe_needs(needs: Sequence[Need]) -> str:
    jobs = sum(need.count for need in needs)
    return f"{counted(jobs, 'idle job')} in {counted(len(needs), 'shape')}"


def describe_decision(decision: Decision) -> str:
    what = decision.kind + (f" ({describe_shape(decision.shape)})" if decision.shape else "")
    action = f"cancel {decision.cancel}" if decision.cancel else f"start {decision.start}"
    granted = f" of {decision.granted} granted" if decision.granted > decision.start else ""
    return f"{what}: {action}{granted}; bound by: {decision.limit}"


def describe_failure(failure: Failure) -> str:
    times = f", {failure.count} times" if failure.count > 1 else ""
    return f"{failure.kind} ({describe_shape(failure.shape)}): {failure.cause}{times}"


def describe_downtime(plan: Downtime) -> str:
    span = f" from {format_time(plan.start)}" if plan.start else ""
    span += f" until {format_time(plan.end)}" if plan.end else ""
    return ("downtime" if span else "drained") + span + (f": {plan.reason}" if plan.reason else "")
