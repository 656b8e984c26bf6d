"""Fits each kind to its partition: the limits, the sizes of the nodes, and coming maintenance."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from msgspec import structs

from glideway.client.glidein_settings import Kind
from glideway.client.glideins.hooks import calling
from glideway.client.glideins.limits import maintenance
from glideway.client.schedulers.base import Scheduler
from glideway.client.snapshot import Limit, Limits, Node, Snapshot
from glideway.common.allocation.sizing import size_for
from glideway.common.allocation.wording import describe_shape
from glideway.common.config.units import format_duration
from glideway.common.errors import SchedulerError
from glideway.common.messages.glideins import Shape
from glideway.common.messages.limits import lowest_limit
from glideway.common.messages.problems import Code, Problem, problem
from glideway.common.messages.report import Resources
from glideway.common.text import format_time

# By a kind's setting: the field of a shape or a node, and its unit.
_SIZES = {"cpus": ("cpus", "CPUs"), "memory": ("memory_mb", "MB"), "gpus": ("gpus", "GPUs")}
_PARTITION_OPTION = re.compile(r"(?<!\S)(?:-[pq]|--partition)[\s=]*(\S+)")
_RESERVATION_OPTION = re.compile(r"(?<!\S)(--reservation[\s=]|-U|-ar\s)")  # Slurm, LSF, Grid Engine


class _NeverStartsError(Exception):
    """No glidein of a kind could start. The text names the cause and the fix."""


@dataclass(frozen=True)
class Fit:
    """What a kind may submit, by one reading of the queue."""

    kind: Kind  # its settings, with the sizes and the walltime cut to what can start
    offered: bool = True  # if not, `problem` says why
    problem: Problem | None = None
    limits: Limits = field(default_factory=Limits)
    sizes: Sequence[Resources] = ()  # of its nodes, each once; empty if they are unknown
    checked: Collection[str] = ()  # the keys of _SIZES for which a glidein must fit those nodes
    cut_by: dict[str, str] = field(default_factory=dict)  # as in `Offer`
    time_left: float = math.inf  # until its nodes go into maintenance

    def obstacle(self, shape: Shape) -> str | None:
        """Why a glidein of this shape would not start, or None."""
        if self.problem and not self.offered:
            return self.problem.message
        if shape.walltime > self.time_left:
            return "it could no longer end before the maintenance"
        if self.sizes and not self.sizes_for(shape):
            return f"no node of the partition has {describe_shape(shape)}"
        return None

    def sizes_for(self, shape: Shape) -> list[Resources]:
        """The sizes of the nodes that could run a glidein."""
        amounts = {"cpus": shape.cpus, "memory": self.kind.memory_for(shape), "gpus": shape.gpus}
        cpus, memory, gpus = (n if name in self.checked else 0 for name, n in amounts.items())
        # The factor is that of the node with the most threads, so it rules out no other.
        cpus = structs.replace(self.limits, cpu_factor=1).cpus_given(cpus, memory)
        asked = Shape(cpus, memory, gpus=gpus)
        knows_gpus = any(size.gpus for size in self.sizes)
        return [size for size in self.sizes if _holds(size, asked, knows_gpus)]

    def cpus_for(self, shape: Shape) -> int:
        """The CPUs that the scheduler gives a glidein, on a node that it shares."""
        return self.limits.cpus_given(shape.cpus, self.kind.memory_for(shape))


def smallest_glidein(kind: Kind) -> Shape:
    return size_for(kind.sizing, kind.sizing.smallest) or kind.sizing.largest


def fit_all(scheduler: Scheduler, snapshot: Snapshot) -> dict[str, Fit]:
    """The fit of each of the site's kinds. It runs no command."""
    settings, fits = scheduler.settings.glideins, {}
    assert settings
    for name, kind in settings.partitions.items():
        queue = settings.queue_of(name)
        try:
            with calling("limits_for"):
                limits = scheduler.limits_for(kind, queue, snapshot)
        except SchedulerError as error:
            fits[name] = Fit(kind, False, problem(Code.GLIDEIN_ERROR, str(error), name))
        else:
            interval, grows = scheduler.settings.interval, scheduler.gains_nodes
            fits[name] = fit(name, kind, queue, limits, snapshot, interval, gains_nodes=grows)
    return fits


