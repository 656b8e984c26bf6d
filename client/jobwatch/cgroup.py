"""The control group that Slurm made for a job, in version 1 or 2. None is unknown."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
_RESIDENT = (("anon", "file_mapped"), ("total_rss", "total_mapped_file"))  # without the page cache


@dataclass(frozen=True)
class Cgroup:
    folders: tuple[Path, ...]  # version 1 has one for each controller

    def pids(self) -> set[int]:
        found: set[int] = set()
        with contextlib.suppress(OSError):
            for file in self.folders[0].rglob("cgroup.procs"):
                with contextlib.suppress(OSError):  # a step has just ended
                    found.update(map(int, file.read_text().split()))
        return found

    def cpu_seconds(self) -> float | None:
        if microseconds := self._table("cpu.stat").get("usage_usec"):
            return microseconds / 1e6
        nanoseconds = self._read("cpuacct.usage")
        return int(nanoseconds) / 1e9 if nanoseconds else None

    def resident_bytes(self) -> int | None:
        table = self._table("memory.stat")
        return next((table[a] + table.get(b, 0) for a, b in _RESIDENT if a in table), None)

    def _table(self, name: str) -> dict[str, int]:
        return {key: int(value) for key, value in map(str.split, self._read(name).splitlines())}

    def _read(self, name: str) -> str:
        for folder in self.folders:
            with contextlib.suppress(OSError):
                return (folder / name).read_text()
        return ""


def find(job_id: str, memberships: str, root: Path = ROOT) -> Cgroup | None:
    """`memberships` is /proc/PID/cgroup of one of the job's processes."""
    folders = []
    for line in memberships.splitlines():
        _, controllers, path = line.split(":", 2)
        above, job, _ = f"{path}/".partition(f"/job_{job_id}/")
        if job and (folder := Path(f"{root}/{controllers}{above}{job}")).is_dir():
            folders.append(folder)
    return Cgroup(tuple(folders)) if folders else None
