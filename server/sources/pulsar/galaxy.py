"""The Pulsar sites in Galaxy's job configuration, and the destinations that lead to them."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from glideway.common.config.pulsar import Broker, parse_broker
from glideway.common.errors import ConfigError
from glideway.common.messages.fields import MAX_NAME
from glideway.common.text import printable
from glideway.server.settings import Destination, ServerSettings
from glideway.server.sources.pulsar.job_conf import read_sections


@dataclass
class JobConf:
    """What the server uses of Galaxy's job configuration."""

    brokers: dict[str, Broker] = field(default_factory=dict)  # by the name of their queue's site
    managers: dict[str, dict[str, str]] = field(default_factory=dict)  # each queue's sites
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
    runners, destinations = read_sections(file)
    broker_of_runner = {}
    for name, runner in runners.items():
        if runner.get("amqp_url") and "pulsar" in f"{name} {runner.get('load')}".lower():
            try:
                broker_of_runner[name] = _add(conf, parse_broker(runner, "amqp_url", file.parent))
            except ValueError as error:
                conf.problems[name] = f"{file}: {error}"
    if not conf.brokers and not conf.problems:
        raise ConfigError(f"{file} has no Pulsar runner with an `amqp_url`")
    site_of_runner = _name_sites(conf, broker_of_runner)
    for name, destination in destinations.items():
        if site := site_of_runner.get(str(destination.get("runner"))):
            conf.sites[name] = site
    return conf


def _add(conf: JobConf, broker: Broker) -> Broker:
    """Adds a runner's broker and returns it. Runners on one virtual host share a queue."""
    first = conf.brokers.setdefault(broker.site, broker)
    if (first.address, first.virtual_host) != (broker.address, broker.virtual_host):
        problem = f"{broker} and {first} both give the site name {broker.site!r}"
        raise ValueError(f"{problem}; rename one of the virtual hosts")
    return broker


def _name_sites(conf: JobConf, brokers: dict[str, Broker]) -> dict[str, str]:
    """Returns each runner's site. Where a virtual host has several managers, each is a site."""
    sites, queue_of = {}, {queue: queue for queue in conf.brokers}
    for runner, broker in brokers.items():
        queue = site = broker.site
        others = (each for each in brokers.values() if each.site == queue)
        if broker.manager and any(each.manager != broker.manager for each in others):
            site = printable(f"{queue}-{broker.manager}")[:MAX_NAME]
        if queue_of.setdefault(site, queue) != queue:
            conf.problems[runner] = f"another runner also has the site {site!r}; rename the manager"
        else:
            sites[runner] = conf.managers.setdefault(queue, {})[broker.manager] = site
    return sites
