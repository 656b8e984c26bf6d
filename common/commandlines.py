"""How a site's `commands` and `command_prefix` change the commands that an adapter builds."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

# The remote shell may have read the user's profile, so the variables are withheld there.
_UNSET_AND_RUN = 'unset _ $(env | sed -n -E "s/^(($0)[A-Za-z0-9_]*)=.*/\\1/p"); exec env "$@"'


def parse_command_line(value: object) -> tuple[str, ...]:
    """Words as a shell would split them. No shell runs them."""
    words = (
        value if isinstance(value, list) else shlex.split(value) if isinstance(value, str) else []
    )
    if not words or not all(isinstance(word, str) and "\0" not in word for word in words):
        raise ValueError('must be a command line, such as "ssh login1 squeue"')
    return tuple(words)


@dataclass(frozen=True)
class Overrides:
    commands: Mapping[str, Sequence[str]] = field(default_factory=dict)
    prefix: Sequence[str] = ()  # for the commands without an override of their own

    def words(self, program: str) -> list[str]:
        return list(self.commands.get(program) or [*self.prefix, program])

    @property
    def ssh(self) -> list[str]:
        """The way to the scheduler's host, if that is another."""
        ways = [list(self.prefix), *(list(words[:-1]) for words in self.commands.values())]
        return next(filter(is_ssh, ways), [])


def is_ssh(words: Sequence[str]) -> bool:
    return any(Path(word).name == "ssh" for word in words)


def over_ssh(
    words: Sequence[str], arguments: Sequence[str], env: Mapping[str, str], unset: Sequence[str]
) -> list[str]:
    """ssh hands one line to a shell, and passes no variables. The last word is the program."""
    *way, program = words
    remote = [*(f"{name}={value}" for name, value in env.items()), program, *arguments]
    start = ["sh", "-c", _UNSET_AND_RUN, "|".join(unset)] if unset else ["env"]
    return [*way, shlex.join([*start, *remote])]
