"""Finds the reports that a sink can never take, so that they do not hold up all others."""

import logging
import time
from collections.abc import Iterator, Sequence

from glideway.common.errors import GlidewayError
from glideway.server.sinks.base import Sink
from glideway.server.storage.store import LoggedReport, Store

log = logging.getLogger(__name__)

PATIENCE = 2  # crashes in a row that are simply retried
WARNING_SECONDS = 3600.0
_WITNESS_SITES = 5
_PAGE_REPORTS = 20
_SEARCH_REPORTS = 10_000


class PoisonFilter:
    """Sends batches to a sink, and leaves out each report that alone makes the sink crash.

    A crash is an exception other than a GlidewayError. It may still be an outage, so a report is
    left out only if the sink takes a later one between two crashes on it.
    """

    def __init__(self, name: str, sink: Sink, store: Store) -> None:
        self._name, self._sink, self._store = name, sink, store
        self._crashes = self._left_out = 0
        self._wary_until = 0.0
        self._witness: LoggedReport | None = None
        self._latest = ""

    @property
    def warning(self) -> str | None:
        if time.monotonic() >= self._wary_until:
            return None
        return f"reports left out: {self._left_out}; the latest: {self._latest}"

    def send(self, reports: Sequence[LoggedReport]) -> None:
        if crash := self._try(reports):
            self._crashes += 1
            if self._crashes <= PATIENCE and not self.warning:
                raise crash
            for logged in reports:
                self._send_alone(logged)
        self._crashes = 0

    def _send_alone(self, logged: LoggedReport) -> None:
        if not (crash := self._try([logged])):
            return
        self._witness = next((x for x in self._witnesses(logged) if not self._try([x])), None)
        if not self._witness:
            raise crash
        if crash := self._try([logged]):
            self._left_out += 1
            self._latest = f"one of {logged.site}, for an internal error: {crash!r}"
            trace = None if self.warning else crash
            log.warning("%s leaves out a report: %s", self._name, self._latest, exc_info=trace)
            self._wary_until = time.monotonic() + WARNING_SECONDS

    def _witnesses(self, suspect: LoggedReport) -> Iterator[LoggedReport]:
        """Yields later reports that may show that the sink works: the next one of a few sites."""
        if self._witness and self._witness.position > suspect.position:
            yield self._witness
        position, sites = suspect.position, set[str]()
        while position < suspect.position + _SEARCH_REPORTS:
            if not (page := self._store.reports_after(position, _PAGE_REPORTS)):
                return
            for logged in page:
                if logged.site not in sites:
                    sites.add(logged.site)
                    yield logged
                if len(sites) == _WITNESS_SITES:
                    return
            position = page[-1].position

    def _try(self, reports: Sequence[LoggedReport]) -> Exception | None:
        """Sends the reports, and returns the crash if there is one."""
        try:
            self._sink.send(reports)
        except GlidewayError:
            raise
        except Exception as crash:
            return crash
        return None
