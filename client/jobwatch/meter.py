"""Measures what one job uses on this node, from its control group, processes and GPUs."""

import contextlib
import importlib
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
_SLUID = "s[0-9A-Z]{13}"  # names the job's folder in place of its id, since Slurm 26.05
_RESIDENT = (("anon", "file_mapped"), ("total_rss", "total_mapped_file"))  # without the page cache
_LAUNCH_SECONDS = 2  # a process's start time is known only to a second


@dataclass(frozen=True)
class Cgroup:
    """The control group, version 1 or 2, that Slurm made for a job. None means unknown."""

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


def find_cgroup(job_id: str, memberships: str, root: Path = CGROUP_ROOT) -> Cgroup | None:
    """The job's control group, or None if Slurm made none.

    `memberships` is the text of /proc/PID/cgroup for one of the job's processes.
    """
    folders = []
    for line in memberships.splitlines():
        _, controllers, path = line.split(":", 2)
        job = re.match(rf".*?/(job_{re.escape(job_id)}|{_SLUID}(?=/step_))/", f"{path}/")
        if job and (folder := Path(f"{root}/{controllers}{job[0]}")).is_dir():
            folders.append(folder)
    return Cgroup(tuple(folders)) if folders else None


class JobTotals(NamedTuple):
    """What a job has used on this node so far. Only the memory is a current value."""

    cpu_seconds: float
    resident_bytes: float
    read_bytes: float | None
    written_bytes: float | None


class _TreeTotal:
    """A sum over process trees that never falls, even when a tree ends."""

    def __init__(self) -> None:
        self.total: float | None = None
        self._highest: dict[psutil.Process, float] = {}

    def update(self, trees: dict[psutil.Process, float]) -> None:
        before = self._highest
        self._highest = {root: max(value, before.get(root, 0)) for root, value in trees.items()}
        for root, value in self._highest.items():
            self.total = (self.total or 0) + value - before.get(root, 0)


class Meter:
    """Reads the CPU time, memory and I/O of one job's processes.

    These are the members of its control group or, without one, its slurmstepd processes and their
    descendants.
    """

    def __init__(self, job_id: str, cgroup: Cgroup | None) -> None:
        self._title, self._cgroup = f"slurmstepd: [{job_id}.", cgroup
        self._steps: list[psutil.Process] = []
        self._counters = _TreeTotal(), _TreeTotal(), _TreeTotal()

    def job_is_here(self) -> bool:
        if self._cgroup:
            return bool(self._members())
        return any(map(self._is_step, self._steps)) or bool(self._find_steps())

    def read(self) -> JobTotals:
        processes = self._members()
        trees: list[dict[psutil.Process, float]] = [defaultdict(float) for _ in self._counters]
        cpu, read, written = trees
        resident = 0
        for process, root in _with_roots(processes):
            # Linux adds an ended child's CPU time and I/O to the parent that waits for it.
            with contextlib.suppress(psutil.Error):
                cpu[root] += sum(process.cpu_times()[:4])
                if not self._is_step(process):
                    resident += 0 if _is_launching(process) else process.memory_info().rss
                    io = process.io_counters()
                    read[root] += io.read_chars
                    written[root] += io.write_chars
        for counter, values in zip(self._counters, trees, strict=True):
            counter.update(values)
        cpu_seconds, read_bytes, written_bytes = (each.total for each in self._counters)
        return self._corrected_by_cgroup(
            JobTotals(cpu_seconds or 0, resident, read_bytes, written_bytes)
        )

    def _corrected_by_cgroup(self, totals: JobTotals) -> JobTotals:
        """Replaces the CPU time and memory by the control group's, less the sampler's own.

        A control group is more exact: it misses no short-lived process, and counts shared pages
        once.
        """
        if self._cgroup and (seconds := self._cgroup.cpu_seconds()) is not None:
            totals = totals._replace(cpu_seconds=seconds - sum(os.times()[:2]))
        if self._cgroup and (resident := self._cgroup.resident_bytes()) is not None:
            ours = psutil.Process().memory_info()
            totals = totals._replace(resident_bytes=max(0, resident - ours.rss + ours.shared))
        return totals

    def _members(self) -> list[psutil.Process]:
        members = []
        for pid in self._cgroup.pids() if self._cgroup else self._descendants():
            with contextlib.suppress(psutil.Error, OSError):
                if os.getsid(pid) != os.getsid(0):  # the sampler has a session of its own
                    members.append(psutil.Process(pid))
        return members

    def _descendants(self) -> set[int]:
        pids = set()
        for step in self._find_steps():
            with contextlib.suppress(psutil.Error):
                pids |= {step.pid, *(child.pid for child in step.children(recursive=True))}
        return pids

    def _find_steps(self) -> list[psutil.Process]:
        self._steps = list(filter(self._is_step, psutil.process_iter()))
        return self._steps

    def _is_step(self, process: psutil.Process) -> bool:
        try:
            trusted = process.uids().real in (0, os.getuid())  # anyone can fake the title
            return trusted and " ".join(process.cmdline()).startswith(self._title)
        except psutil.Error:
            return False


def _with_roots(processes: list[psutil.Process]) -> Iterator[tuple[psutil.Process, psutil.Process]]:
    """Pairs each process with its topmost ancestor in the list.

    Parents come first, so a child that ends meanwhile is not counted again as part of its parent.
    """
    children, pids = defaultdict(list), {process.pid for process in processes}
    for process in processes:
        with contextlib.suppress(psutil.Error):
            children[parent if (parent := process.ppid()) in pids else None].append(process)
    for root in children[None]:
        family = [root]
        for process in family:
            family += children[process.pid]
            yield process, root


def _is_launching(process: psutil.Process) -> bool:
    """Whether a process is a new copy of its parent, as each command is until it calls exec.

    Linux shows the parent's memory as the copy's too, which would double the job's peak.
    """
    if time.time() - process.create_time() > _LAUNCH_SECONDS:
        return False
    parent = process.parent()
    return parent is not None and parent.cmdline() == process.cmdline()


class Gpus:
    """The job's NVIDIA GPUs. Reading them needs NVML and its Python package."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        listed = environment.get("CUDA_VISIBLE_DEVICES", "").split(",")
        self.names = [name for name in listed if name.isdecimal() or name[:4] in ("GPU-", "MIG-")]
        self._nvml = _load_nvml() if self.names else None

    def read(self) -> tuple[float, float] | tuple[None, None]:
        """The GPUs' summed utilisation (1 for each busy GPU) and memory in MB, or Nones."""
        if not (nvml := self._nvml):
            return None, None
        try:
            devices = [
                nvml.nvmlDeviceGetHandleByIndex(int(name))
                if name.isdecimal()
                else nvml.nvmlDeviceGetHandleByUUID(name)
                for name in self.names
            ]
            percent = sum(nvml.nvmlDeviceGetUtilizationRates(each).gpu for each in devices)
            used = sum(nvml.nvmlDeviceGetMemoryInfo(each).used for each in devices)
        except nvml.NVMLError:  # as for a MIG slice, which has no utilisation
            return None, None
        return percent / 100, round(used / 2**20, 1)


def _load_nvml() -> Any:
    try:
        nvml = importlib.import_module("pynvml")
    except ImportError:
        return None
    try:
        nvml.nvmlInit()
    except nvml.NVMLError:
        return None
    return nvml
