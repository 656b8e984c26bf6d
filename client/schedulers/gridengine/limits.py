"""What each queue instance allows a job of our account, and the limits that follow for a queue.

A limit stops glideins, so whatever is in doubt counts as allowed.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from glideway.client.schedulers.gridengine import quotas
from glideway.client.schedulers.gridengine.config import Config, complex_values, words
from glideway.client.schedulers.gridengine.parse import (
    MEGABYTE,
    Complex,
    Complexes,
    QstatRow,
    QueueInstance,
    is_wanted,
    matches,
    parse_bound,
    parse_seconds,
)
from glideway.client.snapshot import Job, Limit, Limits, State
from glideway.common.messages.limits import lowest_limit

_QUOTA = "a resource quota"
_WARNING_SHARE = 0.9  # an s_rt above this share of h_rt only warns of the end


class Terms(NamedTuple):
    """What one queue instance allows a job of our account."""

    queue: str
    host: str
    denied: str
    is_batch: bool  # it runs jobs that name no parallel environment
    environments: Mapping[str, float] | None  # the slots of each that we may use, if known
    forced: frozenset[str]  # resources that every job must request
    h_rt: Limit | None
    s_rt: Limit | None
    cpus: Limit | None
    memory_request_mb: Limit | None  # a fixed limit on what `-l` asks for
    memory_is_per_slot: bool
    memory_mb: Limit | None
    gpus: Limit | None

    @property
    def walltime(self) -> Limit | None:
        """How long a job may run. One that asks for more than `s_rt` starts, but is killed."""
        hard, soft = self.h_rt, self.s_rt
        return soft if soft and (not hard or soft.amount < _WARNING_SHARE * hard.amount) else hard


def terms_of(instance: QueueInstance, config: Config, complexes: Complexes) -> Terms:
    """Returns an instance's terms, from its queue, its host, the global host and the quotas."""
    layers = config.layers(instance.queue, instance.host)
    queue, rules = layers["queue"], [rule for _, rule in quotas.binding(config, instance)]

    def tightest(name: str, setting: float, unit: int = 1, *, quota: bool = True) -> Limit | None:
        bounds = [(setting, f"the queue's {name}")]
        for rule in rules if quota else ():
            bounds.append((quotas.allowance(rule, name, instance), f"{_QUOTA}'s {name}"))
        amount, source = min(bounds, key=lambda bound: bound[0])
        return Limit(int(amount // unit), source) if amount < math.inf else None

    def capacity(resource: Complex, unit: int = 1) -> Limit | None:
        setting = parse_bound(complex_values(queue).get(resource.name, ""))
        return tightest(resource.name, setting, unit) if resource.consumable else None

    def shown(name: str) -> float:
        source, amount = instance.values.get(name, ("", math.inf))
        return amount if source.endswith("f") else math.inf  # a fixed value

    memory = complexes.memory
    fixed = parse_bound(queue[memory.name]) if memory.name in queue else shown(memory.name)
    cpus = tightest("slots", instance.slots)
    refusals = [
        f"the {layer}'s {setting} setting leaves our account out"
        for layer, record in layers.items()
        if (setting := config.refusal(record))
    ]
    if not {"B", "P"} & set(instance.kinds):
        refusals.append("the queue's qtype allows no batch jobs")
    if cpus and not cpus.amount:
        refusals.append(f"{cpus.name} setting is 0")
    return Terms(
        queue=instance.queue,
        host=instance.host,
        denied=refusals[0] if refusals else "",
        is_batch="B" in instance.kinds,
        environments=_environments(instance, config),
        forced=complexes.forced
        & {name for each in layers.values() for name in complex_values(each)},
        h_rt=tightest("h_rt", shown("h_rt")),
        s_rt=tightest("s_rt", shown("s_rt"), quota=False),
        cpus=cpus,
        memory_request_mb=tightest(memory.name, fixed, MEGABYTE, quota=False),
        memory_is_per_slot=memory.per == "slot",
        memory_mb=capacity(memory, MEGABYTE),
        gpus=capacity(complexes.gpus),
    )


def by_queue(terms: Iterable[Terms]) -> dict[str, Limits]:
    """Returns the limits of each queue."""
    in_queue = defaultdict(list)
    for each in terms:
        in_queue[each.queue].append(each)
    return {queue: limits_over(instances) for queue, instances in in_queue.items()}


def limits_over(terms: Sequence[Terms], environment: str = "", most_cpus: int = 0) -> Limits:
    """Returns the limits of a job on one host that may go to any of these queue instances.

    `environment` is the parallel environment that it names if it has several CPUs, and `most_cpus`
    the most that it asks for, where these are known.
    """
    if not (allowed := [each for each in terms if not each.denied]):
        return Limits(denied=terms[0].denied if terms else "")
    cpus = _on_one_host((each.host, _cpus(each, environment)) for each in allowed)
    slots = min(cpus.amount if cpus else math.inf, most_cpus or math.inf)
    memory = [_on_one_host((each.host, each.memory_mb) for each in allowed)]
    request = _loosest(each.memory_request_mb for each in allowed)
    if not allowed[0].memory_is_per_slot:
        memory.append(request)
    elif request and slots < math.inf:
        name = f"{request.name}, at {request.amount} MB for each slot,"
        memory.append(Limit(request.amount * int(slots), name))
    only_parallel = environment and not any(each.is_batch for each in allowed)
    return Limits(
        max_walltime=_loosest(each.walltime for each in allowed),
        max_cpus=cpus,
        max_memory_mb=lowest_limit(memory),
        max_gpus=_on_one_host((each.host, each.gpus) for each in allowed),
        min_cpus=Limit(2, "the queue's qtype") if only_parallel else None,
    )


def wanted(terms: Iterable[Terms], patterns: Sequence[str]) -> list[Terms]:
    """Returns the instances that a job with these `-q` patterns may go to."""
    return [each for each in terms if is_wanted(patterns, each.queue, each.host)]


def mark_hopeless(
    jobs: Iterable[Job], rows: Iterable[QstatRow], terms: Sequence[Terms], complexes: Complexes
) -> None:
    """Sets `never_starts` for each waiting job of ours that no queue instance would start."""
    waiting = {row.id: row for row in rows if row.waits}
    verdicts: dict[object, str] = {}
    for job in jobs:
        if job.own and job.state is State.IDLE:
            row = waiting[job.id]
            if (key := (row.wanted_queues, row.environment, *row.requests.items())) not in verdicts:
                instances = wanted(terms, row.wanted_queues)
                reasons = [_obstacle(row, each, complexes) for each in instances]
                verdicts[key] = reasons[0] if reasons and all(reasons) else ""
            job.never_starts = verdicts[key]


def _obstacle(row: QstatRow, terms: Terms, complexes: Complexes) -> str:
    if terms.denied:
        return terms.denied
    if not row.environment and not terms.is_batch:
        return "the queue's qtype allows only parallel jobs"
    if row.environment and not _environment_slots(terms, row.environment):
        return "the queue's pe_list lacks its parallel environment, or our account may not use it"
    if missing := terms.forced - row.requests.keys():
        return f"it does not request the forced resource {min(missing)}"
    if terms.h_rt and parse_seconds(row.requests.get("h_rt", "")) > terms.h_rt.amount:
        return f"it asks for more than {terms.h_rt.name}"
    most, asked = terms.memory_request_mb, complexes.memory.amount(row.requests, 1, 1)
    if most and complexes.memory.name in row.requests and asked // MEGABYTE > most.amount:
        return f"it asks for more than {most.name}"
    return ""


def _environments(instance: QueueInstance, config: Config) -> dict[str, float] | None:
    if "P" not in instance.kinds:
        return {}
    if not (names := words(config.instances.get((instance.queue, instance.host), {}), "pe_list")):
        return None
    records = {name: config.environments.get(name, {}) for name in names}
    return {
        name: parse_bound(record.get("slots", ""))
        for name, record in records.items()
        if not config.refusal(record)
    }


def _environment_slots(terms: Terms, pattern: str) -> float:
    if terms.environments is None:
        return math.inf
    found = (slots for name, slots in terms.environments.items() if matches(pattern, name))
    return max(found, default=0)


def _cpus(terms: Terms, environment: str) -> Limit | None:
    if not (slots := _environment_slots(terms, environment or "*")):
        return Limit(1, "the queue's pe_list, without a parallel environment for us,")
    if terms.cpus and slots < terms.cpus.amount:
        return Limit(int(slots), "the parallel environment's slots")
    return terms.cpus


def _loosest(limits: Iterable[Limit | None]) -> Limit | None:
    return max(limits, key=lambda each: each.amount if each else math.inf)


def _on_one_host(limits: Iterable[tuple[str, Limit | None]]) -> Limit | None:
    """Returns the most that one host offers. A parallel job may span that host's queues."""
    sums: Counter[str] = Counter()
    names = {}
    for host, limit in limits:
        if not limit:
            return None
        sums[host] += limit.amount
        names[host] = limit.name
    ((host, amount),) = sums.most_common(1)
    return Limit(amount, names[host])
