"""Machine reports as JSON lines, to Logstash's TCP input."""

from collections.abc import Sequence

from glideway.server.sinks import sockets
from glideway.server.sinks.machine_reports import kbase
from glideway.server.sinks.machine_reports.sink import MachineReportSink, Refusal, Sender


class Logstash(Sender):
    setting = "logstash"

    def send(self, lines: Sequence[kbase.Line]) -> list[Refusal]:
        address = self.settings.logstash
        assert address
        with sockets.explained("Logstash", address):
            sockets.deliver(address, b"".join(map(kbase.encode, lines)))
        return []

    def check(self) -> str:
        self.send([])
        return f"{self.settings.logstash} accepts TCP"


class LogstashSink(MachineReportSink):
    sender = Logstash
