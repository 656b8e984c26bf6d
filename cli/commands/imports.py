"""`glideway import`."""

import secrets
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
import msgspec

from glideway.cli import options, output
from glideway.cli.remote import ask_patiently
from glideway.common.errors import ConfigError
from glideway.common.messages.calls import MAX_MESSAGE_BYTES
from glideway.common.messages.statistics import (
    MAX_ROWS_PER_CALL,
    ImportedRow,
    QueueImport,
    TimesImport,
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
    """Import a query's output, with an admin's token. It replaces the last of that query.

    FILE (- is standard input) is a table, CSV or TSV from one of:

    \b
      gxadmin query destination-queue-run-time [--seconds]
      gxadmin query queue --by destination
    """
    reading, age = _read(file)
    if reading.times is not None:
        query, count = "destination-queue-run-time", len(reading.times)
        for part in parts(reading.times):
            ask_patiently(config, flags, "import_times", part, bool)
    else:
        query, count = "queue --by destination", len(reading.queues or [])
        ask_patiently(config, flags, "import_queue", QueueImport(reading.queues or [], age), object)
    if as_json:
        output.print_json({"query": query, "rows": count, "notes": reading.notes})
    else:
        what = "destination" if reading.times is None else "row"
        click.echo(f"Imported {counted(count, what)} of `{query}`.")
        for note in reading.notes:
            click.echo(f"Note: {note}", err=True)


def parts(rows: Sequence[ImportedRow]) -> Iterator[TimesImport]:
    """Each fits in a message, also where JSON spells its text out in escapes."""
    part, size = TimesImport(secrets.token_hex(8), 0, len(rows), []), 0
    for offset, row in enumerate(rows):
        if len(part.rows) == MAX_ROWS_PER_CALL or size > MAX_MESSAGE_BYTES // 4:
            yield part
            part, size = TimesImport(part.id, offset, len(rows), []), 0
        part.rows.append(row)
        size += len(msgspec.json.encode(row))
    yield part


def _read(file: Path) -> tuple[reader.Reading, float]:
    """With the age of the file."""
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
