"""`glideway usage` and `glideway resend`."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import cast, get_args

import click
import msgspec
from msgspec.structs import replace
from rich.console import Group

from glideway.cli import options, output, tables
from glideway.cli.usage import formats
from glideway.cli.usage.auditor import as_auditor
from glideway.cli.usage.sources import ServerSource, SiteSource, site_source
from glideway.client.delivery import spool
from glideway.client.delivery.site_records import KEPT_DAYS
from glideway.client.settings import ClientSettings
from glideway.client.sites.split import load_sites, split
from glideway.common.config.loader import load, suggest
from glideway.common.config.times import time_flag
from glideway.common.errors import ConfigError
from glideway.common.messages.names import check_name
from glideway.common.messages.usage import Grouping, RecordsQuery, UsageQuery
from glideway.common.text import format_time, printable, some_of
from glideway.common.usage.queries import groupings
from glideway.common.usage.wording import as_csv

Source = ServerSource | SiteSource


def _parse_groupings(text: str) -> list[Grouping]:
    names = [name.strip().lower() for name in text.split(",")]
    for name in names:
        if name not in get_args(Grouping):
            raise ValueError(f"cannot group by {name!r}; {suggest(name, get_args(Grouping))}")
    return cast(list[Grouping], names)


@click.command()
@click.option(
    "--from",
    "since",
    type=time_flag,
    metavar="TIME",
    help="The start of the period.  [default: the first record]",
)
@click.option(
    "--until",
    type=time_flag,
    metavar="TIME",
    help="Its end, which is not a part of it.  [default: now]",
)
@click.option(
    "--by",
    type=_parse_groupings,
    multiple=True,
    metavar="KEY",
    help="site, kind, group, user, day or month; or several, with commas.  [default: site]",
)
@click.option("--site", type=check_name, metavar="NAME", help="Count only this site.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["table", "csv", "json", "auditor"], case_sensitive=False),
    default="table",
    show_default=True,
    help="The output format. `auditor` lists each glidein that ended in the period.",
)
@options.as_json
@click.option("--local", is_flag=True, help="Read this site's own records, without the server.")
@options.state_dir
@options.calls_server
def usage(
    since: float | None,
    until: float | None,
    by: tuple[list[Grouping], ...],
    site: str | None,
    form: str,
    as_json: bool,
    local: bool,
    config: Path | None,
    **flags: object,
) -> None:
    """Show the hours that glideins were charged, and delivered.

    It asks the server. With --local or --state-dir, or if --config is the file of a site with
    glideins and there is no --server, it reads that site's own records, and those of its gateway
    sites.

    A TIME is "2027", "2027-01", "2027-01-31", "2027-01-31 08:00", "today", "-7d", or seconds since
    1970. It is in UTC unless it has an offset, and days and months are always in UTC. So January is
    --from 2027-01 --until 2027-02.
    """
    form = "json" if as_json and form != "auditor" else form
    keys = list(dict.fromkeys(key for each in by for key in each))
    if keys and form == "auditor":
        raise click.UsageError("AUDITOR's records are of single glideins; leave out --by")
    _check_period(since or 0, until)
    query = UsageQuery(since or 0, until, keys, site)
    settings = load(ClientSettings, config, flags)
    own = settings.glideins and not flags["server"]
    sites = split(settings).named(None) if own or local or flags["state_dir"] else []
    named = [each for each in sites if site in (None, each.site)]
    if local or flags["state_dir"]:
        if flags["server"]:
            raise click.UsageError("--local and --state-dir need no server; leave out --server")
        local = True
    elif own:
        local = bool(named)
    server = nullcontext(ServerSource(config, flags))
    with site_source(named or sites) if local else server as source:
        if isinstance(source, SiteSource) and site not in (None, *source.silences):
            raise ConfigError(f"the records here are of `{source.site}`, not of `{site}`")
        notes = _print_records(source, query) if form == "auditor" else _print(source, query, form)
    for note in dict.fromkeys(notes):
        click.echo(f"Note: {printable(note)}", err=True)


def _check_period(since: float, until: float | None) -> None:
    if until is None and since > time.time():
        raise click.UsageError(f"--from is {format_time(since)}, which is in the future")
    if until is not None and until <= since:
        raise click.UsageError(
            f"the period from {format_time(since)} until {format_time(until)} is empty; it ends "
            "where --until begins, so one day is --from 2027-01-30 --until 2027-01-31"
        )


def _print(source: Source, query: UsageQuery, form: str) -> list[str]:
    """Prints the hours, and returns the notes on them."""
    found, by = source.usage(query), groupings(query)
    if form == "json":
        output.print_json(found)
    elif form == "csv":
        click.echo(as_csv(found, by).encode(), nl=False)  # UTF-8 in any locale
    else:
        own = isinstance(source, SiteSource) and f"{source.site}, by its own records"
        tables.show(Group(*formats.view(found, by, own or query.site)))
    return found.notes


def _print_records(source: Source, query: UsageQuery) -> list[str]:
    """Prints a JSON array with an AUDITOR record on each line, and returns the notes on them."""
    notes: list[str] = []

    def lines() -> Iterator[bytes]:
        asked: RecordsQuery | None = RecordsQuery(query.since, query.until, query.site)
        while asked:
            page = source.records(asked)
            notes.extend(page.notes)
            for each in page.records:
                if each.record.started is not None:
                    yield msgspec.json.encode(as_auditor(each.site, each.record))
            asked = page.next and replace(asked, until=page.until, after=page.next)

    count = 0
    for count, line in enumerate(lines(), 1):
        click.echo((b"[\n" if count == 1 else b",\n") + line, nl=False)
    click.echo(b"\n]" if count else b"[]")
    return notes


@click.command()
@options.config
@options.site
@options.state_dir
def resend(config: Path | None, **flags: object) -> None:
    """Send this site's glidein records to the server again.

    Use it after the server was restored from a backup. The server counts no glidein twice.
    """
    sites, chosen = load_sites(config, flags)
    settings = sites.client
    if not settings.sends_records:
        raise ConfigError('with `pulsar_config` or transport = "none", no records are sent')
    # A dropped site comes back to deliver them, and its token may be gone.
    dropped = [site.required_site() for site in sites.former if site in chosen]
    for site in spool.with_spools(chosen if flags["site"] else sites.all):
        spool.ask_to_resend(site.state_dir)
    click.echo(
        f"In its next cycle, the client of {settings.state_dir} sends the records of the last "
        f"{KEPT_DAYS} days again."
    )
    if dropped and flags["site"]:
        click.echo("The site was dropped; put its token back, and send a running client SIGHUP.")
    elif dropped:
        click.echo(f"It has dropped {some_of(dropped)}; for such a site, run this with --site.")
