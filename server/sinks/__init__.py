"""Sinks: the services to which stored reports are forwarded.

base.py is the interface of a sink, and forwarder.py feeds one. This file finds the sinks that the
settings ask for. A new built-in sink needs a line in server/plugins.py.
"""

from collections.abc import Iterator
from dataclasses import replace

from glideway.common.checks import Finding
from glideway.common.errors import ConfigError, GlidewayError
from glideway.server.plugins import SINKS
from glideway.server.settings import ServerSettings
from glideway.server.sinks.base import Sink
from glideway.server.sinks.forwarder import Forwarder
from glideway.server.storage.store import Store
from glideway.server.usage.totals import Totals

__all__ = ["Forwarder", "check", "findings", "names", "start_forwarders"]


def names(settings: ServerSettings) -> list[str]:
    """Returns the built-in sinks, and those of other packages that have a table in the settings.

    Any other installed sink is never imported, so it can neither break nor slow the server.
    """
    return list(dict.fromkeys([*SINKS.built_in, *settings.tables]))


def start_forwarders(settings: ServerSettings, totals: Totals | None = None) -> list[Forwarder]:
    """Starts a forwarder for each configured sink, or starts none and raises."""
    sinks = {name: sink for name in names(settings) if (sink := _create(name, settings))}
    made = [Forwarder(name, sink, Store.open(settings), totals) for name, sink in sinks.items()]
    return [forwarder.start() for forwarder in made]


def check(settings: ServerSettings) -> None:
    """Raises what `start_forwarders` would for a sink's wrong settings, and starts nothing."""
    for name in names(settings):
        if sink := _create(name, settings):
            sink.close()


def findings(name: str, settings: ServerSettings) -> Iterator[Finding]:
    """Yields what `glideway doctor` shows for one sink. A bug in the sink is a failed check."""
    try:
        yield from SINKS.load(name).findings(name, _settings_for(name, settings))
    except Exception as error:
        yield Finding(name, "failed", f"internal error: {error!r}")


def _create(name: str, settings: ServerSettings) -> Sink | None:
    """Returns the sink, or None if it is not configured."""
    sink_class, own = SINKS.load(name), _settings_for(name, settings)
    try:
        return sink_class(own) if sink_class.is_configured(own) else None
    except GlidewayError:
        raise
    except Exception as error:
        raise ConfigError(
            f"cannot start the sink {name} ({error!r}); "
            f"fix or reinstall its package, or remove [{name}] from the settings"
        ) from None


def _settings_for(name: str, settings: ServerSettings) -> ServerSettings:
    """Returns the settings without other sinks' tables, which may be of the same class."""
    return replace(
        settings, tables={key: each for key, each in settings.tables.items() if key == name}
    )
