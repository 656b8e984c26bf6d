"""Runs a scheduler's commands, with the site's overrides, so that none outlives its timeout."""

import contextlib
import os
import selectors
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import psutil

from glideway.common.errors import SchedulerError

# The remote shell may set variables from the user's profile, so they are unset on that host.
_UNSET_AND_RUN = 'unset _ $(env | sed -n -E "s/^(($0)[A-Za-z0-9_]*)=.*/\\1/p"); exec env "$@"'


def parse_command_line(value: object) -> tuple[str, ...]:
    """Returns a command's words, from a list or from text split as a shell would split it."""
    words = (
        value if isinstance(value, list) else shlex.split(value) if isinstance(value, str) else []
    )
    if not words or not all(isinstance(word, str) and "\0" not in word for word in words):
        raise ValueError('must be a command line, such as "ssh login1 squeue"')
    return tuple(words)


@dataclass(frozen=True)
class Overrides:
    """The site's replacements for scheduler commands: `commands` and `command_prefix`."""

    commands: Mapping[str, Sequence[str]] = field(default_factory=dict)
    prefix: Sequence[str] = ()  # for the commands without an override of their own

    def words(self, program: str) -> list[str]:
        """Returns the command line that runs `program` at this site."""
        return list(self.commands.get(program) or [*self.prefix, program])

    @property
    def ssh(self) -> list[str]:
        """The ssh command that reaches the scheduler's host, or [] if commands run locally."""
        prefixes = [list(self.prefix), *(list(words[:-1]) for words in self.commands.values())]
        return next(filter(is_ssh, prefixes), [])


def is_ssh(words: Sequence[str]) -> bool:
    return any(Path(word).name == "ssh" for word in words)


def over_ssh(
    words: Sequence[str], arguments: Sequence[str], env: Mapping[str, str], unset: Sequence[str]
) -> list[str]:
    """Returns the ssh command line that runs a program, the last of `words`, on the other host.

    ssh hands one line to a remote shell and passes no variables, so the arguments are quoted and
    the variables are set in that line.
    """
    *ssh, program = words
    remote = [*(f"{name}={value}" for name, value in env.items()), program, *arguments]
    start = ["sh", "-c", _UNSET_AND_RUN, "|".join(unset)] if unset else ["env"]
    return [*ssh, shlex.join([*start, *remote])]


MAX_OUTPUT_BYTES = 512 * 1024 * 1024
_POLL_SECONDS = 0.1
_SSH_FAILED = 255  # ssh's own exit code; the command may still have run


class CommandError(SchedulerError):
    """A command could not start, failed, or timed out.

    `code` is None if it gave no exit code, in which case its effect is unknown.
    """

    def __init__(
        self,
        program: str,
        problem: str,
        code: int | None = None,
        stderr: str = "",
        stdout: str = "",
    ):
        tail = " ".join(stderr.split())[-300:]
        super().__init__(f"{program} {problem}" + (f": {tail}" if tail else ""))
        self.code = code
        self.exited = code is not None  # stays true when ssh's own code is reset to None
        self.stderr = stderr
        self.stdout = stdout


@dataclass
class Exchange:
    """The record of one command and its output, for `glideway doctor`."""

    command: list[str]
    seconds: float = 0
    output: str = ""
    problem: str | None = None