def fit(
    name: str,
    kind: Kind,
    queue: str,
    limits: Limits,
    snapshot: Snapshot,
    interval: float,
    *,
    gains_nodes: bool = False,
) -> Fit:
    """Cuts a kind down to the glideins that can start, or says why none can."""
    if kind.gateway:  # the nodes and limits that we see are not those behind it
        return Fit(kind)
    partitions = _partitions(kind, queue, snapshot)
    nodes = [node for node in snapshot.nodes or () if not partitions.isdisjoint(node.partitions)]
    # Where the partition is unknown, any node may be the one that a glidein holds.
    sizes = _distinct(_size(node, kind) for node in nodes or snapshot.nodes or ())
    if not kind.check_limits:
        return Fit(kind, limits=limits, sizes=sizes)
    asked = [setting for setting in _SIZES if asks_for(kind, setting)]
    checked = asked if nodes and not gains_nodes else []
    try:
        _check_access(queue, partitions, limits, snapshot)
        _check_walltime(kind, limits)
        resized, cut_by = _resized(kind, asked, limits, sizes if checked else [])
        found = Fit(resized, limits=limits, sizes=sizes, checked=checked, cut_by=cut_by)
        smallest = smallest_glidein(found.kind)
        if obstacle := found.obstacle(smallest):
            raise _NeverStartsError(f"{obstacle}; make the kind smaller, or change `queue`")
    except _NeverStartsError as error:
        text = f"glideins of {name} could never start, so none is submitted: {error}"
        if not queue:
            text += ". If the cluster itself picks their partition, set `check_limits = false`"
        return Fit(kind, False, problem(Code.NEVER_STARTS, text, name), limits, sizes)
    if _RESERVATION_OPTION.search(_options(kind)):  # which is an outage only for other jobs
        return found
    if sizes:
        large_enough = found.sizes_for(smallest)
        nodes = [node for node in nodes if _size(node, kind) in large_enough]
    return _before_maintenance(name, found, nodes, snapshot.time, interval)


def asks_for(kind: Kind, setting: str) -> bool:
    """Whether the scheduler is told of a size or the walltime, as `size_directives` may omit it."""
    templates = kind.size_directives
    return templates is None or any(f"{{{setting}" in line for line in templates)


def _options(kind: Kind) -> str:
    return " ".join([*kind.directives, *kind.submit_arguments, *(kind.size_directives or ())])


def _partitions(kind: Kind, queue: str, snapshot: Snapshot) -> set[str]:
    """The known partitions to which a kind's glideins may go.

    `queue` may be a list or a pattern, or name a host after an @. An expression such as "a|b" may
    mean any partition. The site's own options may choose another partition, which then counts too.
    """
    known = set(snapshot.partitions).union(*{node.partitions for node in snapshot.nodes or ()})
    wanted = " ".join(
        [queue or snapshot.default_partition, *_PARTITION_OPTION.findall(_options(kind))]
    )
    patterns = [each.partition("@")[0] or "*" for each in re.findall(r"[^\s,\"']+", wanted)]
    if any(re.search("[|&!]", each) for each in patterns):
        return known
    named = (name for name in known if any(name == p or fnmatchcase(name, p) for p in patterns))
    return {snapshot.alternates.get(name, name) for name in named}


def _check_access(queue: str, partitions: set[str], limits: Limits, snapshot: Snapshot) -> None:
    if queue and not partitions and snapshot.lists_all_partitions:
        known = ", ".join(sorted(snapshot.partitions)[:20])
        raise _NeverStartsError(f"there is no partition `{queue}`; set `queue` to one of: {known}")
    fix = "ask the cluster's admin, or change `queue`"
    if limits.denied:
        raise _NeverStartsError(f"{limits.denied}; {fix}")
    if partitions and not any(snapshot.partitions.get(name, True) for name in partitions):
        raise _NeverStartsError(f"the partition `{min(partitions)}` is closed or disabled; {fix}")


def _check_walltime(kind: Kind, limits: Limits) -> None:
    most = limits.max_walltime
    if most and asks_for(kind, "walltime") and int(kind.walltime) > most.amount:
        raise _NeverStartsError(
            f"their walltime is {format_duration(kind.walltime)}, and {most.name} is "
            f"{format_duration(most.amount)}; lower `walltime`"
        )


