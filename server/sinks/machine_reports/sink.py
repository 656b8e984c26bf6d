"""The base classes that the Logstash and OpenSearch sinks share."""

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
_TRUSTED_SKEW = 600  # seconds; a site's clock that is further off does not decide the period


class Refusal(NamedTuple):
    """A line that the service will never accept, and why."""

    line: kbase.Line
    cause: str


class LogService(ABC):
    """A client of Logstash or OpenSearch, used by the server and by `glideway report`."""

    title: ClassVar[str]  # its name in `glideway doctor`
    setting: ClassVar[str]  # the key in [machine_reports] that holds its address

    def __init__(self, settings: MachineReportSettings) -> None:
        self.settings = settings

    @classmethod
    def is_configured(cls, settings: MachineReportSettings) -> bool:
        return getattr(settings, cls.setting) is not None

    @abstractmethod
    def send(self, lines: Sequence[kbase.Line]) -> list[Refusal]:
        """Returns the lines that are refused for good. Raises SinkError if a retry might help."""

    @abstractmethod
    def check(self) -> str:
        """Tests the service for `glideway doctor`, and returns what it found. Stores nothing."""


class MachineReportSink(Sink):
    """Sends each site's machine report to a log service, once in each period."""

    settings_class = None  # both sinks share the table [machine_reports]
    service: ClassVar[type[LogService]]

    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings)
        self._table = settings.machine_reports
        self._left_out = 0
        self.service(self._table)  # fails now if the password or CA file is unreadable

    @classmethod
    def is_configured(cls, settings: ServerSettings) -> bool:
        return cls.service.is_configured(settings.machine_reports)

    def doctor_check(self) -> str:
        return self.service(self._table).check()

    def send(self, reports: Sequence[LoggedReport]) -> None:
        if due := [(each, usage) for each in reports if (usage := each.report.usage)]:
            with closing(Store.open(self.settings)) as store:
                for logged, usage in due:
                    self._send_once(store, logged.site, usage, logged.report.time)

    def _send_once(self, store: Store, site: str, usage: MachineReport, at: float) -> None:
        # The site's clock decides the period. By ours, two reports of a site that is a little
        # ahead could fall into the same one.
        if abs(usage.time - at) > _TRUSTED_SKEW:
            usage = replace(usage, time=at)
        period = period_start(usage.time, self._table.interval)
        if period > store.last_period(self.service.setting, site):
            # A new client each time, so that a renewed password is read.
            client = self.service(self._table)
            for refusal in client.send(kbase.lines(site, usage, at, self._table)):
                self._set_aside(refusal)
            store.save_last_period(self.service.setting, site, period)

    def _set_aside(self, refusal: Refusal) -> None:
        log.warning("%s; set aside: %s", refusal.cause, kbase.encode(refusal.line).decode().strip())
        self._left_out += 1
        text = f"lines set aside in the log: {self._left_out}; the latest: {refusal.cause}"
        self.warn(text, WARNING_SECONDS)
