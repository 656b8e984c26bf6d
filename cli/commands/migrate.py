"""`glideway migrate`."""

from pathlib import Path

import click

from glideway.cli import options, output
from glideway.client.migrate import convert, render


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@options.as_json
def migrate(file: Path, as_json: bool) -> None:
    """Print a pyglidein site file as Glideway's settings.

    Comments in the output list what is left to do and each key that was not carried over. The
    same notes go to standard error. Changes nothing, and contacts no server.
    """
    migration = convert.migrate(file)
    toml = render.as_toml(migration)
    if as_json:
        output.print_json({"toml": toml, "settings": migration.settings, "notes": migration.notes})
        return
    click.echo(toml.encode(), nl=False)  # TOML is UTF-8 in any locale
    for line in render.note_lines(migration.notes):
        click.echo(line, err=True)
