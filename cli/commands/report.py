"""`glideway report`."""

import socket
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import click

from glideway.cli import options
from glideway.client.monitoring.reader import Reader
from glideway.client.settings import ClientSettings
from glideway.common.config.loader import load
from glideway.common.config.machine_reports import MachineReportSettings
from glideway.common.errors import ConfigError, GlidewayError, SinkError
from glideway.common.text import printable
from glideway.server.sinks import SENDERS
from glideway.server.sinks.machine_reports import kbase
from glideway.server.sinks.machine_reports.sink import Sender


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

    Needs no server. Made for cron: it prints only what went wrong.
    """
    settings = load(ClientSettings, config, flags)
    table = _with_flags(settings.machine_reports, logstash=logstash, opensearch=opensearch)
    senders = [] if dry_run else [kind(table) for kind in SENDERS if kind.is_configured(table)]
    if not senders and not dry_run:
        raise ConfigError("nowhere to send; give --logstash, --opensearch or --dry-run")
    usage, notes = Reader(settings).read_usage(time.time())
    lines = kbase.lines(settings.site or socket.gethostname(), usage, usage.time, table)
    if dry_run:
        click.echo(b"".join(map(kbase.encode, lines)), nl=False)
    problems = [problem for sender in senders for problem in _send(sender, lines)]
    if any(group.claimed is None for group in usage.groups.values()):
        problems.append("the machines could not be read, so their numbers are null")
    for note in notes:
        click.echo(f"Note: {printable(note)}", err=True)
    if problems:
        raise GlidewayError("; ".join(problems))


def _with_flags(table: MachineReportSettings | None, **flags: str | None) -> MachineReportSettings:
    given = load(MachineReportSettings, None, flags)
    changes = {name: getattr(given, name) for name, flag in flags.items() if flag}
    return replace(table or given, **changes)


def _send(sender: Sender, lines: list[kbase.Line]) -> Iterator[str]:
    """Yields the problems, so that one service's fault does not keep the lines from another."""
    try:
        if refusals := sender.send(lines):
            queues = ", ".join(repr(refusal.line["queue"]) for refusal in refusals)
            count = f"{len(refusals)} of {len(lines)} lines are not stored ({queues})"
            yield f"{refusals[0].cause}; {count}; mend the mapping, or choose another `index`"
    except SinkError as error:
        yield str(error)
