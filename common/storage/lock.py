"""One process per state folder, also across hosts that share it.

File locks may reach only one host (Lustre's `localflock`, NFS's `nolock`), so the holder also
keeps a lease: a numbered file that it touches now and then. To take over is to create the next
number, which only one contender can do.
"""

import contextlib
import fcntl
import os
import socket
import threading
from pathlib import Path
from typing import Self

from glideway.common.errors import BusyError
from glideway.common.storage.sqlite import explained, make_private_folder

LEASE_SECONDS = 120
_EMPTY_SECONDS = 5  # a lease that is still empty by then was never taken up
_RELEASED = "released"


class FolderLock:
    """Holds a state folder for a `with` block. Raises BusyError if another process has it."""

    def __init__(self, folder: Path) -> None:
        self._state_dir = folder
        self._folder = folder / "lock"
        self._number = 0
        self._released = threading.Event()

    def __enter__(self) -> Self:
        make_private_folder(self._state_dir)
        make_private_folder(self._folder)
        with explained(self._folder):
            self._file = (self._folder / "flock").open("a")
            try:
                self._take_lease()
            except BaseException:
                self._file.close()
                raise
        threading.Thread(target=self._renew, name="lease", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        with contextlib.suppress(OSError), self._lease(self._number).open("r+") as lease:
            lease.write(_RELEASED)
        self._file.close()

    def check(self) -> None:
        """Raises BusyError if another process has taken over, as after we were frozen."""
        with explained(self._folder):
            if (newest := self._newest()) != self._number:
                raise self._busy(newest)

    def _take_lease(self) -> None:
        alone_on_this_host = self._flock()
        previous = self._newest()
        if previous and not self._is_over(previous, alone_on_this_host):
            raise self._busy(previous)
        self._number = previous + 1
        try:
            lease = self._lease(self._number).open("x")
        except FileExistsError:
            raise self._busy(self._number) from None
        try:
            with lease:
                for number in self._numbers():  # first, since a full disk has no other room
                    if number < self._number:
                        self._lease(number).unlink(missing_ok=True)
                lease.write(f"process {os.getpid()} on {socket.gethostname()}")
        except OSError:
            os.utime(self._lease(self._number), (0, 0))  # to expire it takes no room
            raise
        self.check()

    def _flock(self) -> bool:
        """Takes the file lock. Returns False if this file system has no locks."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise self._busy(self._newest()) from None
        except OSError:  # this file system has no locks
            return False
        return True

    def _is_over(self, number: int, alone_on_this_host: bool) -> bool:
        """Returns whether a lease was released, has expired, or belongs to a dead process."""
        holder = self._holder(number)
        if holder.startswith(_RELEASED):
            return True
        if alone_on_this_host and holder.endswith(f" on {socket.gethostname()}"):
            return True
        os.utime(self._file.fileno())  # the file server's clock is the one that hosts share
        now = os.fstat(self._file.fileno()).st_mtime
        lease = self._lease(number).stat()
        return now - lease.st_mtime > (LEASE_SECONDS if lease.st_size else _EMPTY_SECONDS)

    def _renew(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 12):
            with contextlib.suppress(OSError):  # check() finds out if the lease was lost
                os.utime(self._lease(self._number))

    def _busy(self, number: int) -> BusyError:
        return BusyError(
            f"{self._state_dir} is in use by {self._holder(number)}; stop that one first, or use "
            f"another `state_dir` (if its host is down, the lock expires after {LEASE_SECONDS} s)"
        )

    def _holder(self, number: int) -> str:
        with contextlib.suppress(OSError):
            if holder := self._lease(number).read_text(errors="replace"):
                return holder
        return "another process"

    def _lease(self, number: int) -> Path:
        return self._folder / str(number)

    def _numbers(self) -> list[int]:
        return [int(file.name) for file in self._folder.iterdir() if file.name.isdecimal()]

    def _newest(self) -> int:
        return max(self._numbers(), default=0)
