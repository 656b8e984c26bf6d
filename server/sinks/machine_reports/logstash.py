"""Sends machine reports as JSON lines to Logstash's TCP input."""

from collections.abc import Sequence

from glideway.server.sinks import sockets
from glideway.server.sinks.machine_reports import kbase
from glideway.server.sinks.machine_reports.sink import LogService, MachineReportSink, Refusal


class Logstash(LogService):
    """A client of Logstash's TCP input. It never hears of a line that Logstash refuses."""

    title = "Logstash"
    setting = "logstash"

    def send(self, lines: Sequence[kbase.Line]) -> list[Refusal]:
        address = self.settings.logstash
        assert address
        with sockets.explained("Logstash", address):
            sockets.deliver(address, map(kbase.encode, lines))
        return []

    def check(self) -> str:
        address = self.settings.logstash
        assert address
        with sockets.explained("Logstash", address):
            sockets.probe(address)
        return f"{address} accepts TCP"


class LogstashSink(MachineReportSink):
    """Forwards machine reports to Logstash."""

    service = Logstash
    title = Logstash.title
