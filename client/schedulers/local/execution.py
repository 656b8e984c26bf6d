"""Runs a job of the local queue: its files, its processes, and the lock that shows it is alive.

No process id is stored, since it could be reused. A job's processes carry its token instead.
"""

import contextlib
import fcntl
import os
import subprocess
from collections.abc import Collection
from pathlib import Path
from typing import BinaryIO

import psutil

from glideway.client.schedulers.local.model import JobSpec, LocalJob

MAX_OUTPUT_BYTES = 16 * 1024 * 1024
TOKEN_VARIABLE = "GLIDEWAY_LOCAL_TOKEN"

# Each job runs under this shell, which outlives a killed dispatcher. The shell's output is the
# exit file: it holds that file's lock while the job runs, and then writes the exit code there.
_WRAPPER = ["/bin/sh", "-c", 'trap : HUP INT TERM; (exec "$@") >&2; echo $?']


def try_lock(file: Path) -> BinaryIO | None:
    """Returns the file, open and locked, or None if another process has the lock.

    The lock lasts until every process that shares the open file has closed it, or died.
    """
    stream = file.open("ab")
    try:
        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        stream.close()
        if isinstance(error, BlockingIOError):
            return None
        raise
    return stream


def is_locked(file: Path) -> bool:
    lock = try_lock(file)
    if lock:
        lock.close()
    return lock is None


class JobFiles:
    """The paths of one job's script, output and exit code."""

    def __init__(self, queue_folder: Path, job_id: int) -> None:
        self.folder = queue_folder / "jobs"
        self.output = self.folder / f"{job_id}.out"
        self.script = self.folder / f"{job_id}.script"
        self.exit = self.folder / f"{job_id}.exit"  # locked while the job runs

    def read_exit(self) -> tuple[int, float] | None:
        """Returns the exit code and the time of the end, if the job left them."""
        try:
            return int(self.exit.read_bytes()), self.exit.stat().st_mtime
        except (FileNotFoundError, ValueError):
            return None

    def trim_output(self) -> int:
        """Keeps the end of an output that has grown too long. Returns its size."""
        with contextlib.suppress(OSError):  # the user may have removed it
            if self.output.stat().st_size > MAX_OUTPUT_BYTES:
                with self.output.open("r+b") as stream:
                    stream.seek(-MAX_OUTPUT_BYTES // 2, os.SEEK_END)
                    tail = stream.read(MAX_OUTPUT_BYTES // 2)
                    stream.seek(0)
                    stream.write(b"[glideway: earlier output was dropped]\n" + tail)
                    stream.truncate()
            return self.output.stat().st_size
        return 0

    def remove(self, *, keep_output: bool = False) -> None:
        for file in (self.script, self.exit) if keep_output else (self.script, self.output):
            file.unlink(missing_ok=True)


def start(job: LocalJob, spec: JobSpec, files: JobFiles) -> subprocess.Popen[bytes] | None:
    """Starts the job, and returns its wrapper shell.

    Returns None if it could not be started. It then looks like a job that ran and failed.
    """
    files.folder.mkdir(mode=0o700, exist_ok=True)
    for leftover in (files.exit, files.output):  # ids repeat after the database is replaced
        leftover.unlink(missing_ok=True)
    exit_file = try_lock(files.exit)
    assert exit_file
    with exit_file, files.output.open("ab") as output:
        marks = {TOKEN_VARIABLE: job.token, "GLIDEWAY_LOCAL_JOB_ID": str(job.id)}
        try:
            return subprocess.Popen(
                [*_WRAPPER, _wrapper_name(job.token), *_command(spec, files)],
                cwd=spec.folder,
                env=spec.environment | marks,
                stdin=subprocess.DEVNULL,
                stdout=exit_file,
                stderr=output,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            output.write(os.fsencode(f"glideway: the job could not be started: {error}\n"))
            exit_file.write(b"126\n")
            return None


def send_signal(token: str, number: int, wrapper: subprocess.Popen[bytes] | None) -> None:
    """Signals the processes that carry the token, all in their sessions, and their descendants.

    `wrapper` must not have been waited for: until then its id cannot be reused.
    """
    everyone = list(psutil.process_iter())
    found = {process for process in everyone if _has_token(process, token)}
    sessions = {_session(process) for process in found} | {wrapper.pid if wrapper else None}
    found |= _in_sessions(everyone, sessions)
    for process in list(found):
        with contextlib.suppress(psutil.Error):
            found.update(process.children(recursive=True))
    for process in found:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)  # psutil checks that it is still the same process


def _command(spec: JobSpec, files: JobFiles) -> list[str]:
    if not spec.script:
        return list(spec.command)
    files.script.write_bytes(os.fsencode(spec.script))
    files.script.chmod(0o700)
    return [str(files.script), *spec.command]


def _wrapper_name(token: str) -> str:
    return f"glideway-job-{token}"


def _has_token(process: psutil.Process, token: str) -> bool:
    try:
        # macOS may hide the environment of its own programs, such as the wrapper's shell.
        is_wrapper = process.cmdline()[1:4] == [*_WRAPPER[1:], _wrapper_name(token)]
        return is_wrapper or process.environ().get(TOKEN_VARIABLE) == token
    except (psutil.Error, OSError):
        return False


def _in_sessions(
    processes: list[psutil.Process], sessions: Collection[int | None]
) -> set[psutil.Process]:
    return {p for p in processes if (session := _session(p)) and session in sessions}


def _session(process: psutil.Process) -> int | None:
    try:
        return os.getsid(process.pid)
    except OSError:
        return None
