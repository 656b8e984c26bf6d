import shutil
import subprocess
import sys

from tests.support import ROOT, skip_outside_ci

UNSHARE = ["unshare", "--map-root-user", "--mount"]
_RETAKE_LOCK = """
from glideway.common.storage.lock import FolderLock
from tests.faults.full_disk import fill_blocks, small_disk

with small_disk() as disk:
    for _ in range(2):
        with FolderLock(disk) as lock:
            lock.check()
        fill_blocks(disk)
"""


def python_in_namespace(*arguments):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
        skip_outside_ci("a mount namespace needs root or user namespaces")
    command = [*UNSHARE, sys.executable, *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_disk_that_really_fills_does_no_harm():
    assert python_in_namespace("-m", "tests.faults.full_disk").count("struck: ") == 3


def test_a_lock_that_was_held_before_needs_no_more_room():
    python_in_namespace("-c", _RETAKE_LOCK)
