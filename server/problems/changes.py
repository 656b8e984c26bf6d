"""Logs each problem when it comes and when it goes, without ever flooding the log.

A change that finds no room in the log waits. It is logged later, if it is still true then.
"""

import logging
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from glideway.common.messages.problems import Code, Problem
from glideway.common.text import printable
from glideway.server.auth.rate_limit import RateLimit
from glideway.server.problems.codes import known_code, severity

log = logging.getLogger(__name__)

SITE_BURST, SITE_SECONDS = 20, 300  # a site gets so many lines at once, and then one in this time
ALL_BURST, ALL_SECONDS = 200, 10  # the same for all sites together
MAX_NAMED = 5  # the same change at more sites than this is one line

_Key = tuple[str, str | None]  # a problem's code and kind; its message may change as it lasts
_NUMBER = re.compile(r"\d\S* ?")  # with its unit, such as "5m "


class _Change(NamedTuple):
    who: str
    problem: Problem
    came: bool


@dataclass
class _Told:
    """What the log has last said of one site, or of the server."""

    who: str
    limit: RateLimit
    problems: dict[_Key, Problem] = field(default_factory=dict)

    def catch_up(self, problems: list[Problem]) -> Iterator[_Change]:
        """Yields the changes that there is room for, and takes them as told."""
        current = {(each.code, each.kind): each for each in problems}
        if (Code.OFFLINE, None) in current:  # stale has not ended, but got worse
            self.problems.pop((Code.STALE, None), None)
        gone = [key for key in self.problems if key not in current]
        news = [key for key, each in current.items() if _is_news(each, self.problems.get(key))]
        for key in gone + news:
            if not self.limit.allows():
                return
            if key in current:
                self.problems[key] = current[key]
                yield _Change(self.who, current[key], came=True)
            else:
                yield _Change(self.who, self.problems.pop(key), came=False)


def _is_news(found: Problem, told: Problem | None) -> bool:
    """Whether a problem has come, or the demand is missing for another cause than before."""
    if not told or found.code != Code.NO_DEMAND:
        return not told
    return _NUMBER.sub("", found.message) != _NUMBER.sub("", told.message)


class ProblemLog:
    """Compares the problems with what it has logged."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._server = self._new("the server")
        self._sites: dict[str, _Told] = {}
        self._limit = RateLimit(1 / ALL_SECONDS, clock, ALL_BURST)
        self._unpaid = 0  # the lines of the last update, which the next must wait for

    def update_server(self, problems: list[Problem]) -> None:
        """Leaves out the sinks, since each logs its own failure and recovery as they happen."""
        for change in self._server.catch_up([p for p in problems if p.code != Code.SINK]):
            _write([change])

    def update_sites(self, sites: Iterable[tuple[str, list[Problem]]]) -> None:
        """Takes all sites, the well ones too. One that is missing has been forgotten."""
        if not self._limit.allows(min(self._unpaid, ALL_BURST)):
            return
        before, self._sites, self._unpaid = self._sites, {}, 0
        alike = defaultdict(list)
        for name, problems in sites:
            if problems or name in before:
                told = self._sites[name] = before.get(name) or self._new(f"site {name}")
                for change in told.catch_up(problems):
                    alike[change.came, known_code(change.problem)].append(change)
        for _, changes in sorted(alike.items()):
            for line in [changes] if len(changes) > MAX_NAMED else [[each] for each in changes]:
                self._unpaid += 1
                _write(line)

    def _new(self, who: str) -> _Told:
        return _Told(who, RateLimit(1 / SITE_SECONDS, self._clock, SITE_BURST))


def _write(changes: list[_Change]) -> None:
    """Logs one line for changes of one code and direction."""
    who, found, came = changes[0]
    names = sorted({each.who for each in changes})
    if len(names) > 1:
        listed = ", ".join(name.removeprefix("site ") for name in names[:MAX_NAMED])
        who = f"{len(names)} sites ({listed}{', ...' * (len(names) > MAX_NAMED)})"
    if not came:
        text = f"{who}: the problem `{found.code}` is over" + f" for {found.kind}" * bool(
            found.kind
        )
    elif len(changes) > 1:
        text = f"{who}: problem `{found.code}`, such as: {found.message}"
    else:
        text = f"{who}: problem `{found.code}`: {found.message}"
    is_news = came and severity(found) != "planned"
    log.log(logging.WARNING if is_news else logging.INFO, "%s", printable(text))
