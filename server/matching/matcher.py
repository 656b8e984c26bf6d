"""Two-way ClassAd matching of many jobs with many machines. It runs in a process of its own.

HTCondor's library evaluates every clause. Matching each pair would take minutes, so a clause is
evaluated once for all the ads that agree in the attributes that it reads, and the result is kept.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property, lru_cache
from typing import NamedTuple

import htcondor2  # noqa: F401  # makes a name that one ad lacks refer to the other, as in a pool
from classad2 import ClassAd, ExprTree

from glideway.common.htcondor.expressions import (
    Ad,
    clauses,
    is_literal,
    names_in,
    project,
    references,
)
from glideway.common.htcondor.values import UNREADABLE
from glideway.server.matching.messages import Mismatches

MAX_KEPT = 3_000_000  # results; about 100 MB
_INVALID = ExprTree("error")
_CHANGES_BY_ITSELF = re.compile(
    r"\b(?:time\s*\(\s*\)|currenttime\b|random\s*\(|formattime\b)", re.I
)


class Result(Enum):
    """What a clause comes to for one job and one machine."""

    TRUE = 0
    FALSE = 1
    OPEN = 2  # not true, but it reads an attribute that the machine's ad lacks


class View:
    """The part of an ad that a clause can read."""

    def __init__(self, ad: Ad, key: str) -> None:
        self.ad, self.key = ad, key
        self.names = frozenset[str]().union(*map(names_in, ad.values()))
        self.is_steady = not _CHANGES_BY_ITSELF.search(key)

    @cached_property
    def class_ad(self) -> ClassAd:
        return ClassAd({name: _parse(text) for name, text in self.ad.items()})

    @cached_property
    def computed(self) -> list[ExprTree]:
        """The attributes that are not plain values."""
        return [self.class_ad.lookup(name) for name, e in self.ad.items() if not is_literal(e)]


@dataclass(eq=False)
class Group:
    """The ads of one side, by index, that look the same to a clause."""

    view: View
    members: list[int] = field(default_factory=list)

    @cached_property
    def bits(self) -> int:
        return sum(1 << index for index in self.members)


class Side:
    """All jobs, or all machines."""

    def __init__(self, ads: list[Ad]) -> None:
        self.ads = ads
        self._present = frozenset[str]().union(*ads)
        self._views: dict[str, View] = {}
        self._by_values: dict[tuple[str | None, ...], View] = {}
        self._groups: dict[frozenset[str], tuple[list[Group], frozenset[str]]] = {}

    def view(self, index: int, names: frozenset[str]) -> View:
        """An ad's named attributes, and those that they refer to. Equal views are one object."""
        lookup = self.ads[index].get
        if view := self._by_values.get(values := (*names, *map(lookup, names))):
            return view
        key = repr(ad := project(lookup, names))
        view = self._views.get(key) or self._views.setdefault(key, View(ad, key))
        if view.names <= names:  # they refer to no others, so their values alone decide the view
            self._by_values[values] = view
        return view

    def groups(self, names: frozenset[str]) -> tuple[list[Group], frozenset[str]]:
        """The ads, grouped by the named attributes, and all the names that those refer to."""
        names &= self._present
        if names not in self._groups:
            groups: dict[View, Group] = {}
            for index in range(len(self.ads)):
                view = self.view(index, names)
                (groups.get(view) or groups.setdefault(view, Group(view))).members.append(index)
            referred = frozenset[str]().union(*(view.names for view in groups))
            self._groups[names] = list(groups.values()), referred
        return self._groups[names]


class Test(NamedTuple):
    """A clause, the ads that have it, and the other side as the clause sees it."""

    clause: str
    owners: Group
    others: list[Group]


def _tests(side: Side, attribute: str, other_side: Side) -> list[Test]:
    """The different clauses that one side's ads have in an attribute."""
    tests: dict[tuple[str, View], Test] = {}
    for index, ad in enumerate(side.ads):
        for clause in dict.fromkeys(clauses(ad[attribute])):
            names = names_in(clause)
            while True:
                view = side.view(index, names)
                others, referred = other_side.groups(names | view.names)
                # The other side's attributes may refer back to this ad.
                if not (more := referred.intersection(ad).difference(view.ad)):
                    break
                names |= more
            if (clause, view) not in tests:
                tests[clause, view] = Test(clause, Group(view), others)
            tests[clause, view].owners.members.append(index)
    return list(tests.values())


