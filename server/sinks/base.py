"""The interface of a sink. docs/dev/writing-a-sink.md is a tutorial on it.

Other packages may rely on the names in `__all__`.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from glideway.common.checks import Finding, examine
from glideway.common.messages.report import Report, numbers
from glideway.server.settings import ServerSettings
from glideway.server.sinks.demand import DemandMetrics
from glideway.server.sinks.usage import SiteUsage
from glideway.server.storage.store import LoggedReport

__all__ = ["LoggedReport", "Sink", "report_metrics"]


def report_metrics(report: Report) -> Iterator[tuple[str | None, str, float]]:
    """Yields the partition, name and value of each metric, such as `("gpu", "jobs.idle", 3)`.

    The partition is None for the whole site. A metric that is unknown is left out.
    """
    for partition, section in [(None, report.total), *report.partitions.items()]:
        if section:
            for path, value in numbers("", section):
                yield partition, path.removeprefix("."), value


@dataclass(frozen=True)
class _NoSettings:
    """The empty table that turns on a sink without settings of its own."""


class Sink(ABC):
    """Passes stored reports on to one service. A subclass needs only `send`.

    The server keeps the backlog, retries and shows errors. It calls each sink from a thread of its
    own, so a method may block for a limited time. A method that fails raises SinkError. The server
    then calls `close`, and later sends again every report that the sink had not confirmed.
    """

    # The dataclass of the sink's own table in the server's settings. None allows no table.
    settings_class: type | None = _NoSettings
    title = ""  # the name of its check in `glideway doctor`; by default the sink's name
    _warning, _warn_until = "", 0.0

    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.options: Any = self._own_table(settings)  # an instance of `settings_class`
        self.standby = bool(settings.standby_for)  # a standby's store is stale, except new reports

    @abstractmethod
    def send(self, reports: Sequence[LoggedReport]) -> None:
        """Passes on one or more reports, which come in the order in which they were stored."""

    def send_demand(self, demand: DemandMetrics, now: float) -> None:  # noqa: B027
        """Passes on the pool's demand. It is called every few seconds while that is current."""

    def send_usage(self, usage: Iterable[SiteUsage], now: float) -> None:  # noqa: B027
        """Passes on the glideins' hours, about once a minute. Only the built-in sinks may use it.

        The hours are read as the sink iterates, so they cost nothing if it does not.
        """

    def doctor_check(self) -> str | None:
        """Checks the sink's set-up for `glideway doctor`, and changes nothing.

        Returns a sentence on what it found, or None if it has nothing to check. It raises a
        GlidewayError for a fault, or Advice for something that works but should be changed.
        """
        return None

    def confirm(self, sent: int) -> int:
        """Returns the position up to which no report needs to be sent again.

        `sent` is the position of the last report that `send` took. The server calls this after
        each `send`, and about once a second when there is nothing to send.
        """
        return sent

    def close(self) -> None:  # noqa: B027
        """Drops connections and forgets unconfirmed reports. The sink may be used again."""

    @classmethod
    def is_configured(cls, settings: ServerSettings) -> bool:
        """Whether the server should run this sink: by default, if the settings have its table."""
        return cls._own_table(settings) is not None

    @classmethod
    def findings(cls, name: str, settings: ServerSettings) -> Iterator[Finding]:
        """Yields the sink's rows in `glideway doctor`: by default, the result of `doctor_check`."""

        def check() -> str:
            with closing(cls(settings)) as sink:
                return sink.doctor_check() or ""

        if cls.is_configured(settings):
            finding = examine(cls.title or name, check)
            if finding.detail or finding.result != "ok":
                yield finding

    @property
    def warning(self) -> str | None:
        """A fault that the sink is working around. `glideway status` shows it."""
        return self._warning if time.monotonic() < self._warn_until else None

    def warn(self, text: str, seconds: float = math.inf) -> None:
        """Sets `warning` for so many seconds, or until `end_warning`."""
        self._warning, self._warn_until = text, time.monotonic() + seconds

    def end_warning(self) -> None:
        self._warn_until = 0

    @classmethod
    def _own_table(cls, settings: ServerSettings) -> object:
        tables = settings.tables.values()
        return next((table for table in tables if type(table) is cls.settings_class), None)
