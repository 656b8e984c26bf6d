"""Describes the glidein loop's messages in words, for logs, tables and pages."""

import re
from collections.abc import Sequence

from glideway.common.allocation.sizing import DISK_STEP
from glideway.common.config.units import format_duration
from glideway.common.messages.glideins import (
    DEMAND,
    Counted,
    Decision,
    Downtime,
    Failure,
    Need,
    Shape,
)
from glideway.common.text import counted, format_time

_CAPS = {
    "max_total",
    "max_idle",
    "max_per_cycle",
    "max_total_cpus",
    "max_total_gpus",
    "the site's max_total",
    "the site's max_idle",
    *(f"the client's max_{name}" for name in ("total", "idle", "total_cpus", "total_gpus")),
}
_BUDGET = re.compile(r"the .*budget.* for (core|GPU)-hours")


def describe_shape(shape: Shape, *, whole: bool = False) -> str:
    """A shape, as in "4 CPUs, 8192 MB".

    Only `whole` adds the walltime and operating system, which are the same for all of a kind's
    glideins.
    """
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
    return f"{counted(jobs, 'idle job')} in {counted(len({need.shape for need in needs}), 'shape')}"


def describe_decision(decision: Decision) -> str:
    """A sentence that says what a site did and why, for its log, `status` and the site page."""
    what = decision.kind + (f" ({describe_shape(decision.shape)})" if decision.shape else "")
    return f"{what}: {_action(decision)}, {_reason(decision)}"


def _action(decision: Decision) -> str:
    if decision.cancel:
        return f"cancelling {counted(decision.cancel, 'waiting glidein')}"
    if decision.granted > decision.start:
        return f"starting {decision.start} of {counted(decision.granted, 'granted glidein')}"
    return f"starting {counted(decision.start, 'glidein') if decision.start else 'no glideins'}"


def _reason(decision: Decision) -> str:
    limit = decision.limit
    if decision.backing_off:
        return f"because earlier ones failed ({limit})"
    if limit in _CAPS or _BUDGET.fullmatch(limit):
        return f"because {limit} " + ("is exceeded" if decision.cancel else "allows no more")
    if limit != DEMAND:  # a pause or a refusal, which comes in words
        return f"for this reason: {limit}"
    if decision.counted:
        return _what_was_counted(decision, decision.counted)
    if decision.cancel:
        return "because the pool needs fewer from this site"
    if decision.start:
        return "because the pool needs that many from this site"
    return "because no idle job that fits this kind and the site's caps is left for this site"


def _what_was_counted(decision: Decision, jobs: Counted) -> str:
    """The reason for a decision that followed the demand."""
    if not jobs.idle:
        return "because the pool has no idle jobs"
    if jobs.probe and not jobs.runnable:
        why = "as a probe, to learn" if decision.start else "because a waiting probe will show"
        return f"{why} whether this kind's nodes suit any idle job"
    if not jobs.runnable:
        if jobs.idle == 1:
            return "because the pool's 1 idle job cannot run on this kind"
        return f"because none of the pool's {jobs.idle} idle jobs can run on this kind"
    reason = f"because {counted(jobs.runnable, 'idle job')} can run on this kind"
    covers = {
        "free slots": jobs.free_slots,
        "this site's glideins": jobs.here,
        "other sites' glideins": jobs.elsewhere,
    }
    if parts := [f"{what} cover {number}" for what, number in covers.items() if number]:
        reason += ": " + ", ".join(parts)
    elif not decision.start and not jobs.too_slow:
        reason += ", but the site's caps, its budget or a back-off allow no glidein of their size"
    if jobs.too_slow and not decision.start:
        reason += "; other sites will start the rest sooner than this site's queue could"
    if jobs.probe:
        reason += "; one more glidein is a probe, to learn whether the nodes suit other jobs"
    return reason


def describe_failure(failure: Failure) -> str:
    times = f", {failure.count} times" if failure.count > 1 else ""
    known = [failure.job and f"batch job {failure.job}", failure.node and f"node {failure.node}"]
    where = " on ".join(filter(None, known))
    where = where and f"; see {where}"
    return f"{failure.kind} ({describe_shape(failure.shape)}): {failure.cause}{times}{where}"


def describe_downtime(plan: Downtime) -> str:
    span = f" from {format_time(plan.start)}" if plan.start else ""
    span += f" until {format_time(plan.end)}" if plan.end else ""
    what = ("downtime" if span else "drained") + span + ", retiring its glideins" * plan.retire
    return what + (f": {plan.reason}" if plan.reason else "")


def is_downtime(pause: str) -> bool:
    """Whether an allocation's `pause` is from `describe_downtime`. Every release begins it so."""
    return pause.startswith(("downtime", "drained"))