class Runner:
    """Runs commands with a timeout. `timeout_setting` is the setting that a timeout error names."""

    def __init__(
        self,
        timeout: float,
        timeout_setting: str | None = "command_timeout",
        overrides: Overrides | None = None,
    ) -> None:
        self.timeout = timeout
        self.overrides = overrides or Overrides()
        self.transcript: list[Exchange] | None = None  # set it to [] to record the commands
        self._hint = f" (`{timeout_setting}`)" if timeout_setting else ""
        self._stopping = threading.Event()

    def stop(self) -> None:
        """Ends the running command and refuses later ones. Safe from any thread."""
        self._stopping.set()

    @property
    def stopping(self) -> bool:
        return self._stopping.is_set()

    def run(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        unset: tuple[str, ...] = (),
        inherit: Mapping[str, str] | None = None,
        name: str = "",
        stdin: str = "",
    ) -> str:
        """Returns the output, or raises CommandError. No shell reads the arguments.

        The command gets our variables, or else `inherit`, without those that begin with one of
        `unset`; then `env` is added. `name` stands for the command in errors. The site's
        overrides apply, unless the program is given by its full path.
        """
        program, *arguments = command
        words = [program] if Path(program).is_absolute() else self.overrides.words(program)
        env = {"LC_ALL": "C", **(env or {})}
        if remote := is_ssh(words[:-1]):
            exchange, env = Exchange(over_ssh(words, arguments, env, unset)), dict(os.environ)
        else:
            ours = os.environ if inherit is None else inherit
            env = {key: value for key, value in ours.items() if not key.startswith(unset)} | env
            exchange = Exchange([*words, *arguments])
        if self.transcript is not None:
            self.transcript.append(exchange)
        started = time.monotonic()
        try:
            exchange.output = self._run(exchange.command, env, name or Path(program).name, stdin)
        except CommandError as error:
            exchange.problem = str(error)
            if remote and error.code == _SSH_FAILED:
                error.code = None
            raise
        finally:
            exchange.seconds = time.monotonic() - started
        return exchange.output

    def _run(self, command: list[str], env: dict[str, str], name: str, stdin: str) -> str:
        if self.stopping:
            raise CommandError(name, "was not run: the client is stopping")
        try:
            with _input(stdin) as source:
                process = subprocess.Popen(
                    command,
                    env=env,
                    stdin=source,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    start_new_session=True,
                )
        except OSError as error:
            problem = f"could not be started ({error.strerror}); is it on the PATH?"
            raise CommandError(name, problem, 127) from None
        try:
            stdout, stderr = self._collect(process, name)
        except BaseException:
            _kill_group(process)
            raise
        finally:
            for pipe in filter(None, (process.stdout, process.stderr)):
                pipe.close()
        if code := process.returncode:
            problem = f"exited with code {code}" if code > 0 else f"was ended by signal {-code}"
            raise CommandError(name, problem, code if code > 0 else None, stderr, stdout)
        return stdout

    def _collect(self, process: subprocess.Popen[bytes], name: str) -> tuple[str, str]:
        assert process.stdout and process.stderr
        stdout, stderr = bytearray(), bytearray()
        deadline = time.monotonic() + self.timeout
        with selectors.DefaultSelector() as pipes:
            pipes.register(process.stdout, selectors.EVENT_READ, stdout)
            pipes.register(process.stderr, selectors.EVENT_READ, stderr)
            while True:
                # Wait for the end of stdout only: ssh's shared connection keeps stderr open.
                output_ended = process.stdout not in pipes.get_map()
                finished = output_ended and process.poll() is not None
                ready = pipes.select(0 if finished else 0.002 if output_ended else _POLL_SECONDS)
                if finished and not ready:
                    return stdout.decode(errors="replace"), stderr.decode(errors="replace")
                for key, _ in ready:
                    if chunk := os.read(key.fd, 1 << 16):
                        key.data.extend(chunk)
                    else:
                        pipes.unregister(key.fileobj)
                if self.stopping:
                    raise CommandError(name, "was ended: the client is stopping")
                if len(stdout) + len(stderr) > MAX_OUTPUT_BYTES:
                    raise CommandError(name, f"printed more than {MAX_OUTPUT_BYTES >> 20} MB")
                if time.monotonic() > deadline:
                    problem = f"gave no answer within {self.timeout:g} s{self._hint}"
                    raise CommandError(name, problem, None, stderr.decode(errors="replace"))


@contextlib.contextmanager
def _input(text: str) -> Iterator[IO[bytes] | int]:
    """Yields a command's standard input.

    It is a file and not a pipe, so that the command cannot read half a job script if we die.
    """
    if not text:
        yield subprocess.DEVNULL
        return
    with tempfile.TemporaryFile() as file:
        file.write(text.encode())
        file.seek(0)
        yield file


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    # A wrapper such as `timeout` or `setsid` moves its children out of our process group.
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
    with contextlib.suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in a dead mount
        process.wait(timeout=1)
