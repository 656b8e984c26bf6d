"""Computes a machine and job report from a snapshot. Pure functions."""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import astuple

from glideway.client.monitoring.metrics import by_partition, rank_partitions, reported_name
from glideway.client.snapshot import Job, Node, NodeUsage, Snapshot, State
from glideway.common.messages.fields import MAX_COUNT
from glideway.common.messages.machine_report import MAX_GROUPS, Amounts, GroupUsage


def measure(snapshot: Snapshot) -> dict[str, GroupUsage]:
    """Returns the use of machines and the job counts of each partition."""
    jobs_in, nodes_in = by_partition(snapshot.jobs), by_partition(snapshot.nodes or [])
    names = rank_partitions(snapshot, jobs_in, nodes_in)[:MAX_GROUPS]
    groups = {name: GroupUsage() for name in sorted(names)}
    for name, group in groups.items():
        if snapshot.nodes is not None:
            _add_machines(group, nodes_in[name])
        if snapshot.all_users:
            _add_jobs(group, jobs_in[name], snapshot.time)
    return {reported_name(name): group for name, group in groups.items()}


def _add_machines(group: GroupUsage, nodes: Sequence[Node]) -> None:
    usages = [(node.usable, node.usage or _from_capacity(node)) for node in nodes]
    serving = [usage for usable, usage in usages if usable or usage.claimed]
    claimed = [usage for usage in serving if usage.claimed]
    group.claimed, group.unclaimed = len(claimed), len(serving) - len(claimed)
    group.closed = len(nodes) - len(serving)
    group.available = add_up(usage.total for usage in serving)
    group.reserved = add_up(usage.reserved for usage in serving)
    # The zeros of vacant machines must not pass for a measurement of the busy ones.
    group.used = add_up(usage.used for usage in claimed or serving)


def _from_capacity(node: Node) -> NodeUsage:
    """Returns a node's use from its free resources, where the scheduler gives no details."""
    cpus, memory_mb = node.total.cpus, node.total.memory_mb or None  # 0: memory is not managed
    busy_cpus = max(0, cpus - node.unused.cpus)
    busy_memory = memory_mb and max(0, memory_mb - node.unused.memory_mb)
    return NodeUsage(
        claimed=busy_cpus > 0,
        total=Amounts(cpus, memory_mb),
        reserved=Amounts(busy_cpus, busy_memory),
        used=Amounts(),
    )


def add_up(parts: Iterable[Amounts]) -> Amounts:
    """Returns the sum of the known parts: unknown if none is known, and 0 if there are no parts."""
    columns = zip(*map(astuple, parts), strict=True)
    sums = [_sum([amount for amount in column if amount is not None]) for column in columns]
    # Floats, since OpenSearch fixes a field's type by the first value that it gets.
    return Amounts(*sums or (0.0, 0.0, 0.0))


def _sum(known: Sequence[float]) -> float | None:
    return min(round(sum(known), 3), MAX_COUNT) if known else None


def _add_jobs(group: GroupUsage, jobs: Sequence[Job], now: float) -> None:
    tasks: Counter[State] = Counter()
    waits, runs = [], []
    for job in jobs:
        tasks[job.state] += job.count
        started_at = job.started_at if job.state is State.RUNNING else 0
        if started_at:
            runs.append((now - started_at, job.count))
        if job.submitted_at and (started_at or job.state is State.IDLE):
            waits.append(((started_at or now) - job.submitted_at, job.count))
    group.idle, group.running, group.held = (
        tasks[state] for state in (State.IDLE, State.RUNNING, State.HELD)
    )
    group.queue_time, group.run_time = _mean(waits), _mean(runs)


def _mean(spans: Sequence[tuple[float, int]]) -> float | None:
    tasks = sum(count for _, count in spans)
    return sum(max(0, seconds) * count for seconds, count in spans) / tasks if tasks else None
