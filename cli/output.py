"""JSON, CSV and log output. Tables are apart, in tables.py, because rich is slow to import."""

import logging

import click
import msgspec

from glideway.common.text import printable


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def escape_formula(text: str) -> str:
    """Returns text that no spreadsheet runs as a formula, even if it splits at semicolons."""
    pieces = printable(text).split(";")
    return ";".join(f"'{p}" if p.lstrip(' "').startswith(tuple("=+-@")) else p for p in pieces)


def start_logging(*, quiet: bool = False) -> None:
    logging.basicConfig(
        level=logging.WARNING if quiet else logging.INFO,
        format="%(asctime)s %(levelname)s %(message)s",
        datefmt="%Y-%m-%dT%H:%M:%S%z",
    )
