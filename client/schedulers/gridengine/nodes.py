"""Turns queue instances into hosts, each of which may serve several queues."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field

from glideway.client.schedulers.gridengine import quotas
from glideway.client.schedulers.gridengine.config import Config, User, complex_values
from glideway.client.schedulers.gridengine.parse import (
    MEGABYTE,
    Complex,
    Complexes,
    QstatListing,
    QstatRow,
    QueueInstance,
    Values,
    parse_bound,
)
from glideway.client.schedulers.gridengine.reservations import Reservation, outages
from glideway.client.snapshot import Job, Node
from glideway.common.messages.report import Resources

HOST_VALUES = ("slots", "num_proc", "mem_total", "h_rt", "s_rt")
_CHECKED = ("gc", "hc", "qc", "hl", "hL")  # the sources of consumables and load values
_BUSY = set("aAS")  # load alarms and suspension for another queue, which end by themselves


@dataclass(frozen=True)
class Surroundings:
    """What bears on the hosts besides qstat's listing. Each part may be missing."""

    now: float = 0
    config: Config = field(default_factory=lambda: Config(User("")))
    denied: Set[tuple[str, str]] = frozenset()  # queues and hosts that are not for our account
    host_values: Mapping[str, Values] = field(default_factory=dict)  # from qhost
    reservations: Sequence[Reservation] = ()
    in_reservations: Set[str] = frozenset()  # the numbers of the jobs that run in one


def open_queues(instances: Iterable[QueueInstance]) -> dict[str, bool]:
    """Returns whether each queue starts jobs: it does if any instance is up or only busy."""
    is_open: dict[str, bool] = defaultdict(bool)
    for instance in instances:
        is_open[instance.queue] |= _BUSY.issuperset(instance.state)
    return dict(is_open)


def may_hide_host_values(instances: Sequence[QueueInstance], complexes: Complexes) -> bool:
    """Returns whether qhost must be asked for the hosts' own consumables.

    qstat shows only the tightest limit, which may be a queue's or the whole cluster's.
    """
    names = [each.name for each in complexes.sizes if each.consumable]
    shown = (each.values[name] for each in instances for name in names if name in each.values)
    shares_a_host = len({instance.host for instance in instances}) < len(instances)
    return shares_a_host or any(not source.startswith("h") for source, _ in shown)


def to_nodes(
    listing: QstatListing, complexes: Complexes, around: Surroundings | None = None
) -> list[Node]:
    """Returns a node for each host."""
    around = around or Surroundings()
    hosts: dict[str, _Host] = {}
    for instance in listing.instances:
        if instance.host not in hosts:
            hosts[instance.host] = _Host(instance.host, complexes, around)
        hosts[instance.host].instances.append(instance)
    first_hosts: dict[str, str] = {}
    for row in listing.rows:
        if host := hosts.get(row.instance.partition("@")[2]):
            host.rows.append(row)
            if first_hosts.setdefault(row.id, host.name) != host.name:
                host.guests.add(row.id)
    nodes = [host.to_node() for host in hosts.values()]
    _apply_quotas(nodes, listing, complexes, around.config)
    return nodes


def count_whole_hosts(
    jobs: Iterable[Job],
    rows: Iterable[QstatRow],
    nodes: Iterable[Node],
    complexes: Complexes,
    config: Config,
) -> None:
    """Gives each running job that has its hosts to itself all of their CPUs."""
    cpus = {node.name: node.total.cpus for node in nodes}
    hosts = defaultdict(set)
    for row in rows:
        if row.instance and _excludes_from(row, complexes, config) == "host":
            hosts[row.id].add(row.instance.partition("@")[2])
    for job in jobs:
        if job.id in hosts:
            job.cpus = max(job.cpus, sum(cpus.get(host, 0) for host in hosts[job.id]))


def _excludes_from(row: QstatRow, complexes: Complexes, config: Config) -> str:
    """Returns from what a running job keeps all others: "host", "queue" or ""."""
    if not (names := complexes.exclusive_in(row.requests)):
        return ""
    queue, _, host = row.instance.partition("@")
    layers = config.layers(queue, host)
    only_in_queue = complex_values(layers["queue"]).keys() - complex_values(layers["host"]).keys()
    return "queue" if names <= only_in_queue else "host"


