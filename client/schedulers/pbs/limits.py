"""Works out what each queue of PBS or Torque allows our account.

A limit that is wrong would stop a site, so whatever is in doubt is allowed.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass

from msgspec.structs import replace

from glideway.client.schedulers.pbs.parse import (
    Attributes,
    QueueAttributes,
    is_amount,
    is_execution,
    is_true,
    megabytes,
    number,
    seconds,
    text_at,
)
from glideway.client.snapshot import Limit, Limits
from glideway.common.messages.limits import lowest_limit

_MAXIMA = ("max_walltime", "max_cpus", "max_memory_mb", "max_gpus")
_ENTITY = re.compile(r"\[\s*([uo]:[^=\s]+)\s*=\s*([^]\s]+)\s*\]")  # [u:alice=8]


@dataclass(frozen=True)
class Policy:
    """A server's rules, as they apply to our account."""

    server: Attributes
    queues: QueueAttributes
    user: str
    groups: Set[str] | None  # None if they are unknown
    cpus: str  # the resource that counts a job's CPUs
    exclusive: Set[str] = frozenset()  # the queues that hand out whole nodes

    def limits(self) -> dict[str, Limits]:
        """Returns each queue's limits. A route-only queue is ours if we have a route to it."""
        limits = {name: self._limits(name, ()) for name in self.queues}
        reached = {name for name in self.queues if not is_route_only(self.queues[name])}
        unvisited = list(reached)
        while unvisited:
            if (name := unvisited.pop()) in limits and not limits[name].denied:
                further = set(_destinations(self.queues[name])) - reached
                reached |= further
                unvisited += further
        for name in limits.keys() - reached:
            why = limits[name].denied or "no routing queue that is open to us leads to this queue"
            limits[name] = replace(limits[name], denied=why)
        return limits

    def _limits(self, name: str, route: tuple[str, ...]) -> Limits:
        if name not in self.queues or name in route:  # on another server, or a circular route
            return Limits()
        queue = self.queues[name]
        least = number(text_at(queue, f"resources_min.{self.cpus}"))
        limits = Limits(
            denied=self._denial(queue),
            max_walltime=self._maximum(queue, "walltime", seconds),
            max_cpus=self._maximum(queue, self.cpus, number),
            max_memory_mb=self._maximum(queue, "mem", megabytes),
            max_gpus=self._maximum(queue, "ngpus", number),
            min_cpus=Limit(least, f"the queue's resources_min.{self.cpus}") if least > 1 else None,
            whole_nodes=name in self.exclusive,
        )
        onward = {each: self._limits(each, (*route, name)) for each in _destinations(queue)}
        return _routed(limits, onward) if onward and not limits.denied else limits

    def _denial(self, queue: Attributes) -> str:
        if text_at(queue, "enabled").lower() == "false":
            return "the queue is disabled"
        if "batch" in text_at(queue, "disallowed_types").split(","):
            return "the queue's disallowed_types forbids batch jobs"
        for owner, attributes in self._in_charge(queue):
            if "0" in self._ours(text_at(attributes, "max_run")):
                return f"the {owner}'s max_run is 0"
        admitted = {}
        if is_true(queue.get("acl_user_enable")) and "acl_users" in queue:
            admitted["acl_users"] = _admits(text_at(queue, "acl_users"), self.user)
        if is_true(queue.get("acl_group_enable")) and "acl_groups" in queue:
            listed = text_at(queue, "acl_groups")
            admitted["acl_groups"] = not self.groups or any(_admits(listed, g) for g in self.groups)
        either = is_true(queue.get("acl_logic_or", self.server.get("acl_logic_or")))
        if all(admitted.values()) or (either and any(admitted.values())):
            return ""
        return f"the queue's {min(admitted, key=admitted.__getitem__)} leaves our account out"

    def _maximum(
        self, queue: Attributes, resource: str, read: Callable[[str], int]
    ) -> Limit | None:
        """Returns the tightest bound. One on all our running jobs is also one on each of them."""
        bounds = []
        path = f"resources_max.{resource}"
        if value := text_at(queue, path):  # it replaces the server's, even if it is larger
            bounds.append((value, f"the queue's {path}"))
        elif value := text_at(self.server, path):
            bounds.append((value, f"the server's {path}"))
        for owner, attributes in self._in_charge(queue):
            for path in (f"max_run_res.{resource}", f"max_user_res.{resource}"):
                values = self._ours(text_at(attributes, path))
                bounds += [(value, f"the {owner}'s {path}") for value in values]
        limits = (Limit(read(v), name) for v, name in bounds if is_amount(v.replace(":", "")))
        return lowest_limit(limits)

    def _in_charge(self, queue: Attributes) -> list[tuple[str, Attributes]]:
        """Returns those whose limits on running jobs apply in a queue."""
        return [("queue", queue), ("server", self.server)] if is_execution(queue) else []

    def _ours(self, text: str) -> Iterator[str]:
        """Yields the values that bind us, of a bare one or of "[u:PBS_GENERIC=8],[u:alice=16]"."""
        entries = dict(_ENTITY.findall(text)) if "[" in text else {"o:PBS_ALL": text}
        personal = entries.get(f"u:{self.user}", entries.get("u:PBS_GENERIC"))
        return filter(None, (entries.get("o:PBS_ALL"), personal))


def is_route_only(queue: Attributes) -> bool:
    return is_true(queue.get("from_route_only"))


def _destinations(queue: Attributes) -> list[str]:
    listed = "" if is_execution(queue) else text_at(queue, "route_destinations")
    return re.findall(r"[^,\s]+", listed)


def _routed(own: Limits, onward: Mapping[str, Limits]) -> Limits:
    """Returns a routing queue's limits: its own, and the widest of its destinations'."""
    if not (ours := [limits for limits in onward.values() if not limits.denied]):
        return replace(own, denied="every queue that it routes to is closed to our account")
    maxima = {}
    for field in _MAXIMA:
        theirs, bounds = [getattr(limits, field) for limits in ours], [getattr(own, field)]
        if all(theirs):
            widest = max(theirs, key=lambda limit: limit.amount)
            bounds.append(Limit(widest.amount, widest.name.replace("the queue", "its destination")))
        maxima[field] = lowest_limit(bounds)
    return replace(own, whole_nodes=all(limits.whole_nodes for limits in ours), **maxima)


def _admits(acl: str, name: str) -> bool:
    """Returns whether a list such as "-bob,alice@login1,+" may let a name in.

    The first entry that matches decides. We do not know by which name the server knows this host,
    so an entry for one host admits us, and does not shut us out.
    """
    by_default = False
    for entry in filter(None, map(str.strip, acl.split(","))):  # a group's name may have spaces
        who, _, host = entry.lstrip("+-").partition("@")
        allows = not entry.startswith("-")
        if not who:
            by_default = allows
        elif who in (name, "*") and (allows or (who == name and host in ("", "*"))):
            return allows
    return by_default
