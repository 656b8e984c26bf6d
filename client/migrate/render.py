"""Prints a migration as TOML, and its notes as lines of text."""

import textwrap

import tomlkit
from tomlkit.items import Table as TomlTable

from glideway.client.migrate.convert import Migration, SettingsDict
from glideway.client.migrate.source import Note
from glideway.common.text import printable

_TO_FILL_IN = {"server", "token_file", "collector", "pool_token_file", "start_script"}
_ONE_A_LINE = {"size_directives", "directives", "setup"}


def note_lines(notes: list[Note]) -> list[str]:
    """The notes as lines. Keys that have the same note share one line."""
    keys: dict[tuple[str, bool], list[str]] = {}
    for note in notes:
        keys.setdefault((note.text, note.todo), []).append(note.key)
    return [printable(str(Note(", ".join(names), *said))) for said, names in keys.items()]


def as_toml(migration: Migration) -> str:
    """The new settings file, with the notes as comments at its top."""
    lines = ["Migrated from pyglidein. Resolve each TODO before the first start.", ""]
    for line in note_lines(migration.notes):
        lines += textwrap.wrap(line, 98, subsequent_indent="    ", break_on_hyphens=False)
    header = "".join(f"# {line}".rstrip() + "\n" for line in lines)
    return f"{header}\n{tomlkit.dumps(_fill(tomlkit.table(), migration.settings))}"


def _fill(table: TomlTable, values: SettingsDict) -> TomlTable:
    for key, value in values.items():
        if isinstance(value, dict):
            table[key] = _fill(tomlkit.table(), value)
        elif isinstance(value, list):
            array = tomlkit.array()
            array.extend(value)
            table[key] = array.multiline(key in _ONE_A_LINE)
        else:
            table[key] = tomlkit.item(value).comment("TODO") if key in _TO_FILL_IN else value
    return table
