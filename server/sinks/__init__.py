"""The services that stored reports are forwarded to. A new one needs a line in plugins.py."""

from glideway.server.plugins import SINKS
from glideway.server.settings import ServerSettings
from glideway.server.sinks.forwarder import Forwarder
from glideway.server.sinks.machine_reports.logstash import Logstash
from glideway.server.sinks.machine_reports.opensearch import OpenSearch
from glideway.server.storage.store import Store

__all__ = ["SENDERS", "Forwarder", "start_forwarders"]

SENDERS = (Logstash, OpenSearch)  # of machine reports


def start_forwarders(settings: ServerSettings) -> list[Forwarder]:
    return [
        Forwarder(name, sink(settings), Store(settings.state_dir)).start()
        for name in SINKS
        if (sink := SINKS.load(name)).is_configured(settings)
    ]
