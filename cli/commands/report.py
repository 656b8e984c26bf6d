"""`glideway report`: sends one machine report straight from a site."""

import socket
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import click

from glideway.cli import options
from glideway.client.reader import Reader
from glideway.client.settings import ClientSettings
from glideway.common.config.loader import load
from glideway.common.config.machine_reports import MachineReportSettings
from glideway.common.errors import ConfigError, GlidewayError, SinkError
from glideway.common.text import printable
from glideway.server.sinks.machine_reports import configured_services, kbase
from glideway.server.sinks.machine_reports.sink import LogService


@click.command()
@options.config
@options.scheduler
@options.site
@click.option("--logstash", metavar="HOST:PORT", help="Logstash's TCP input.")
@click.option("--opensearch", metavar="URL", help="OpenSearch or Elasticsearch.")
@click.option("--dry-run", is_flag=True, help="Print the lines, and send nothing.")
def report(
    config: Path | None,
    logstash: str | None,
    opensearch: str | None,
    dry_run: bool,
    **flags: object,
) -> None:
    """Send one machine and job report to Logstash or OpenSearch.

    It needs no server. It prints only what went wrong, so it suits a cron job.
    """
    settings = load(ClientSettings, config, flags)
    table = _with_flags(settings.machine_reports, logstash=logstash, opensearch=opensearch)
    services = [] if dry_run else [service(table) for service in configured_services(table)]
    if not services and not dry_run:
        raise ConfigError("nowhere to send; give --logstash, --opensearch or --dry-run")
    usage, notes = Reader(settings).read_usage(time.time())
    lines = kbase.lines(settings.site or socket.gethostname(), usage, usage.time, table)
    if dry_run:
        click.echo(b"".join(map(kbase.encode, lines)), nl=False)
    problems = [problem for service in services for problem in _send(service, lines)]
    if any(group.claimed is None for group in usage.groups.values()):
        problems.append("the machines could not be read, so their numbers are null")
    for note in notes:
        click.echo(f"Note: {printable(note)}", err=True)
    if problems:
        raise GlidewayError("; ".join(problems))


def _with_flags(table: MachineReportSettings | None, **flags: str | None) -> MachineReportSettings:
    """Returns the table [machine_reports], with the given flags applied."""
    given = load(MachineReportSettings, None, flags)
    changes = {name: getattr(given, name) for name, flag in flags.items() if flag}
    return replace(table or given, **changes)


def _send(service: LogService, lines: list[kbase.Line]) -> Iterator[str]:
    """Sends lines, and yields a problem instead of raising it, so other services are tried."""
    try:
        if refusals := service.send(lines):
            queues = ", ".join(repr(refusal.line["queue"]) for refusal in refusals)
            count = f"{len(refusals)} of {len(lines)} lines are not stored ({queues})"
            yield f"{refusals[0].cause}; {count}; fix the mapping, or choose another `index`"
    except SinkError as error:
        yield str(error)
