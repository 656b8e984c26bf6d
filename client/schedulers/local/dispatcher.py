"""The background process that starts and ends jobs. It exits when it has nothing to do.

All its state is on disk, so a new dispatcher carries on where a killed one stopped.
"""

import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from pathlib import Path

from glideway.client.schedulers.local import execution
from glideway.client.schedulers.local.execution import JobFiles, is_locked, try_lock
from glideway.client.schedulers.local.model import EndReason, LocalJob, Phase, fits, left_over
from glideway.client.schedulers.local.table import JobTable, open_table

LOCK_NAME = "dispatcher.lock"
GRACE_SECONDS = 5  # between SIGTERM and SIGKILL
_TICK_SECONDS = 0.1
_STARTS_PER_TICK = 20


def ensure_running(folder: Path) -> None:
    """Starts a dispatcher unless one runs. It inherits the lock, so there is never a second."""
    if not (lock := try_lock(folder / LOCK_NAME)):
        return
    environment = dict(os.environ)
    environment.pop(execution.TOKEN_VARIABLE, None)  # the caller may itself be a job
    with lock, (folder / "dispatcher.log").open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(folder), str(lock.fileno())],
            cwd="/",
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
    threading.Thread(target=process.wait, daemon=True).start()  # leaves no zombie


class Dispatcher:
    """Starts waiting jobs in order, enforces walltimes, and records how each job ended."""

    def __init__(self, folder: Path, table: JobTable, lock: int) -> None:
        self._folder, self._table, self._lock = folder, table, lock
        self._wrappers: dict[int, subprocess.Popen[bytes] | None] = {}
        self._sent_sigterm: set[int] = set()

    def run(self) -> None:
        while not self._folder_is_gone():
            try:
                self._tick()
                if self._unlock_if_idle():
                    return
            except FileNotFoundError:
                pass  # the folder is being removed
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode not in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL):
                    raise
            time.sleep(_TICK_SECONDS)
        for job in self._table.running():  # nobody could cancel them any more
            self._signal(job, signal.SIGKILL)

    def _tick(self) -> None:
        for job in self._table.running():
            self._watch(job)
        for _ in range(_STARTS_PER_TICK):
            if not self._start_next():
                break

    def _folder_is_gone(self) -> bool:
        return os.fstat(self._lock).st_nlink == 0

    def _unlock_if_idle(self) -> bool:
        """Gives up the lock and returns True if no work is left.

        The transaction ensures that a new job is either seen here, or its submitter finds the
        lock free and starts another dispatcher.
        """
        with self._table.transaction():
            if self._table.has_work():
                return False
            os.close(self._lock)
            return True

    def _start_next(self) -> bool:
        """Starts the first waiting job if it fits, and returns whether it did.

        No job overtakes another, so small ones cannot starve a big one.
        """
        with self._table.transaction():
            job = self._table.first_in_line()
            free = left_over(self._table.node(), self._table.running())
            if not job or not fits(job.resources, free):
                return False
            spec = self._table.spec(job)
            self._table.update(job, state=Phase.RUNNING, started_at=time.time())
        # Recorded first: a crash here loses the job, where the other order would run it twice.
        self._wrappers[job.id] = execution.start(job, spec, JobFiles(self._folder, job.id))
        return True

    def _watch(self, job: LocalJob) -> None:
        files = JobFiles(self._folder, job.id)
        files.trim_output()
        if not (files.exit.exists() and is_locked(files.exit)):
            self._finish(job, files)
        elif job.stopping_at:
            self._stop(job, overdue=time.time() > job.stopping_at + GRACE_SECONDS)
        elif job.walltime and job.started_at and time.time() > job.started_at + job.walltime:
            with self._table.transaction():
                self._table.ask_to_stop(job, EndReason.TIMEOUT)

    def _stop(self, job: LocalJob, overdue: bool) -> None:
        if overdue:
            self._signal(job, signal.SIGKILL)
        elif job.id not in self._sent_sigterm:
            self._sent_sigterm.add(job.id)
            self._signal(job, signal.SIGTERM)

    def _finish(self, job: LocalJob, files: JobFiles) -> None:
        self._signal(job, signal.SIGKILL)  # whatever it left behind
        if wrapper := self._wrappers.pop(job.id, None):
            wrapper.wait()
        self._sent_sigterm.discard(job.id)
        code, ended_at = files.read_exit() or (None, time.time())
        with self._table.transaction():
            self._table.update(
                job,
                state=Phase.ENDED,
                outcome=job.outcome or (EndReason.LOST if code is None else EndReason.EXITED),
                exit_code=code,
                ended_at=max(ended_at, job.started_at or 0),  # file times are coarse
                output_bytes=files.trim_output(),
            )
            forget_old_jobs(self._folder, self._table)
        files.remove(keep_output=True)

    def _signal(self, job: LocalJob, number: int) -> None:
        execution.send_signal(job.token, number, self._wrappers.get(job.id))


def forget_old_jobs(folder: Path, table: JobTable) -> None:
    """Deletes the oldest ended jobs and their files, where there are too many."""
    for job_id in table.forget_old_jobs():
        JobFiles(folder, job_id).remove()


def main(folder: Path, lock: int) -> None:
    if os.fstat(lock).st_nlink:  # else opening the table would bring a removed folder back
        with open_table(folder) as table:
            Dispatcher(folder, table, lock).run()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
