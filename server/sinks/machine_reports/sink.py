"""What Logstash and OpenSearch share: each site's machine report, once for each period."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import closing
from typing import ClassVar, NamedTuple

from msgspec.structs import replace

from glideway.common.config.machine_reports import MachineReportSettings
from glideway.common.messages.machine_report import MachineReport, period_start
from glideway.server.settings import ServerSettings
from glideway.server.sinks.base import Sink
from glideway.server.sinks.machine_reports import kbase
from glideway.server.storage.store import LoggedReport, Store

log = logging.getLogger(__name__)

WARNING_SECONDS = 86400.0
_TRUSTED_SKEW = 600  # seconds


class Refusal(NamedTuple):
    line: kbase.Line
    cause: str


class Sender(ABC):
    """A service that takes lines, from the server or from `glideway report`."""

    setting: ClassVar[str]  # the one that names the service

    def __init__(self, settings: MachineReportSettings) -> None:
        self.settings = settings

    @classmethod
    def is_configured(cls, settings: MachineReportSettings) -> bool:
        return getattr(settings, cls.setting) is not None

    @abstractmethod
    def send(self, lines: Sequence[kbase.Line]) -> list[Refusal]:
        """Returns what no retry would mend. Raises SinkError for all that one might."""

    @abstractmethod
    def check(self) -> str:
        """For `doctor`. Stores nothing."""


class MachineReportSink(Sink):
    sender: ClassVar[type[Sender]]

    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings)
        self._table = settings.machine_reports
        self.sender(self._table)  # a bad file stops the start

    @classmethod
    def is_configured(cls, settings: ServerSettings) -> bool:
        return cls.sender.is_configured(settings.machine_reports)

    def send(self, reports: Sequence[LoggedReport]) -> None:
        if due := [(each, usage) for each in reports if (usage := each.report.usage)]:
            with closing(Store(self.settings.state_dir)) as store:
                for logged, usage in due:
                    self._send_once(store, logged.site, usage, logged.report.time)

    def _send_once(self, store: Store, site: str, usage: MachineReport, at: float) -> None:
        # By our clock, two reports of a site that is a little ahead may fall into one period.
        if abs(usage.time - at) > _TRUSTED_SKEW:
            usage = replace(usage, time=at)
        period = period_start(usage.time, self._table.interval)
        if period > store.last_period(self.sender.setting, site):
            # A new sender each time, so that a renewed password is read.
            for refusal in self.sender(self._table).send(kbase.lines(site, usage, at, self._table)):
                self._set_aside(refusal)
            store.save_last_period(self.sender.setting, site, period)

    def _set_aside(self, refusal: Refusal) -> None:
        log.warning("%s; set aside: %s", refusal.cause, kbase.encode(refusal.line).decode().strip())
        self.left_out += 1
        text = f"lines set aside in the log: {self.left_out}; the latest: {refusal.cause}"
        self.warn(text, WARNING_SECONDS)