def _resized(
    kind: Kind, asked: list[str], limits: Limits, sizes: Sequence[Resources]
) -> tuple[Kind, dict[str, str]]:
    """The kind with only the sizes that the limits allow, and the limit behind each change.

    A fixed size cannot be changed.
    """
    sizing, ceilings = kind.sizing, _ceilings(limits, sizes)
    floors = {"cpus": limits.min_cpus, "gpus": limits.min_gpus}
    changes: dict[str, Limit] = {}
    for setting in asked:
        name, unit = _SIZES[setting]
        most = getattr(sizing.largest, name)
        least = most if sizing.fixed else max(getattr(sizing.smallest, name), name != "gpus")
        low, high = (setting,) * 2 if sizing.fixed else (f"min_{setting}", f"max_{setting}")
        if (ceiling := ceilings[setting]) and ceiling.amount < most:
            if ceiling.amount < least:
                raise _NeverStartsError(
                    f"{ceiling.name} allows {ceiling.amount} {unit}, and they need {least:d}; "
                    f"lower `{low}`, or change `queue`"
                )
            most, changes[high] = ceiling.amount, ceiling
        if (floor := floors.get(setting)) and floor.amount > least:
            if floor.amount > most:
                raise _NeverStartsError(
                    f"{floor.name} demands {floor.amount} {unit}, and they have at most {most}; "
                    f"raise `{high}`, or change `queue`"
                )
            changes[low] = floor
    amounts: dict[str, Any] = {setting: limit.amount for setting, limit in changes.items()}
    cut_by = {setting: limit.name.rstrip(",") for setting, limit in changes.items()}
    return replace(kind, **amounts) if changes else kind, cut_by


def _ceilings(limits: Limits, sizes: Sequence[Resources]) -> dict[str, Limit | None]:
    """The tightest bound on each size that a glidein asks for, by the kind's setting."""

    def tightest(name: str, *bounds: Limit | None) -> Limit | None:
        amounts = [getattr(size, name) for size in sizes]
        is_known = any(amounts) if name == "gpus" else all(amounts)
        of_nodes = Limit(max(amounts), "the largest node") if sizes and is_known else None
        return lowest_limit([*bounds, of_nodes])

    by_cpus = None
    if cpus := tightest("cpus", limits.max_cpus):
        cpus = Limit(cpus.amount - cpus.amount % max(1, limits.cpu_step), cpus.name)
        if each := limits.memory_per_cpu_mb:
            by_cpus = Limit(cpus.amount * each, f"{cpus.name}, at {each} MB for each CPU,")
    memory = tightest("memory_mb", limits.max_memory_mb, by_cpus)
    return {"cpus": cpus, "memory": memory, "gpus": tightest("gpus", limits.max_gpus)}


def _size(node: Node, kind: Kind) -> Resources:
    """The most that a kind may ask of a node. A memory of 0 is no bound.

    Memory that the scheduler does not check cuts a kind down, but does not stop a fixed size.
    """
    total = node.total
    if node.checks_memory or not kind.sizing.fixed:
        return total
    return Resources(total.cpus, 0, total.gpus)


def _distinct(sizes: Iterable[Resources]) -> list[Resources]:
    """Each size once, or none if a node has not told its size."""
    found = {(size.cpus, size.memory_mb, size.gpus): size for size in sizes}
    return list(found.values()) if all(cpus for cpus, _, _ in found) else []


def _holds(size: Resources, asked: Shape, knows_gpus: bool) -> bool:
    return (
        asked.cpus <= size.cpus
        and asked.memory_mb <= (size.memory_mb or math.inf)
        and (asked.gpus <= size.gpus or not knows_gpus)
    )


def _before_maintenance(
    name: str, found: Fit, nodes: Sequence[Node], now: float, interval: float
) -> Fit:
    kind, begins = found.kind, maintenance.next_outage(nodes, now)
    found = replace(found, time_left=begins - now)
    walltime = maintenance.shortened(int(kind.walltime), found.time_left, interval)
    if walltime == int(kind.walltime):
        return found
    when = f" from {format_time(begins)}" if begins > now else ""
    cause = f"the nodes of {name} are in maintenance or reserved{when}"
    if walltime and asks_for(kind, "walltime"):
        text = f"{cause}, so its glideins are shortened to {format_duration(walltime)}"
        kind = replace(kind, walltime=walltime)
        found = replace(found, kind=kind, cut_by=found.cut_by | {"walltime": "coming maintenance"})
        return replace(found, problem=problem(Code.MAINTENANCE, text, name))
    text = f"{cause}, so it starts no glideins until that is over"
    return replace(found, offered=False, problem=problem(Code.MAINTENANCE, text, name))
