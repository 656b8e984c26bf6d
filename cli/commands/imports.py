"""`glideway import`."""

import sys
import time
from pathlib import Path

import click

from glideway.cli import options, output
from glideway.cli.remote import ask_patiently
from glideway.common.errors import ConfigError
from glideway.common.messages.statistics import (
    QueueImport,
    split_import,
)
from glideway.common.text import counted
from glideway.server.statistics import gxadmin as reader
from glideway.server.statistics import table_parser


@click.group("import")
def imports() -> None:
    """Give the server statistics from another tool."""


@imports.command()
@click.argument("file", type=click.Path(path_type=Path, readable=False, allow_dash=True))
@options.calls_server
@options.as_json
def gxadmin(file: Path, config: Path | None, as_json: bool, **flags: object) -> None:
    """Import the output of a gxadmin query.

    It replaces the previous import of the same query, and needs an admin's token. FILE, or - for
    standard input, is a table, CSV or TSV from one of:

    \b
      gxadmin query destination-queue-run-time [--seconds]
      gxadmin query queue --by destination
    """
    parsed, age = _read(file)
    if parsed.times is not None:
        query, count = "destination-queue-run-time", len(parsed.times)
        for part in split_import(parsed.times):
            ask_patiently(config, flags, "import_times", part, bool)
    else:
        query, count = "queue --by destination", len(parsed.queues or [])
        ask_patiently(config, flags, "import_queue", QueueImport(parsed.queues or [], age), object)
    if as_json:
        output.print_json({"query": query, "rows": count, "notes": parsed.notes})
    else:
        what = "destination" if parsed.times is None else "row"
        click.echo(f"Imported {counted(count, what)} of `{query}`.")
        for note in parsed.notes:
            click.echo(f"Note: {note}", err=True)


def _read(file: Path) -> tuple[reader.QueryOutput, float]:
    """Returns the file's rows, and its age in seconds."""
    piped = str(file) == "-"
    name = "standard input" if piped else file
    try:
        with sys.stdin.buffer if piped else file.open("rb") as stream:
            age = 0 if piped else max(0, time.time() - file.stat().st_mtime)
            return reader.read(stream.read(table_parser.MAX_BYTES + 1)), age
    except OSError as error:
        raise ConfigError(f"cannot read {name}: {error.strerror}") from None
    except ConfigError as error:
        raise ConfigError(f"nothing was imported from {name}: {error}") from None
