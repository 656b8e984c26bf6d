"""Starts a job's processes and finds them again.

No process id is stored, since it could be reused. A job's processes carry its token instead.
"""

import contextlib
import os
import subprocess
from collections.abc import Collection

import psutil

from glideway.client.schedulers.local.files import JobFiles, try_lock
from glideway.client.schedulers.local.model import JobSpec, LocalJob

TOKEN_VARIABLE = "GLIDEWAY_LOCAL_TOKEN"

# This shell outlives a killed dispatcher. Its output is the exit file, whose lock it holds.
_KEEPER = ["/bin/sh", "-c", 'trap : HUP INT TERM; (exec "$@") >&2; echo $?']


def start(job: LocalJob, spec: JobSpec, files: JobFiles) -> subprocess.Popen[bytes] | None:
    """None if it could not be started. It then looks like a job that ran and failed."""
    files.folder.mkdir(mode=0o700, exist_ok=True)
    for leftover in (files.exit, files.output):  # of a database that was moved away
        leftover.unlink(missing_ok=True)
    exit_file = try_lock(files.exit)
    assert exit_file
    with exit_file, files.output.open("ab") as output:
        marks = {TOKEN_VARIABLE: job.token, "GLIDEWAY_LOCAL_JOB_ID": str(job.id)}
        try:
            return subprocess.Popen(
                [*_KEEPER, _keeper_name(job.token), *_command(spec, files)],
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


def send_signal(token: str, number: int, keeper: subprocess.Popen[bytes] | None) -> None:
    """Reaches the processes with the token, their descendants, and all in their sessions.

    `keeper` must not have been waited for: until then its id cannot be reused.
    """
    everyone = list(psutil.process_iter())
    found = {process for process in everyone if _has_token(process, token)}
    sessions = {_session(process) for process in found} | {keeper.pid if keeper else None}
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


def _keeper_name(token: str) -> str:
    return f"glideway-job-{token}"


def _has_token(process: psutil.Process, token: str) -> bool:
    try:
        # macOS may hide the environment of its own programs, such as the keeper's shell.
        is_keeper = process.cmdline()[1:4] == [*_KEEPER[1:], _keeper_name(token)]
        return is_keeper or process.environ().get(TOKEN_VARIABLE) == token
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
