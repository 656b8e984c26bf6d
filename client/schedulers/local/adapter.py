"""The adapter for the queue that Glideway itself runs on this machine."""

import contextlib
import math
import shlex
import socket
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import cached_property

from msgspec.structs import astuple

from glideway.client.glidein_settings import Kind
from glideway.client.schedulers.base import PartialHistoryError, Scheduler, ended_glideins
from glideway.client.schedulers.command import inherited_environment, make_log_dir, ours
from glideway.client.schedulers.launch import Launch
from glideway.client.schedulers.local.model import (
    EndReason,
    JobSpec,
    LocalJob,
    Phase,
    fits,
    left_over,
)
from glideway.client.schedulers.local.queue import LocalQueue, check_fits
from glideway.client.schedulers.local.settings import LocalSettings
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import EndCause, Job, Limit, Limits, Node, Snapshot, State
from glideway.common.errors import ConfigError, RejectedError, SchedulerError, StateError
from glideway.common.messages.report import Resources
from glideway.common.runner import Runner

PARTITION = "main"
_END_CAUSES: dict[EndReason | None, EndCause] = {
    EndReason.CANCELLED: "cancelled",
    EndReason.TIMEOUT: "timed_out",
    EndReason.LOST: "node_failed",
}


class Local(Scheduler):
    """Shows the local queue as a cluster of one node and one partition."""

    settings_class = LocalSettings
    walltime_step = 1
    options: LocalSettings

    def __init__(self, settings: ClientSettings, runner: Runner) -> None:
        super().__init__(settings, runner)
        if (settings.tool_attribute or "name").lower() != "name":
            raise ConfigError('local jobs have only a name; set `tool_attribute` to "name"')

    @classmethod
    def installed(cls) -> bool:
        return True

    @property
    def queue(self) -> LocalQueue:
        return LocalQueue(self.settings.state_dir, self.options)

    def read(self, ended_since: float | None) -> Snapshot:
        with _as_scheduler_error():
            size, jobs = self.queue.read(ended_since)
        names_tool = bool(self.settings.tool_attribute)
        node = Node(
            name=socket.gethostname(),
            partitions=(PARTITION,),
            total=size,
            unused=left_over(size, [job for job in jobs if job.state == Phase.RUNNING]),
            usable=True,
        )
        cpus, memory_mb, gpus = (Limit(most, "the size under [local]") for most in astuple(size))
        return Snapshot(
            time=time.time(),
            jobs=[_job(job, names_tool, size, self._user) for job in jobs],
            nodes=[node],
            partitions={PARTITION: True},
            limits={PARTITION: Limits(max_cpus=cpus, max_memory_mb=memory_mb, max_gpus=gpus)},
            default_partition=PARTITION,
        )

    def read_history(self, since: float) -> list[Job] | None:
        jobs = self.read(0).jobs
        glideins = ended_glideins(jobs, since)
        forgot_some = jobs and len(jobs) < int(jobs[-1].id)  # ids count up from 1
        if forgot_some and not any(0 < job.ended_at < since for job in jobs):
            raise PartialHistoryError("the local queue has forgotten its oldest jobs", glideins)
        return glideins

    @cached_property
    def _user(self) -> str:
        """The account's name, if it has one. Here we know our own jobs without it."""
        try:
            return self.account.name
        except SchedulerError:
            return ""

    def render(self, launch: Launch) -> str:
        if launch.kind.submit_arguments:
            raise RejectedError("the local scheduler takes no `submit_arguments`; remove them")
        log = shlex.quote(str(launch.log_dir.absolute() / launch.tag))
        redirect = f'exec >>{log}."$GLIDEWAY_LOCAL_JOB_ID".log 2>&1 || exit'
        return "\n".join(["#!/bin/bash", redirect, *launch.directives(()), launch.body])

    def submit(self, launch: Launch) -> str:
        spec = JobSpec(
            script=self.render(launch),
            name=launch.tag,
            resources=_size(launch),
            walltime=launch.shape.walltime or None,
            environment=inherited_environment("TMPDIR"),
            folder=tempfile.gettempdir(),
        )
        make_log_dir(launch)
        with _as_scheduler_error():
            try:
                return str(self.queue.submit(spec, count=launch.count, inherit=False)[0])
            except SchedulerError as error:  # raised only before the commit
                raise RejectedError(str(error)) from None

    def limits_for(self, kind: Kind, queue: str, snapshot: Snapshot) -> Limits:
        return super().limits_for(kind, PARTITION, snapshot)  # a kind's `queue` has no effect

    def test_submit(self, launch: Launch) -> str | None:
        self.render(launch)
        try:
            check_fits(_size(launch), self.queue.configured_node())
        except SchedulerError as error:
            raise RejectedError(str(error)) from None
        return "it fits the node"

    def cancel_pending(self, jobs: Sequence[Job]) -> None:
        self._cancel(jobs, only_pending=True)

    def remove(self, jobs: Sequence[Job]) -> None:
        self._cancel(jobs, only_pending=False)

    def _cancel(self, jobs: Sequence[Job], only_pending: bool) -> None:
        wanted = {(job.id, job.label) for job in ours(jobs)}
        with _as_scheduler_error():
            ids = [job.id for job in self.queue.read()[1] if (str(job.id), job.name) in wanted]
            self.queue.cancel(ids, only_pending=only_pending)


@contextlib.contextmanager
def _as_scheduler_error() -> Iterator[None]:
    try:
        yield
    except (StateError, OSError) as error:
        raise SchedulerError(str(error)) from None


def _size(launch: Launch) -> Resources:
    return Resources(launch.shape.cpus, launch.memory_mb, launch.shape.gpus)


def _job(job: LocalJob, names_tool: bool, node: Resources, user: str) -> Job:
    outgrown = job.state in (Phase.IDLE, Phase.HELD) and not fits(job.resources, node)
    return Job(
        id=str(job.id),
        state=State(job.state),
        partitions=(PARTITION,),
        cpus=job.cpus,
        memory_mb=job.memory_mb,
        gpus=job.gpus,
        submitted_at=job.submitted_at,
        eligible_at=job.eligible_at or 0,
        started_at=job.started_at or 0,
        ended_at=job.ended_at or 0,
        succeeded=job.outcome == EndReason.EXITED and job.exit_code == 0,
        walltime=math.ceil(job.walltime or 0),
        tool_text=job.name if names_tool and job.ended_at else "",
        own=True,
        label=job.name,
        user=user,
        never_starts="it is larger than the size under [local]" if outgrown else "",
        node=socket.gethostname() if job.started_at else "",
        end_cause=_END_CAUSES.get(job.outcome, "") if job.ended_at else "",
    )
