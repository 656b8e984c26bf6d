"""A tool's usual run time over all sites, in which each site has one vote however many its jobs."""

from collections.abc import Mapping, Set

from glideway.common.messages.statistics import Summary
from glideway.server.ranking.ordering import UNKNOWN_RUN, Percentiles, consensus
from glideway.server.settings import Destination
from glideway.server.statistics.rules import place_of

_MAX_TOOLS = 10_000
_Summaries = Mapping[str, Summary]


class UsualRuns:
    """Remembers each tool's answer for as long as it is asked with the same objects."""

    def __init__(self, destinations: Mapping[str, Destination]) -> None:
        self._destinations = destinations
        self._known: dict[str, tuple[_Summaries, Set[str], Percentiles | None]] = {}

    def of(self, tool: str, summaries: _Summaries, left_out: Set[str]) -> Percentiles | None:
        """Returns None if the tool has run nowhere, or only at the sites that are left out."""
        known = self._known.get(tool)
        if not known or known[0] is not summaries or known[1] is not left_out:
            if len(self._known) >= _MAX_TOOLS:
                self._known.clear()
            known = self._known[tool] = summaries, left_out, self._vote(summaries, left_out)
        return known[2]

    def _vote(self, summaries: _Summaries, left_out: Set[str]) -> Percentiles | None:
        busiest_last = sorted(summaries.items(), key=lambda pair: pair[1].count)
        by_site = {place_of(name, self._destinations)[0]: each for name, each in busiest_last}
        votes = [(s.run_p50, s.run_p95) for site, s in by_site.items() if site not in left_out]
        return consensus(votes, UNKNOWN_RUN) if votes else None