@dataclass
class _Host:
    """One host, with its queue instances and the rows of the jobs that run there."""

    name: str
    complexes: Complexes
    around: Surroundings
    instances: list[QueueInstance] = field(default_factory=list)
    rows: list[QstatRow] = field(default_factory=list)
    guests: set[str] = field(default_factory=set)  # parallel jobs that began on another host

    def to_node(self) -> Node:
        around, complexes = self.around, self.complexes
        reservations = [each for each in around.reservations if self.name in each.slots]
        active = [each for each in reservations if each.start <= around.now < each.end]
        slots, free_slots = self._slots()
        memory, free_memory = self._resource(complexes.memory, active, "mem_total")
        gpus, free_gpus = self._resource(complexes.gpus, active)
        exclusive = {(r.instance, _excludes_from(r, complexes, around.config)) for r in self.rows}
        unused = Resources(free_slots, round(free_memory / MEGABYTE), int(free_gpus))
        if any(scope == "host" for _, scope in exclusive) or any(
            complexes.exclusive_in(each.requests) for each in active
        ):
            unused = Resources()
        usable = [
            i for i in self.instances if not i.state and (i.queue, i.host) not in around.denied
        ]
        offering = [each for each in usable if (each.name, "queue") not in exclusive]
        return Node(
            name=self.name,
            partitions=tuple(instance.queue for instance in self.instances),
            total=Resources(slots, round(memory / MEGABYTE), round(gpus)),
            unused=unused,
            usable=bool(usable),
            checks_memory=self._left(complexes.memory.name, *_CHECKED) is not None,
            outages=tuple(sorted(outages(reservations, self.name, slots, complexes))),
            offers={each.queue: self._offer(each, unused) for each in offering},
        )

    def _slots(self) -> tuple[int, int]:
        """Returns the total and unused slots. A host's queues usually share its processors."""
        instances, sizes = self.instances, [each.slots for each in self.instances]
        taken = sum(map(self._taken_slots, instances))
        used = sum(each.used for each in instances)
        if (left := self._left_on_host("slots", used)) is not None:
            limit = left + used
        else:  # then nothing counts the slots of jobs that another queue has suspended
            limit = max(*sizes, self._left("num_proc", "hl", "hf") or 0)
            taken -= sum(each.used for each in instances if "S" in each.state)
        # On a host that takes no jobs, the spare slots are unused all the same.
        offering = [each for each in instances if not each.state] or instances
        offered = sum(max(0, each.slots - self._taken_slots(each)) for each in offering)
        return int(min(sum(sizes), limit)), int(max(0, min(limit - taken, offered)))

    def _taken_slots(self, instance: QueueInstance) -> int:
        inside = sum(row.slots for row in self._reserved_rows() if row.instance == instance.name)
        return instance.used + max(0, instance.reserved - inside)

    def _reserved_rows(self) -> list[QstatRow]:
        return [row for row in self.rows if row.number in self.around.in_reservations]

    def _resource(
        self, resource: Complex, active: Sequence[Reservation], measured: str = ""
    ) -> tuple[float, float]:
        """Returns the total of memory or GPUs and what is unused, or zeros if that is unknown."""
        held = self._held(resource, self.rows)
        left = self._left_on_host(resource.name, held)
        if left is None:
            left = self._left(resource.name, "qc")
        if left is not None:
            total = left + held
        elif total := self._left(measured, "hl", "hf") or 0:
            left = total - held
            if (load := self._left(resource.name, "hl", "hL")) is not None:  # such as mem_free
                left = min(left, load)
        else:
            return 0, 0
        reserved = sum(resource.amount(each.requests, each.slots[self.name], 1) for each in active)
        spare = max(0, reserved - self._held(resource, self._reserved_rows()))
        return max(0, total), max(0, left - spare)

    def _held(self, resource: Complex, rows: Iterable[QstatRow]) -> float:
        """Returns what jobs hold here. A per-job amount counts on the job's first host."""
        slots: Counter[str] = Counter()
        requests = {}
        for row in rows:
            if resource.per != "job" or row.id not in self.guests:
                slots[row.id] += row.slots
                requests[row.id] = row.requests
        return sum(resource.amount(requests[job], count, 1) for job, count in slots.items())

    def _left_on_host(self, name: str, held: float) -> float | None:
        """Returns what is left of the host's own consumable. A tighter global one hides it."""
        if (left := self._left(name, "hc")) is not None or self._left(name, "gc") is None:
            return left
        defined = complex_values(self.around.config.hosts.get(self.name, {}))
        capacity = parse_bound(defined.get(name, ""))
        return capacity - held if capacity < math.inf else None

    def _left(self, name: str, *sources: str) -> float | None:
        """Returns the largest value of a resource that comes from one of these sources."""
        tables = [self.around.host_values.get(self.name, {}), *(i.values for i in self.instances)]
        values = [table[name] for table in tables if name in table]
        return max((amount for source, amount in values if source in sources), default=None)

    def _offer(self, instance: QueueInstance, unused: Resources) -> Resources:
        """Returns the part of what is unused that a queue's or the cluster's consumables allow."""

        def left(name: str) -> float:
            source, amount = instance.values.get(name, ("", 0))
            return amount if source in ("qc", "gc") else math.inf

        slots = min(instance.slots - self._taken_slots(instance), left("slots"))
        return _capped(unused, [slots, *(left(each.name) for each in self.complexes.sizes)])


def _capped(size: Resources, most: Sequence[float]) -> Resources:
    """Returns a size that is cut to so many slots, bytes and GPUs."""
    slots, memory, gpus = (max(0, each) for each in most)
    megabytes = round(min(size.memory_mb, memory / MEGABYTE))
    return Resources(int(min(size.cpus, slots)), megabytes, int(min(size.gpus, gpus)))


def _apply_quotas(
    nodes: Sequence[Node], listing: QstatListing, complexes: Complexes, config: Config
) -> None:
    """Cuts the nodes' offers so that those of a queue add up to no more than its quotas leave."""
    left = quotas.left(config, listing, complexes)
    offers_on = {node.name: node.offers or {} for node in nodes}
    remaining: dict[tuple[str, quotas.Quota], list[float]] = {}
    for instance in listing.instances:
        offers, queue = offers_on[instance.host], instance.queue
        if queue not in offers:
            continue
        keys = [(queue, quota) for quota, _ in quotas.binding(config, instance)]
        for key in keys:
            offers[queue] = _capped(offers[queue], remaining.setdefault(key, left[key[1]].copy()))
        offer = offers[queue]
        for key in keys if offer.cpus else ():
            taken = (offer.cpus, offer.memory_mb * MEGABYTE, offer.gpus)
            remaining[key] = [a - b for a, b in zip(remaining[key], taken, strict=True)]
