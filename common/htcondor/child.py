"""Runs HTCondor's bindings in a child process, which can be ended if they hang.

The parent calls `ask`, and the child's `main` calls `serve`. Requests and answers are JSON.
"""

import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec

from glideway.common.errors import SchedulerError
from glideway.common.runner import Runner

T = TypeVar("T")


def module_command(module: str) -> tuple[str, ...]:
    """The command that runs a module, without the working folder on its import path."""
    return sys.executable, "-P", "-m", module


def ask(
    runner: Runner,
    command: Sequence[str],
    request: msgspec.Struct,
    answer_type: type[T],
    *,
    name: str,
    as_argument: bool = False,
    unset: tuple[str, ...] = (),
) -> T:
    """Runs a child and returns its answer, or raises a SchedulerError that begins with `name`.

    The request goes to the child's input or, with `as_argument`, on its command line, where
    `glideway doctor` shows it. `unset` names the variables that the child must not inherit.
    """
    encoded = msgspec.json.encode(request).decode()
    output = runner.run(
        [*command, encoded] if as_argument else command,
        unset=unset,
        name=name,
        stdin="" if as_argument else encoded,
    )
    try:
        return msgspec.json.decode(output, type=answer_type)
    except msgspec.DecodeError as error:
        raise SchedulerError(f"{name} gave a cut-off or garbled answer ({error})") from None


def serve(request_type: type[T], handle: Callable[[T], object]) -> None:
    """Answers the parent's request. On a SchedulerError it prints the cause and exits with 1."""
    encoded = sys.argv[1] if sys.argv[1:] else sys.stdin.buffer.read()
    try:
        answer = handle(msgspec.json.decode(encoded, type=request_type))
    except SchedulerError as error:
        sys.exit(str(error))
    sys.stdout.buffer.write(msgspec.json.encode(answer))
