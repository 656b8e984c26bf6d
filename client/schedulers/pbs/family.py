"""What PBS and Torque do alike: the course of a reading, submitting and cancelling."""

import contextlib
import re
import shlex
from abc import abstractmethod
from collections.abc import Sequence

import msgspec

from glideway.client.schedulers.base import Scheduler
from glideway.client.schedulers.command import (
    NOT_HELD,
    batches,
    inherited_environment,
    make_log_dir,
    ours,
    rejected_if,
    run_each,
    try_each,
)
from glideway.client.schedulers.launch import Launch
from glideway.client.schedulers.parsing import noting, parsing
from glideway.client.schedulers.pbs.jobs import Records, name_for, to_jobs
from glideway.client.schedulers.pbs.nodes import Queues
from glideway.client.schedulers.pbs.qsub import Qsub, is_refusal, parse_reply
from glideway.client.schedulers.pbs.values import Attributes, is_true, text_at
from glideway.client.snapshot import Job, Node, Snapshot
from glideway.common.errors import SchedulerError
from glideway.common.messages.report import Resources
from glideway.common.runner import CommandError

_USER_DEFAULTS = ("PBS_QSTAT_", "PBS_DPREFIX")
_WAITING, _OVER = frozenset("QHWT"), frozenset("CFXM")
_GARBLED = (ValueError, KeyError, TypeError, AttributeError, msgspec.DecodeError)
_GONE = re.compile(r"(unknown|nonexistent) job id|job has finished|invalid for state", re.I)


class PbsFamily(Scheduler):
    # PBS's tasks must be rerunnable and cannot be held; Torque's get a number after ".log".
    has_arrays = False
    product: str
    qsub: Qsub

    @staticmethod
    @abstractmethod
    def _request(wanted: Attributes) -> Resources:
        """The size of a job, from its Resource_List."""

    @abstractmethod
    def _list_jobs(self) -> Records: ...

    @abstractmethod
    def _read_jobs(self, ended_since: float | None) -> tuple[Snapshot, Attributes]:
        """A snapshot without nodes, and the server's attributes."""

    @abstractmethod
    def _read_queues(self) -> Queues: ...

    @abstractmethod
    def _read_nodes(self, queues: Queues, jobs: list[Job]) -> list[Node]: ...

    def read(self, ended_since: float | None) -> Snapshot:
        with self._parsing("qstat"):
            snapshot, server = self._read_jobs(ended_since)
        with noting(snapshot.notes, "capacity is unknown"):
            self._add_capacity(snapshot)
        # Operators and managers see every job, whatever the server's setting.
        if not is_true(server.get("query_other_jobs")) and all(job.own for job in snapshot.jobs):
            snapshot.all_users = False
            snapshot.notes.append("the server hides other users' jobs (query_other_jobs)")
        if self.settings.own_jobs_only:
            snapshot.jobs, snapshot.all_users = [job for job in snapshot.jobs if job.own], False
        return snapshot

    def render(self, launch: Launch) -> str:
        return f"# {shlex.join(self.qsub.command(launch))}\n{self.qsub.script(launch)}"

    def submit(self, launch: Launch) -> str:
        command, script = self.qsub.command(launch), self.qsub.script(launch)
        make_log_dir(launch)
        kept = inherited_environment("PBS_DEFAULT", "PBS_SERVER", "PBS_CONF_FILE")
        with rejected_if(is_refusal):
            reply = self.runner.run(command, inherit=kept, unset=_USER_DEFAULTS, stdin=script)
        return parse_reply(reply)

    def cancel_pending(self, jobs: Sequence[Job]) -> None:
        """qdel takes no condition, so only a hold rules out a start."""
        waiting = [job for job in ours(jobs) if not job.started_at]
        failure = self._change_hold("qhold", [job.id for job in waiting])
        found = self._find(waiting)
        pending = {id for id, job in found.items() if job["job_state"] in _WAITING}
        on_hold = [id for id, job in found.items() if "u" in job.get("Hold_Types", "")]
        # With `-c n` a hold does nothing to a running job, so this only tidies up.
        self._change_hold("qrls", [id for id in on_hold if id not in pending])
        stopped = [id for id in on_hold if found[id]["job_state"] == "H"]
        self._delete(stopped)
        if pending.difference(stopped):
            raise failure or SchedulerError(NOT_HELD)

    def remove(self, jobs: Sequence[Job]) -> None:
        self._delete(list(self._find(ours(jobs))))

    def _find(self, jobs: Sequence[Job]) -> dict[str, Attributes]:
        """Those that are in the queue now, still under our account and their name."""
        if not (names := {job.id: name_for(job.label) for job in jobs}):
            return {}
        with self._parsing("qstat"):
            return {
                job_id: job
                for job_id, job in self._list_jobs()
                if names.get(job_id) == name_for(text_at(job, "Job_Name"))
                and job["Job_Owner"].partition("@")[0] == self.account.name
                and job["job_state"] not in _OVER
            }

    def _change_hold(self, program: str, ids: Sequence[str]) -> CommandError | None:
        return try_each(self._run, ([program, "-h", "u", *some] for some in batches(ids)))

    def _delete(self, ids: Sequence[str]) -> None:
        run_each(self._run, (["qdel", *some] for some in batches(ids)), _GONE)

    def _add_capacity(self, snapshot: Snapshot) -> None:
        with self._parsing("qstat"):
            queues = self._read_queues()
        snapshot.partitions = {name: is_true(q.get("started")) for name, q in queues.items()}
        with self._parsing("pbsnodes"):
            nodes = self._read_nodes(queues, snapshot.jobs)
        if not nodes:
            raise SchedulerError("pbsnodes shows no nodes")
        snapshot.nodes = nodes

    def _to_jobs(self, records: Records) -> list[Job]:
        return to_jobs(records, self._request, self.account.name, self.settings.tool_attribute)

    def _run(self, *command: str) -> str:
        return self.runner.run(command, env={"TZ": "UTC0"}, unset=_USER_DEFAULTS)

    def _parsing(self, program: str) -> contextlib.AbstractContextManager[None]:
        return parsing(self.product, program, _GARBLED)
