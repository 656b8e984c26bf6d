"""The table of sinks: the name of each, and the class behind it."""

from glideway.common.config.plugins import Plugins

SINKS = Plugins(
    "sink",
    base="glideway.server.sinks.base:Sink",
    group="glideway.sinks",
    # A name is also the key of the sink's saved cursor, so it must never change.
    built_in={
        "graphite": "glideway.server.sinks.graphite.sink:GraphiteSink",
        "influxdb": "glideway.server.sinks.influxdb.sink:InfluxSink",
        "logstash": "glideway.server.sinks.machine_reports.logstash:LogstashSink",
        "opensearch": "glideway.server.sinks.machine_reports.opensearch:OpenSearchSink",
    },
)
