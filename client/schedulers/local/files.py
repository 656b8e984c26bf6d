"""The files of the local queue's jobs, and the locks that show who is alive."""

import contextlib
import fcntl
import os
from pathlib import Path
from typing import BinaryIO

MAX_OUTPUT_BYTES = 16 * 1024 * 1024


def try_lock(file: Path) -> BinaryIO | None:
    """The lock lasts until every process that shares the open file has closed it, or died."""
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
    def __init__(self, queue_folder: Path, job_id: int) -> None:
        self.folder = queue_folder / "jobs"
        self.output = self.folder / f"{job_id}.out"
        self.script = self.folder / f"{job_id}.script"
        self.exit = self.folder / f"{job_id}.exit"  # locked while the job runs

    def read_exit(self) -> tuple[int, float] | None:
        """The exit code and the time of the end, if the job left them."""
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
