"""The services that stored reports are forwarded to. A new one is a file and a line in SINKS."""

from glideway.server.settings import ServerSettings
from glideway.server.sinks.base import Sink
from glideway.server.sinks.forwarder import Forwarder
from glideway.server.sinks.graphite.sink import GraphiteSink
from glideway.server.sinks.influxdb.sink import InfluxSink
from glideway.server.sinks.machine_reports.logstash import Logstash, LogstashSink
from glideway.server.sinks.machine_reports.opensearch import OpenSearch, OpenSearchSink
from glideway.server.storage.store import Store

__all__ = ["SENDERS", "SINKS", "Forwarder", "start_forwarders"]

# A name is also the key of the sink's saved cursor, so it never changes.
SINKS: dict[str, type[Sink]] = {
    "graphite": GraphiteSink,
    "influxdb": InfluxSink,
    "logstash": LogstashSink,
    "opensearch": OpenSearchSink,
}
SENDERS = (Logstash, OpenSearch)  # of machine reports


def start_forwarders(settings: ServerSettings) -> list[Forwarder]:
    return [
        Forwarder(name, sink(settings), Store(settings.state_dir)).start()
        for name, sink in SINKS.items()
        if sink.is_configured(settings)
    ]
