"""What a namespace's ResourceQuotas and LimitRanges allow our pods."""

# ruff: noqa: RUF012  # msgspec copies a struct's empty defaults

import re
from collections.abc import Iterable, Iterator

from msgspec import field
from msgspec.structs import replace

from glideway.client.schedulers.kubernetes.parse import (
    MAX_AMOUNT,
    ApiObject,
    thousandths,
    units,
)
from glideway.client.snapshot import Limit, Limits, Node
from glideway.common.messages.limits import lowest_limit

Bounds = Iterable[tuple[str, int]]  # in thousandths, by resource name; a name may come twice
_QUOTA, _RANGE = "the namespace's ResourceQuota", "the namespace's LimitRange"
_EXCEEDED = re.compile(r"exceeded quota: \S+ requested: (\S+) used: \S+ limited: (\S+)")
_OUR_SCOPES = {"Terminating", "NotBestEffort"}  # a glidein has a deadline, and requests


class QuotaSpec(ApiObject):
    scopes: list[str] = []
    scope_selector: object = None


class QuotaStatus(ApiObject):
    hard: dict[str, str] = {}  # the API server enforces this, and not the spec's
    used: dict[str, str] = {}


class Quota(ApiObject):
    """A ResourceQuota."""

    spec: QuotaSpec = field(default_factory=QuotaSpec)
    status: QuotaStatus = field(default_factory=QuotaStatus)


class Range(ApiObject):
    type: str
    min: dict[str, str] = {}
    max: dict[str, str] = {}


class LimitRangeSpec(ApiObject):
    limits: list[Range] | None = None


class LimitRange(ApiObject):
    spec: LimitRangeSpec = field(default_factory=LimitRangeSpec)


def limits(quotas: list[Quota], ranges: list[LimitRange], gpu: str) -> Limits:
    """Returns the bounds on one pod with one container."""
    items = [r for each in ranges for r in each.spec.limits or () if r.type in ("Container", "Pod")]
    hard = [(name, most) for name, most, _ in _entries(quotas)]
    highest = [(name, thousandths(text)) for item in items for name, text in item.max.items()]
    lowest = [(name, thousandths(text)) for item in items for name, text in item.min.items()]

    def most(resource: str) -> Limit | None:
        found = [
            Limit(amount, name)
            for bounds, name in ((hard, _QUOTA), (highest, _RANGE))
            if (amount := _tightest(bounds, resource)) is not None
        ]
        return lowest_limit(found)

    def least(resource: str, usual: int) -> Limit | None:
        amount = max((-(-n // 1000) for name, n in lowest if name == resource), default=0)
        return Limit(amount, _RANGE) if usual < amount <= MAX_AMOUNT else None

    return Limits(
        denied=f"{_QUOTA} allows no pods" if _tightest(hard, "pods") == 0 else "",
        max_cpus=most("cpu"),
        max_memory_mb=most("memory"),
        max_gpus=most(gpu),
        min_cpus=least("cpu", 1),
        min_gpus=least(gpu, 0),
    )


def keep_within(nodes: list[Node], quotas: list[Quota], gpu: str) -> None:
    """Lowers what the nodes have unused, until no more is free than the quotas have left."""
    left = [(name, max(0, most - used)) for name, most, used in _entries(quotas)]
    if _tightest(left, "pods") == 0:
        for node in nodes:
            node.usable = False
    # A node without a free CPU offers nothing else, so those with GPUs get their CPUs first.
    offering = sorted(
        (node for node in nodes if node.usable and node.unused.cpus and node.unused.memory_mb),
        key=lambda node: (-node.unused.gpus, -node.unused.cpus),
    )
    for name, resource in ("cpus", "cpu"), ("gpus", gpu):
        if (room := _tightest(left, resource)) is not None:
            for node in offering:
                kept = min(room, getattr(node.unused, name))
                node.unused, room = replace(node.unused, **{name: kept}), room - kept
        offering = [node for node in offering if node.unused.cpus]
    # Nor does a node without free memory, so each keeps a share of that.
    free, room = sum(node.unused.memory_mb for node in offering), _tightest(left, "memory")
    if room is not None and room < free:
        for node in offering:
            kept = node.unused.memory_mb * room // free
            free, room = free - node.unused.memory_mb, room - kept
            node.unused = replace(node.unused, memory_mb=kept)


def is_only_full(refusal: str) -> bool:
    """Whether the API server's refusal says that the pod would fit once a quota has room."""
    if not (found := _EXCEEDED.search(refusal)):
        return False
    asked, most = (dict(re.findall(r"([^,=]+)=([^,]+)", part)) for part in found.groups())
    return all(thousandths(asked[name]) <= thousandths(most.get(name, "0")) for name in asked)


def _entries(quotas: list[Quota]) -> Iterator[tuple[str, int, int]]:
    """Yields each resource with its limit and its use, from the quotas that surely bind us.

    A pod's limits are at least its requests, so a quota on either bounds the requests.
    """
    for quota in quotas:
        if _OUR_SCOPES.issuperset(quota.spec.scopes) and not quota.spec.scope_selector:
            for key, most in quota.status.hard.items():
                name = "pods" if key == "count/pods" else key.removeprefix("requests.")
                name = name.removeprefix("limits.") if "/" not in name else name
                yield name, thousandths(most), thousandths(quota.status.used.get(key, "0"))


def _tightest(bounds: Bounds, resource: str) -> int | None:
    """Returns the lowest bound on a resource, in whole CPUs, MB or pieces."""
    found = (amount // units(resource) for name, amount in bounds if name == resource)
    return min((amount for amount in found if amount <= MAX_AMOUNT), default=None)
