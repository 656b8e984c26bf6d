"""A file that holds some of a filling disk back, since SQLite needs room even to delete."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

FILE_NAME = "reserve"
_BYTES = 16 << 20  # for the write-ahead log's pages, and a batch of deletions
_LOW_BYTES = 256 << 20  # a disk with more room needs no reserve yet
_START_BYTES = 256 << 10  # for the lock and SQLite's shared memory


def hold(folder: Path) -> None:
    """Makes the reserve if the disk is filling up, and would keep as much room for SQLite."""
    with suppress(OSError):  # the server works without it
        disk = shutil.disk_usage(folder)
        size = min(_BYTES, disk.total // 4)
        if 2 * size < disk.free < _LOW_BYTES and not (file := folder / FILE_NAME).exists():
            file.touch(mode=0o600)
            file.write_bytes(os.urandom(size))  # a file system may compress zeros


def release(folder: Path) -> bool:
    """Gives the reserve up if the disk is all but full, and returns whether it did."""
    with suppress(OSError):
        if shutil.disk_usage(folder).free < (folder / FILE_NAME).stat().st_size:
            (folder / FILE_NAME).unlink()
            return True
    return False


def is_full(folder: Path) -> bool:
    with suppress(OSError):
        return shutil.disk_usage(folder).free < _START_BYTES
    return False


def make_room_to_start(folder: Path) -> None:
    if is_full(folder):
        with suppress(OSError):
            file = folder / FILE_NAME
            os.truncate(file, max(0, file.stat().st_size - _START_BYTES))
