"""What `glideway doctor` ran and understood, and a copy of that without names for a bug report."""

import ast
import inspect
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from glideway.client.monitoring.reader import Reader
from glideway.client.snapshot import Snapshot, State
from glideway.common import VERSION
from glideway.common.runner import Exchange
from glideway.common.text import counted

MAX_SAVED_CHARACTERS = 1 << 20  # of one command's output
_HEX = "[0-9a-fA-F]{1,4}"
_IPV4 = r"\d{1,3}(?:\.\d{1,3}){3}"
_IPV6 = rf"(?:{_HEX}:){{7}}{_HEX}|(?:{_HEX}:){{1,7}}:(?:{_HEX}(?::{_HEX}){{0,5}})?"
_WORD = re.compile(rf"(?:{_IPV6})(?!\w|\.\d)|[^\W\d_]\w*(?:-\w+)*|{_IPV4}")
_CALENDAR = "mon tue wed thu fri sat sun jan feb mar apr may jun jul aug sep oct nov dec"
_HARMLESS = re.compile(r"[kmgtp]i?b?|t\d\d|z|utc0?|true|false|null|xml|version|encoding|utf-8")


class Step(Struct):
    command: str
    seconds: float
    lines: int
    problem: str | None


def steps(transcript: list[Exchange]) -> list[Step]:
    return [
        Step(shlex.join(e.command), round(e.seconds, 2), len(e.output.splitlines()), e.problem)
        for e in transcript
    ]


def understood(snapshot: Snapshot) -> list[str]:
    tasks: Counter[tuple[str, str]] = Counter()
    for job in snapshot.jobs:
        tasks[",".join(job.partitions), job.state] += job.count
    lines = [f"{count} {state} in {where}" for (where, state), count in sorted(tasks.items())]
    if (nodes := snapshot.nodes) is not None:
        cpus, gpus = sum(n.total.cpus for n in nodes), sum(n.total.gpus for n in nodes)
        usable = sum(node.usable for node in nodes)
        amounts = f"{counted(cpus, 'CPU')} and {counted(gpus, 'GPU')}"
        lines.append(f"{counted(len(nodes), 'node')}, {usable} usable, with {amounts}")
    return lines + [f"{name} starts no jobs" for name, up in snapshot.partitions.items() if not up]


def bug_report(reader: Reader, snapshot: Snapshot | None) -> str:
    """Keeps numbers, punctuation and the words of the adapter's own source. Any other word may be
    a name, and becomes `name1`, `name2` and so on, the same each time."""
    known = _vocabulary(type(reader.scheduler)) | {*_CALENDAR.split(), *State}
    aliases: dict[str, str] = {}

    def alias(match: re.Match[str]) -> str:
        word = match[0]
        if word.lower() in known or _HARMLESS.fullmatch(word.lower()):
            return word
        return aliases.setdefault(word, f"name{len(aliases) + 1}")

    lines = [f"# Glideway {VERSION} on {reader.scheduler_name}; names are replaced"]
    for each in reader.runner.transcript or []:
        parts = [
            f"\n$ {shlex.join(each.command)}",
            each.output[:MAX_SAVED_CHARACTERS],
            each.problem,
        ]
        lines += [_WORD.sub(alias, part) for part in parts if part]
    if snapshot:
        known |= {"in", "nodes", "usable", "with", "cpus", "and", "gpus", "starts", "no", "jobs"}
        lines += ["\n# Understood", *(_WORD.sub(alias, line) for line in understood(snapshot))]
    return "\n".join(lines) + "\n"


def _vocabulary(adapter: type) -> set[str]:
    """What it looks for in a scheduler's output."""
    words: set[str] = set()
    for cls in adapter.__mro__[:-2]:  # without ABC and object
        file = Path(inspect.getfile(cls))
        in_own_package = file.parent.name != "schedulers" and cls.__module__.startswith("glideway")
        for source in file.parent.glob("*.py") if in_own_package else [file]:
            text = " ".join(_constants_and_fields(ast.parse(source.read_bytes())))
            words.update(_WORD.findall(text.lower()))
    return words


def _constants_and_fields(module: ast.Module) -> Iterator[str]:
    """Not docstrings or variables, whose words may well be someone's name."""
    docstrings = {node.value for node in ast.walk(module) if isinstance(node, ast.Expr)}
    for node in ast.walk(module):
        match node:
            case ast.Constant(value=str(text)) if node not in docstrings:
                yield text
            case ast.AnnAssign(target=ast.Name(id=field)):
                yield from (field, field.replace("_", ""))  # the second for camelCase