class Matcher:
    """Matches jobs with machines, and keeps the clauses' results for the next time.

    `note_suspect` is told which ad is about to be evaluated, in case that never ends. Ads are
    numbered through: first the jobs, then the machines.
    """

    def __init__(self, note_suspect: Callable[[int | None], None] = lambda _: None) -> None:
        self._note_suspect = note_suspect
        self._kept: dict[tuple[bool, str, str], dict[str, Result]] = defaultdict(dict)

    def match(self, job_ads: list[Ad], machine_ads: list[Ad]) -> list[Mismatches]:
        """Returns, for each machine, the jobs that it does not match."""
        if sum(map(len, self._kept.values())) + 10 * len(self._kept) > MAX_KEPT:
            self._kept.clear()
        jobs, machines = Side(job_ads), Side(machine_ads)
        found = [Mismatches() for _ in machine_ads]
        for test in _tests(jobs, "requirements", machines):
            for group, result in self._failing(test, len(job_ads), of_job=True):
                for index in group.members:
                    _add(found[index], test.owners.bits, result, test.clause, of_job=True)
        for test in _tests(machines, "start", jobs):
            failing: dict[Result, int] = defaultdict(int)
            for group, result in self._failing(test, len(job_ads), of_job=False):
                failing[result] |= group.bits
            for index in test.owners.members:
                for result, bits in failing.items():
                    _add(found[index], bits, result, test.clause, of_job=False)
                if _parse(test.clause) is _INVALID:
                    found[index].invalid = test.clause or "()"
        return found

    def _failing(self, test: Test, job_count: int, of_job: bool) -> Iterator[tuple[Group, Result]]:
        """The groups of the other side for which a clause is not true."""
        clause, own = test.clause, test.owners
        is_steady = own.view.is_steady and not _CHANGES_BY_ITSELF.search(clause)
        kept = self._kept[of_job, clause, own.view.key] if is_steady else {}
        for other in test.others:
            if (result := kept.get(other.view.key)) is None:
                job, machine = (own, other) if of_job else (other, own)
                job_number, machine_number = job.members[0], job_count + machine.members[0]
                # The other side's own expressions go first, so that each is blamed for its own.
                self._note_suspect(machine_number if of_job else job_number)
                for each in other.view.computed:
                    _is_true(each, other.view, own.view)
                self._note_suspect(job_number if of_job else machine_number)
                is_true = _is_true(_parse(clause), own.view, other.view)
                result = (
                    Result.TRUE if is_true else _why_not(clause, of_job, job.view, machine.view)
                )
                self._note_suspect(None)
                if other.view.is_steady:
                    kept[other.view.key] = result
            if result is not Result.TRUE:
                yield other, result


def _add(found: Mismatches, jobs: int, result: Result, clause: str, of_job: bool) -> None:
    is_certain = result is Result.FALSE
    if jobs & 1 and not (found.certain if is_certain else found.jobs) & 1:
        found.clause, found.of_job = clause, of_job
    found.jobs |= jobs
    if is_certain:
        found.certain |= jobs


def _why_not(clause: str, of_job: bool, job: View, machine: View) -> Result:
    """OPEN if a clause that is not true reads something that the machine lacks, else FALSE."""
    jobs_texts, machines_texts = list(job.ad.values()), list(machine.ad.values())
    (jobs_texts if of_job else machines_texts).append(clause)
    lacks_something = any(
        name not in machine.ad and (scope == machines_scope or not (scope or name in job.ad))
        for texts, machines_scope in ((jobs_texts, "target"), (machines_texts, "my"))
        for text in texts
        for scope, name in references(text)
    )
    return Result.OPEN if lacks_something else Result.FALSE


def _is_true(expression: ExprTree, own: View, other: View) -> bool:
    try:
        value = expression.eval(own.class_ad, other.class_ad)
    except UNREADABLE:
        return False
    return type(value) in (bool, int, float) and bool(value)


@lru_cache(maxsize=1 << 14)
def _parse(text: str) -> ExprTree:
    try:
        return ExprTree(text)
    except UNREADABLE:
        return _INVALID
