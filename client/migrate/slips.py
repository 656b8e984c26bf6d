"""Finds slips in a pyglidein file: text that reads well to a person, but not to a program."""

import re
import unicodedata
from collections.abc import Iterator

_DIRECTIVE = re.compile(r"#\s*(?:SBATCH|PBS|BSUB|\$)\s*[-\u2010-\u2015]", re.I)
_TYPESET = re.compile("[\u2010-\u2015\u2212\u2018-\u201f\ufffd]")
_PLACEHOLDER = re.compile(r"\{\{[^{}]*\}\}|(?<![\w<])<[A-Za-z][\w -]*\w>|(?i:change[_-]?me)")


def with_plain_spaces(text: str) -> tuple[str, list[str]]:
    """Returns the text with odd spaces made plain and invisible marks removed, and their names."""
    plain = {"Zs": " ", "Cf": ""}
    odd = {
        ord(c): plain[kind] for c in set(text) - {" "} if (kind := unicodedata.category(c)) in plain
    }
    return text.translate(odd), sorted(_name(chr(code)) for code in odd)


def slips_in_line(line: str) -> Iterator[str]:
    """Yields what cannot be meant in a line of any value, with the fix, and quotes nothing."""
    if line.startswith("#") and not _DIRECTIVE.match(line):
        return  # a comment
    if mark := _TYPESET.search(line):
        yield f"has the character {_name(mark[0])}, as from a word processor; type it again"
    if _PLACEHOLDER.search(line):
        yield "seems to have a placeholder; fill it in"
    if line.startswith("#") and re.search(r"\\n\s*#", line):
        yield "has \\n outside of quotes, where it starts no new line; split the line"


def slip_in_command(line: str, prefix: str) -> str | None:
    """Says why a line that looks like a directive is not one. `prefix` begins a directive."""
    if line.startswith(prefix):
        return "a directive follows a command, so it has no effect; move it to `directives`"
    if _DIRECTIVE.match(line):
        return (
            f"a line looks like a directive, but has no effect, as it does not begin with {prefix}"
        )
    return None


def _name(character: str) -> str:
    return unicodedata.name(character, f"U+{ord(character):04X}")
