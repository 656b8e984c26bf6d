"""Finds the resource quotas that bind our account in a queue instance, and what is left of them."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from glideway.client.schedulers.gridengine.config import Config, Rule, any_of, words
from glideway.client.schedulers.gridengine.parse import (
    Complexes,
    QstatListing,
    QueueInstance,
    parse_bound,
)


class Quota(NamedTuple):
    """One account of usage. A rule with braces keeps one for each queue or host."""

    place: tuple[int, int]
    queue: str
    host: str


def binding(config: Config, instance: QueueInstance) -> Iterator[tuple[Quota, Rule]]:
    """Yields the first rule of each set that matches, unless it is in doubt which one that is."""
    for rules in config.quota_sets:
        for rule in rules:
            if (matches := _matches(config, rule, instance)) is False:
                continue
            if matches:
                queue = instance.queue if "{" in rule.filters.get("queues", "") else ""
                host = instance.host if "{" in rule.filters.get("hosts", "") else ""
                yield Quota(rule.place, queue, host), rule
            break


def allowance(rule: Rule, resource: str, instance: QueueInstance) -> float:
    """Returns a rule's limit on a resource. It is infinite if it is a formula that we lack."""
    text = rule.amounts.get(resource, "")
    if formula := re.fullmatch(r"\$num_proc(?:\*([\d.]+))?", text):
        return instance.values.get("num_proc", ("", math.inf))[1] * parse_bound(formula[1] or "1")
    return math.inf if "$" in text else parse_bound(text)


def left(config: Config, listing: QstatListing, complexes: Complexes) -> dict[Quota, list[float]]:
    """Returns the slots, bytes and GPUs that running jobs leave of each quota.

    Other users' jobs count only for a rule that all users share.
    """
    rows_in = defaultdict(list)
    for row in listing.rows if config.quota_sets else ():
        rows_in[row.instance].append(row)
    names = ["slots", *(each.name if each.consumable else "" for each in complexes.sizes)]
    found: dict[Quota, list[float]] = {}
    for instance in listing.instances:
        for quota, rule in binding(config, instance):
            amounts = found.setdefault(quota, [allowance(rule, name, instance) for name in names])
            is_shared = rule.filters.get("users", "*") == "*"
            for row in rows_in[instance.name]:
                if is_shared or row.owner == config.user.name:
                    held = complexes.amounts(row.requests, row.slots)
                    amounts[:] = [mine - its for mine, its in zip(amounts, held, strict=True)]
    return found


def _matches(config: Config, rule: Rule, instance: QueueInstance) -> bool | None:
    def is_us(item: str) -> bool | None:
        return config.is_member(item[1:]) if item[0] == "@" else fnmatchcase(config.user.name, item)

    def is_host(item: str) -> bool | None:
        if item[0] != "@":
            host = instance.host.lower()
            return any(fnmatchcase(each, item.lower()) for each in (host, host.partition(".")[0]))
        if item not in config.host_groups:
            return None
        members = words(config.host_groups[item], "hostlist")
        return instance.host in members or (None if any(m[0] == "@" for m in members) else False)

    tests: dict[str, Callable[[str], bool | None]] = {
        "users": is_us,
        "hosts": is_host,
        "queues": lambda item: fnmatchcase(instance.queue, item),
    }
    # Projects and parallel environments are the choice of each job.
    answers = {_passes(text, tests[k]) if k in tests else None for k, text in rule.filters.items()}
    return False if False in answers else None if None in answers else True


def _passes(text: str, test: Callable[[str], bool | None]) -> bool | None:
    items = re.findall(r"(!?)([^\s,{}!]+)", text)
    included = any_of([test(item) for negated, item in items if not negated] or [True])
    excluded = any_of(test(item) for negated, item in items if negated)
    if excluded or included is False:
        return False
    return None if excluded is None else included
