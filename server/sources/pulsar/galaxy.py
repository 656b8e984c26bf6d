"""The Pulsar sites in Galaxy's job_conf.yml, and the destinations that lead to them."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from glideway.common.config.pulsar import Broker, parse_broker, read_yaml
from glideway.common.errors import ConfigError
from glideway.server.settings import Destination, ServerSettings


@dataclass
class JobConf:
    """What the server uses of Galaxy's job_conf.yml."""

    brokers: dict[str, Broker] = field(default_factory=dict)  # by site
    problems: dict[str, str] = field(default_factory=dict)  # why a runner is left out, by its name
    sites: dict[str, str] = field(default_factory=dict)  # by Galaxy's destination id

    def with_destinations(self, settings: ServerSettings) -> ServerSettings:
        """The settings with Galaxy's destinations added. A site named in the settings wins."""
        destinations = dict(settings.destinations)
        for name, site in self.sites.items():
            given = destinations.get(name, Destination())
            destinations[name] = replace(given, site=given.site or site)
        return replace(settings, destinations=destinations)


def read_job_conf(file: Path | None) -> JobConf:
    """Reads the file, if any. Raises ConfigError if it is unreadable or has no Pulsar runner."""
    conf = JobConf()
    if file is None:
        return conf
    content, site_of_runner = read_yaml(file), {}
    for name, runner in _entries(content.get("runners")).items():
        if runner.get("amqp_url") and "pulsar" in f"{name} {runner.get('load')}".lower():
            try:
                site_of_runner[name] = _add(conf, parse_broker(runner, "amqp_url", file.parent))
            except ValueError as error:
                conf.problems[name] = f"{file}: {error}"
    if not conf.brokers and not conf.problems:
        raise ConfigError(f"{file} has no Pulsar runner with an `amqp_url` under `runners`")
    execution = content.get("execution")
    environments = execution.get("environments") if isinstance(execution, dict) else None
    for name, environment in _entries(environments).items():
        if site := site_of_runner.get(str(environment.get("runner"))):
            conf.sites[name] = site
    return conf


def _add(conf: JobConf, broker: Broker) -> str:
    """Adds a runner's broker and returns its site. Runners on one virtual host share a queue."""
    first = conf.brokers.setdefault(broker.site, broker)
    if (first.address, first.virtual_host) != (broker.address, broker.virtual_host):
        problem = f"{broker} and {first} both give the site name {broker.site!r}"
        raise ValueError(f"{problem}; rename one of the virtual hosts")
    return broker.site


def _entries(section: object) -> dict[str, dict[Any, Any]]:
    """A section's entries by id. Galaxy takes a mapping, or a list of entries with an `id`."""
    if isinstance(section, list):
        return {
            str(each["id"]): each for each in section if isinstance(each, dict) and "id" in each
        }
    pairs = section.items() if isinstance(section, dict) else ()
    return {str(name): each for name, each in pairs if isinstance(each, dict)}
