"""What each class of the demand can expect: the glideins that are coming, or why none will."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from glideway.common.allocation.sizing import jobs_that_fit, usable
from glideway.common.htcondor.expressions import clauses, is_literal, names_in
from glideway.common.messages.glideins import NO, Demand, Shape
from glideway.common.messages.why import ServedClass
from glideway.server.matching.matchmaker import Matched
from glideway.server.why.answers import unserved_first
from glideway.server.why.classes import KindReach, classes_served_by, reaches
from glideway.server.why.mismatches import describe_size
from glideway.server.why.reasons import count_starting
from glideway.server.why.sites import Survey, withheld

_MISMATCH = "the size fits, but the job's requirements or the site's policy rule it out"
_UNDECIDED = "no worker has shown yet whether the nodes suit the job"
_CAUSES_SHOWN = 3
_SHOWN_BY_SHAPE = {"requestcpus", "requestmemory", "requestdisk", "requestgpus", "requestos"}
# Clauses that condor_submit adds to every job.
_USUAL = {'target.arch=="x86_64"', 'target.opsys=="linux"', "target.hasfiletransfer", "true"}
_OF_SHARED_FILES = {"filesystemdomain", "hasfiletransfer"}


class Obstacle(NamedTuple):
    """What keeps some sites or kinds from serving a class."""

    names: list[str]
    cause: str
    quotes_site: bool = False  # the cause is in a site's own words


@dataclass(frozen=True)
class Prospect:
    """A class of idle jobs. The glideins and slots that it fits may also fit other classes."""

    jobs: ServedClass
    requires: list[str]  # clauses, and then the job's attributes that matching reads
    waiting: int  # glideins in the sites' queues
    starting: int  # glideins that run, and have yet to join the pool
    free_slots: int
    obstacles: list[Obstacle]  # the main ones, if no site serves it
    other_obstacles: int  # how many more sites and kinds have one


class Prospects:
    """The demand's classes, those that no site serves first. Making and reading it both block."""

    def __init__(self, demand: Demand, survey: Survey, matched: Matched | None) -> None:
        self.time, self._demand, self._matched = demand.time, demand, matched
        self._kinds = list(reaches(demand.needs, survey.open, matched))
        self._absent = list(_absent(survey))
        self._fits = cache(lambda room, job: jobs_that_fit(usable(room), job) > 0)
        self._known: dict[int, Prospect] = {}
        self.classes = classes_served_by(demand.needs, self._kinds, matched)
        self.order = sorted(range(len(self.classes)), key=lambda n: unserved_first(self.classes[n]))

    def of(self, index: int) -> Prospect:
        if index not in self._known:
            jobs = self.classes[index]
            obstacles, others = ([], 0) if jobs.sites else self._obstacles(index)
            self._known[index] = Prospect(
                jobs,
                self._requires(index),
                *self._coming(index),
                self._free_slots(index),
                obstacles,
                others,
            )
        return self._known[index]

    def _requires(self, index: int) -> list[str]:
        ad = self._matched.reading.classes[index].ad if self._matched else {}
        own = [
            clause
            for clause in clauses(ad.get("requirements", "true"))
            if "".join(clause.lower().split()) not in _USUAL
            and names_in(clause) != _OF_SHARED_FILES
        ]
        hidden = _SHOWN_BY_SHAPE | _OF_SHARED_FILES | {"requirements"}
        return own + [
            f"{name} = {value}" if is_literal(value) else f"{name} = ({value})"
            for name, value in ad.items()
            if name not in hidden
        ]

    def _coming(self, index: int) -> tuple[int, int]:
        """The waiting and the starting glideins that the class fits, at the kinds that serve it."""
        shape = self._demand.needs[index].shape
        cohorts = [
            cohort
            for kind in self._kinds
            if kind.served >> index & 1
            for cohort in kind.site.supply.cohorts
            if cohort.kind == kind.offer.kind and self._fits(cohort.shape, shape)
        ]
        waiting = sum(cohort.waiting_count for cohort in cohorts)
        return waiting, count_starting(cohorts, self._demand.joined)

    def _free_slots(self, index: int) -> int:
        shape = self._demand.needs[index].shape
        return sum(
            slot.count
            for slot in self._demand.free_slots
            if (not slot.verdicts or slot.verdicts[index] != NO)
            and jobs_that_fit(slot.shape, shape)
        )

    def _obstacles(self, index: int) -> tuple[list[Obstacle], int]:
        """The kinds that come nearest are first, then absent sites, and then limits of size."""
        near: dict[str, list[str]] = {_UNDECIDED: [], _MISMATCH: []}
        by_limits: dict[object, list[KindReach]] = defaultdict(list)
        for kind in self._kinds:
            if kind.fitting >> index & 1:
                near[_UNDECIDED if kind.undecided >> index & 1 else _MISMATCH].append(_name(kind))
            else:
                by_limits[kind.offer.sizing, *kind.offer.cut_by.items()].append(kind)
        found = [Obstacle(names, cause) for cause, names in near.items() if names]
        found += self._absent[:_CAUSES_SHOWN]
        found += _of_size(list(by_limits.values()), self._demand.needs[index].shape)
        everywhere = len(self._kinds) + sum(len(each.names) for each in self._absent)
        return found, everywhere - sum(len(each.names) for each in found)


def _of_size(alike: list[list[KindReach]], shape: Shape) -> list[Obstacle]:
    """The commonest limits. Only the largest groups are worded, since there may be thousands."""
    by_cause: dict[str, list[str]] = defaultdict(list)
    for kinds in sorted(alike, key=len, reverse=True)[: 10 * _CAUSES_SHOWN]:
        by_cause[describe_size(kinds[0].offer, shape)] += map(_name, kinds)
    return [Obstacle(names, cause) for cause, names in by_cause.items()][:_CAUSES_SHOWN]


def _absent(survey: Survey) -> Iterator[Obstacle]:
    """The sites and kinds that serve no class just now."""
    by_cause = defaultdict(list)
    for name, cause in survey.out.items():
        by_cause[cause].append(name)
    for site in survey.open:
        closed = {kind: f"its glideins would run into the {v}" for kind, v in site.closed.items()}
        for kind, cause in (withheld(site.supply, site.problems) | closed).items():
            by_cause[cause].append(f"{site.name}/{kind}")
    for cause, names in sorted(by_cause.items(), key=lambda pair: -len(pair[1])):
        yield Obstacle(names, cause, quotes_site=True)


def _name(kind: KindReach) -> str:
    return f"{kind.site.name}/{kind.offer.kind}"
