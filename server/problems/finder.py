"""Gathers what the rules need to know of a site from the server's parts."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from glideway.common.messages.glideins import Downtime
from glideway.common.messages.problems import Problem
from glideway.server.problems import rules
from glideway.server.sites.registry import Sites
from glideway.server.storage.store import SiteRecord


class SiteProblems:
    """The one source of sites' problems, for `status`, the pages, `/metrics` and the log.

    Each of `sources` returns what another part of the server finds wrong with the named site. It
    must be a quick look-up that is safe in any thread.
    """

    def __init__(
        self,
        sites: Sites,
        plans: Mapping[str, Sequence[Downtime]],
        sources: Sequence[Callable[[str], Iterable[Problem]]],
    ) -> None:
        self._sites, self._plans, self._sources = sites, plans, sources

    def of(self, name: str, now: float) -> list[Problem]:
        return self._of(name, self._sites.get(name), now)

    def of_all(self, now: float) -> Iterator[tuple[str, list[Problem]]]:
        """Returns each site with its problems: lazily and from a copy, for a thread to run."""
        records = self._sites.copy()
        names = self._sites.expected() | records.keys()
        return ((name, self._of(name, records.get(name), now)) for name in names)

    def _of(self, name: str, record: SiteRecord | None, now: float) -> list[Problem]:
        more = [found for source in self._sources for found in source(name)]
        latest = record.latest if record else None
        return rules.of_site(latest, self._plans.get(name, ()), now, more)
