"""Adds up idle jobs into classes, and keeps the number of classes within a limit."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from glideway.common.htcondor.expressions import Ad, project
from glideway.common.messages.glideins import MAX_SHAPES, Need
from glideway.server.sources.pool.messages import JobClass

MAX_CLASSES = MAX_SHAPES
MAX_USERS = 5  # that are named for each class


def merge_classes(classes: Iterable[JobClass]) -> tuple[list[JobClass], list[str]]:
    """Adds up equal classes, most jobs first. Also returns notes on what had to be left out."""
    merged, notes = _add_up(classes), []
    # One machine's policy on an attribute such as ProcId must not cost everyone their demand.
    while len(merged) > MAX_CLASSES and (name := _most_varied(merged)):
        merged = _add_up(replace(each, ad=_without(each.ad, name)) for each in merged)
        notes.append(
            f"machines' policies see the job attribute {name} as undefined: it varies too much"
        )
    merged.sort(key=lambda each: (-each.need.count, -each.need.age, each.need.shape))
    if jobs := sum(each.need.count for each in merged[MAX_CLASSES:]):
        notes.append(f"{jobs} jobs of the rarest classes are left out; the limit is {MAX_CLASSES}")
    return merged[:MAX_CLASSES], notes


def _add_up(classes: Iterable[JobClass]) -> list[JobClass]:
    totals: dict[object, JobClass] = {}
    for each in classes:
        key = each.need.shape, *each.ad.items()
        total = totals.setdefault(key, JobClass(Need(each.need.shape, 0, -1), each.ad))
        total.need.count += each.need.count
        if each.need.age > total.need.age:
            total.need.age, total.example = each.need.age, each.example
        for user, count in each.users.items():
            total.users[user] = total.users.get(user, 0) + count
    for total in totals.values():
        total.users = dict(Counter(total.users).most_common(MAX_USERS))
    return list(totals.values())


def _most_varied(classes: list[JobClass]) -> str | None:
    """The attribute with the most values that only machines refer to, if it has very many."""
    values = defaultdict(set)
    for each in classes:
        for name in each.ad.keys() - _required(each.ad).keys():
            values[name].add(each.ad[name])
    varied = [name for name in values if len(values[name]) > MAX_CLASSES // 100]
    return max(varied, key=lambda name: len(values[name]), default=None)


def _without(ad: Ad, name: str) -> Ad:
    return ad if name in _required(ad) else {key: ad[key] for key in ad if key != name}


def _required(ad: Ad) -> Ad:
    """A job's requirements, and its attributes that they refer to."""
    return project(ad.get, ["requirements"])
