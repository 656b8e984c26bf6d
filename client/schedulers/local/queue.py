"""Submits, lists, releases and cancels the jobs of the local queue."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import psutil

from glideway.client.schedulers.local import dispatcher
from glideway.client.schedulers.local.execution import JobFiles, is_locked
from glideway.client.schedulers.local.model import EndReason, JobSpec, LocalJob, Phase, fits
from glideway.client.schedulers.local.settings import LocalSettings
from glideway.client.schedulers.local.table import FILE_NAME, JobTable, open_table
from glideway.common.errors import SchedulerError
from glideway.common.messages.fields import MAX_NAME
from glideway.common.messages.report import Resources
from glideway.common.storage.sqlite import explained

MAX_QUEUED_JOBS = 20_000  # so that no call holds the database for long


class LocalQueue:
    """The queue in a state folder.

    Each call is one transaction, and starts a dispatcher if there is work and none runs.
    Only `submit` creates anything in a folder that was never used.
    """

    def __init__(self, state_dir: Path, settings: LocalSettings) -> None:
        self.folder = state_dir.absolute() / "local"
        self._settings = settings

    def submit(
        self, spec: JobSpec, *, count: int = 1, hold: bool = False, inherit: bool = True
    ) -> list[int]:
        """Queues `count` equal jobs, all or none, and returns their ids."""
        _check(spec, count)
        environment = os.environ | spec.environment if inherit else spec.environment
        spec = msgspec.structs.replace(spec, environment=environment, folder=_working_folder(spec))
        with self._table() as table:
            check_fits(spec.resources, table.node())
            if table.count_queued() + count > MAX_QUEUED_JOBS:
                raise SchedulerError(f"the queue holds at most {MAX_QUEUED_JOBS} jobs; send fewer")
            return table.add(spec, count, hold)

    def read(self, ended_since: float | None = None) -> tuple[Resources, list[LocalJob]]:
        """Returns the node's size, and the jobs that are queued or ended since `ended_since`."""
        if not self._used():
            return self.configured_node(), []
        with self._table() as table:
            return table.node(), table.jobs(ended_since)

    def release(self, ids: Iterable[int]) -> list[int]:
        """Lets held jobs start. Returns the ids of those that were held."""
        if not self._used():
            return []
        with self._table() as table:
            jobs, now = _among(table, ids, {Phase.HELD}), time.time()
            for job in jobs:
                table.update(job, state=Phase.IDLE, eligible_at=now)
            return [job.id for job in jobs]

    def cancel(self, ids: Iterable[int], *, only_pending: bool = False) -> list[int]:
        """Cancels jobs, and returns the affected ids. `only_pending` spares running ones."""
        if not self._used():
            return []
        phases = {Phase.HELD, Phase.IDLE} | (set() if only_pending else {Phase.RUNNING})
        with self._table() as table:
            jobs = _among(table, ids, phases)
            for job in jobs:
                table.ask_to_stop(job, EndReason.CANCELLED)
                if job.state != Phase.RUNNING:
                    table.update(job, state=Phase.ENDED, ended_at=time.time())
            dispatcher.forget_old_jobs(self.folder, table)
            return [job.id for job in jobs]

    def output_file(self, job_id: int) -> Path:
        return JobFiles(self.folder, job_id).output

    def is_active(self) -> bool:
        """Whether a dispatcher is running."""
        return self._used() and is_locked(self.folder / dispatcher.LOCK_NAME)

    def _used(self) -> bool:
        with explained(self.folder):
            return (self.folder / FILE_NAME).exists()

    @contextmanager
    def _table(self) -> Iterator[JobTable]:
        with open_table(self.folder) as table:
            with table.transaction():
                self._resize(table)
                yield table
                has_work = table.has_work()
            if has_work:
                dispatcher.ensure_running(self.folder)

    def _resize(self, table: JobTable) -> None:
        """Sets the node's size from the settings.

        A caller without [local] settings does not change the size while jobs are queued.
        """
        node = self.configured_node()
        keep = self._settings == LocalSettings() and table.count_queued()
        if not keep and node != table.node():
            table.set_node(node)

    def configured_node(self) -> Resources:
        memory = self._settings.memory
        return Resources(
            self._settings.cpus or _usable_cpus(),
            psutil.virtual_memory().total >> 20 if memory is None else memory,
            self._settings.gpus,
        )


def check_fits(need: Resources, node: Resources) -> None:
    if not fits(need, node):
        raise SchedulerError(
            f"the job could never start: it needs {_describe(need)}, and the "
            f"node has {_describe(node)}; ask for less, or set more under [local]"
        )


def _usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _among(table: JobTable, ids: Iterable[int], phases: set[Phase]) -> list[LocalJob]:
    return [job for job in map(table.job, dict.fromkeys(ids)) if job and job.state in phases]


def _check(spec: JobSpec, count: int) -> None:
    need = spec.resources
    if not (spec.script or any(spec.command[:1])):
        raise SchedulerError("the job has nothing to run; give it a command")
    if count < 1 or need.cpus < 1 or min(need.memory_mb, need.gpus) < 0:
        raise SchedulerError("ask for at least one job and one CPU, and for no negative amount")
    if spec.walltime is not None and not spec.walltime > 0:
        raise SchedulerError("the walltime must be above 0; leave it out for no limit")
    if len(spec.name) > MAX_NAME or not spec.name.isprintable():
        raise SchedulerError(f"a job's name must be at most {MAX_NAME} printable characters")


def _working_folder(spec: JobSpec) -> str:
    try:
        return str(Path(spec.folder).absolute())
    except FileNotFoundError:
        raise SchedulerError("the current folder was removed; submit from another") from None


def _describe(size: Resources) -> str:
    return f"{size.cpus} CPUs, {size.memory_mb} MB and {size.gpus} GPUs"
