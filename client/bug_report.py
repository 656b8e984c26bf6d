"""What `glideway doctor` ran and understood, and a copy without names for a bug report."""

import re
import shlex
from collections import Counter

from msgspec import Struct

from glideway.client.reader import Reader
from glideway.client.snapshot import Snapshot, State
from glideway.common import VERSION
from glideway.common.runner import Exchange
from glideway.common.text import counted

MAX_SAVED_CHARACTERS = 1 << 20  # of one command's output
_HEX = "[0-9a-fA-F]{1,4}"
_IPV4 = r"\d{1,3}(?:\.\d{1,3}){3}"
_IPV6 = rf"(?:{_HEX}:){{7}}{_HEX}|(?:{_HEX}:){{1,7}}:(?:{_HEX}(?::{_HEX}){{0,5}})?"
_WORD = re.compile(rf"(?:{_IPV6})(?!\w|\.\d)|[^\W\d_]\w*(?:-\w+)*|{_IPV4}")
_CALENDAR = "Mon Tue Wed Thu Fri Sat Sun Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec"
# How a command is run over ssh, and what the runner says when one fails.
_GENERIC_WORDS = """
    ssh sh env exec unset LC_ALL exited with code was ended by signal gave no answer within s
    command_timeout could not be started such file or directory permission denied is it on the PATH
"""
_SUMMARY_WORDS = "in node nodes usable with CPU CPUs and GPU GPUs starts no jobs"
# Units, the letters in a date, and the literals of JSON and XML.
_HARMLESS = re.compile(r"[kmgtp]i?b?|t\d\d|z|utc0?|true|false|null|xml|version|encoding|utf-8")


class Step(Struct):
    """One command that the adapter ran, and how it went."""

    command: str
    seconds: float
    lines: int
    problem: str | None


def steps(transcript: list[Exchange]) -> list[Step]:
    """Returns a summary of each command of a transcript."""
    return [
        Step(shlex.join(e.command), round(e.seconds, 2), len(e.output.splitlines()), e.problem)
        for e in transcript
    ]


def understood(snapshot: Snapshot) -> list[str]:
    """Returns the snapshot's jobs, nodes and closed partitions as lines for an admin to check."""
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
    """Returns the commands that ran and their output, with words that may be names replaced.

    Numbers, punctuation and the words of the adapter's `vocabulary` stay. Any other word may be a
    name, and becomes `name1`, `name2` and so on, the same each time.
    """
    adapter = reader.scheduler
    redactor = _Redactor(" ".join([adapter.vocabulary, *adapter.commands, *State, _GENERIC_WORDS]))
    lines = [f"# Glideway {VERSION} on {reader.scheduler_name}; names are replaced"]
    for each in reader.runner.transcript or []:
        parts = [
            f"\n$ {shlex.join(each.command)}",
            each.output[:MAX_SAVED_CHARACTERS],
            each.problem,
        ]
        lines += [redactor.redact(part) for part in parts if part]
    if snapshot:
        redactor.keep(_SUMMARY_WORDS)
        lines += ["\n# Understood", *map(redactor.redact, understood(snapshot))]
    return "\n".join(lines) + "\n"


class _Redactor:
    """Replaces addresses, and the words that it was not told to keep, with numbered aliases."""

    def __init__(self, words: str) -> None:
        self._exact = set(_CALENDAR.split())
        self._any_case: set[str] = set()
        self._aliases: dict[str, str] = {}
        self.keep(words)

    def keep(self, words: str) -> None:
        """A word in capitals is kept only in capitals: MAX is a column, but max may be a user."""
        for word in _WORD.findall(words):
            if word.isupper():
                self._exact.add(word)
            else:
                self._any_case.add(word.lower())

    def redact(self, text: str) -> str:
        return _WORD.sub(self._replace, text)

    def _replace(self, match: re.Match[str]) -> str:
        word, lower = match[0], match[0].lower()
        if word in self._exact or lower in self._any_case or _HARMLESS.fullmatch(lower):
            return word
        return self._aliases.setdefault(word, f"name{len(self._aliases) + 1}")
