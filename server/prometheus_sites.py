"""The sites' numbers as Prometheus families. docs/prometheus.md lists them."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from operator import attrgetter
from typing import NamedTuple, get_args

from prometheus_client import Metric

from glideway.common.messages.report import Section
from glideway.common.messages.status import SiteState
from glideway.server.sites import state_of
from glideway.server.store import SiteRecord

Labels = dict[str, str]
Samples = Iterable[tuple[Labels, float]]
_MB = 1024 * 1024
_RESOURCES = [  # its field, its name here, its name for people, and the base units in one
    ("cpus", "cpus", "CPUs", 1),
    ("memory_mb", "memory_bytes", "Memory", _MB),
    ("gpus", "gpus", "GPUs", 1),
]


class _Number(NamedTuple):
    name: str
    meaning: str
    path: str  # within a section; {} stands for each of the states
    states: tuple[str, ...] = ("",)
    scale: int = 1


def family(name: str, meaning: str, samples: Samples) -> Metric:
    kind = "counter" if name.endswith("_total") else "gauge"
    metric = Metric(f"glideway_{name.removesuffix('_total')}", meaning, kind)
    for labels, value in samples:
        metric.add_sample(f"glideway_{name}", labels, value)
    return metric


def site_families(
    records: Mapping[str, SiteRecord], invited: Collection[str], now: float
) -> Iterator[Metric]:
    """`invited` sites have a token or a queue. Only a site that is online shows numbers."""
    states = dict.fromkeys(invited, "offline")
    states |= {name: state_of(record.latest, now)[0] for name, record in records.items()}
    flags = (
        ({"site": site, "state": each}, each == state)
        for site, state in states.items()
        for each in get_args(SiteState)
    )
    yield family("site_state", "1 for the state that the site is in.", flags)
    ages = (({"site": r.name}, max(0, now - r.latest.time)) for r in records.values())
    yield family("site_report_age_seconds", "Time since the site's latest report.", ages)
    online = [record for record in records.values() if states[record.name] == "online"]
    yield from _glidein_trouble(records.values(), online)
    totals = [({"site": r.name}, r.latest.total) for r in online if r.latest.total]
    partitions = [
        ({"site": record.name, "partition": name}, section)
        for record in online
        for name, section in record.latest.partitions.items()
    ]
    # Levels and scopes overlap, so each has its own names: a sum never counts a job twice.
    for level, sections in (("site", totals), ("partition", partitions)):
        for number in _numbers():
            yield family(f"{level}_{number.name}", number.meaning, _samples(number, sections))


def _glidein_trouble(
    records: Iterable[SiteRecord], online: Iterable[SiteRecord]
) -> Iterator[Metric]:
    failed = (
        ({"site": r.name}, max(each.time for each in r.failures) - r.clock_offset)
        for r in records
        if r.failures
    )
    meaning = "When a glidein last failed, or was refused."
    yield family("site_glideins_last_failure_timestamp_seconds", meaning, failed)
    meaning = "1 while failures have paused or slowed some size of this kind of glidein."
    yield family("site_glideins_backing_off", meaning, _back_offs(online))


def _back_offs(records: Iterable[SiteRecord]) -> Samples:
    for record in records:
        if supply := record.latest.supply:
            braked = {cohort.kind for cohort in supply.cohorts if cohort.allowed is not None}
            for kind in sorted(braked | {offer.kind for offer in supply.offers}):
                yield {"site": record.name, "kind": kind}, kind in braked


def _numbers() -> Iterator[_Number]:
    for scope in ("jobs", "glideins"):
        yield from _queue_numbers(scope)
    meaning = "The share of ended glideins' CPU time in which they ran jobs."
    yield _Number("glideins_useful_ratio", meaning, "glideins.useful_share")
    for field, name, words, scale in _RESOURCES:
        path = f"capacity.{field}"
        yield _Number(name, f"{words} of all nodes.", f"{path}.total", scale=scale)
        yield _Number(f"free_{name}", f"{words} free for a job now.", f"{path}.free", scale=scale)


def _queue_numbers(scope: str) -> Iterator[_Number]:
    yield _Number(scope, f"The {scope} by state.", f"{scope}.{{}}", ("running", "idle", "held"))
    meaning = f"The {scope} that have entered the queue."
    yield _Number(f"{scope}_submitted_total", meaning, f"{scope}.submitted_total")
    for figure, word in (("min", "shortest"), ("avg", "average"), ("max", "longest")):
        meaning = f"The {word} wait so far of the idle {scope}."
        yield _Number(f"{scope}_{figure}_idle_seconds", meaning, f"{scope}.{figure}_idle_time")
    for field, name, words, scale in _RESOURCES:
        meaning, path = f"{words} that the {scope} ask for.", f"{scope}.requested.{{}}.{field}"
        yield _Number(f"{scope}_requested_{name}", meaning, path, ("running", "idle"), scale)


def _samples(number: _Number, sections: Collection[tuple[Labels, Section]]) -> Samples:
    for state in number.states:
        read = attrgetter(number.path.format(state))
        for labels, section in sections:
            try:
                value = read(section)
            except AttributeError:  # a part on the way is unknown
                continue
            if value is not None:
                yield {**labels, "state": state} if state else labels, value * number.scale
