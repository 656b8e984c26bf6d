"""The table of sinks: the name of each, and the class behind it."""

import dataclasses
from typing import Any

from glideway.common.config.plugins import Plugins
from glideway.common.errors import ConfigError


class _Sinks(Plugins):
    """Turns every fault in loading another package's sink into an error that names the sink."""

    def load(self, name: str) -> Any:
        fix = f"fix or reinstall its package, or remove [{name}] from the settings"
        try:
            sink = super().load(name)
        except ConfigError:
            raise
        except Exception as error:  # importing a module can raise anything
            raise ConfigError(f"cannot load the sink {name} ({error!r}); {fix}") from None
        if sink.settings_class is not None and not dataclasses.is_dataclass(sink.settings_class):
            raise ConfigError(f"the `settings_class` of the sink {name} is not a dataclass; {fix}")
        return sink


SINKS = _Sinks(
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
