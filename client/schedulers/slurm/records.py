"""Reads what `scontrol --oneliner show` prints, and Slurm's lists. Bad text raises ValueError."""

import re
from collections.abc import Callable, Iterable
from itertools import product
from typing import TypeVar

from glideway.common.text import counted

T = TypeVar("T")
Record = dict[str, str]
_PAIR = re.compile(r"(?<!\S)(\w+)=(\S*)")
_UNSET = ("", "(null)", "N/A")


def split_records(output: str, first_key: str) -> list[str]:
    """Returns the text of each record. One may span lines, if an admin's comment does."""
    before, *records = re.split(f"^(?={first_key}=)", output, flags=re.MULTILINE)
    if not output.endswith("\n") or not (records or re.match(r"No \w+ in the system", before)):
        raise ValueError("the output is cut off")
    return records


def parse_record(text: str) -> Record:
    """Returns the values that are set. The first of a key counts, since comments come last."""
    first = dict(reversed(_PAIR.findall(text)))
    return {key: value for key, value in first.items() if value not in _UNSET}


def parse_each(
    texts: Iterable[str], parse: Callable[[str], T], noun: str, notes: list[str]
) -> list[T]:
    """Parses the records. Those that cannot be read are left out, with a note."""
    parsed, spoilt = [], 0
    for text in texts:
        try:
            parsed.append(parse(text))
        except (ValueError, KeyError):
            spoilt += 1
    if spoilt:
        notes.append(f"left out {counted(spoilt, noun)} that scontrol showed in an unknown form")
    return parsed


def names(text: str) -> list[str]:
    """Returns the members of a list such as "a,b"."""
    return [name for name in text.split(",") if name]


def numbers(text: str) -> list[str]:
    """Returns the members of a list such as "08-10,12", with their leading zeros."""
    members = []
    for part in text.split(","):
        first, _, last = part.partition("-")
        members += [str(n).zfill(len(first)) for n in range(int(first), int(last or first) + 1)]
    return members


def hosts(text: str) -> list[str]:
    """Returns the names in a host list such as "head,rack[1-2]n[01-04,09]"."""
    found: list[str] = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        pieces = re.split(r"[\[\]]", pattern)  # every second one was in brackets
        choices = [numbers(piece) if index % 2 else [piece] for index, piece in enumerate(pieces)]
        found += map("".join, product(*choices))
    return found
