"""`PbsFamily`, the base class of the adapters for PBS and Torque."""

import contextlib
import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import msgspec

from glideway.client.schedulers.command import (
    CommandScheduler,
    QueuedTask,
)
from glideway.client.schedulers.launch import Launch
from glideway.client.schedulers.parsing import noting, parsing
from glideway.client.schedulers.pbs.parse import (
    JOB_ID,
    Attributes,
    QueueAttributes,
    Records,
    is_true,
    name_for,
    text_at,
    to_jobs,
)
from glideway.client.schedulers.pbs.submit import DOUBT, REFUSAL, Qsub
from glideway.client.snapshot import Job, Node, Snapshot
from glideway.common.errors import SchedulerError
from glideway.common.messages.report import Resources

_WAITING, _OVER = frozenset("QHWT"), frozenset("CFXM")
_GARBLED = (ValueError, KeyError, TypeError, AttributeError, msgspec.DecodeError)


class PbsFamily(CommandScheduler):
    """What PBS and Torque have in common. A subclass runs and parses its own listings."""

    # Glideins are single jobs. In PBS an array's tasks must be rerunnable and cannot be held, and
    # Torque appends a task's number to the name of its log.
    has_arrays = False
    vocabulary = """
        t f x a v json tm ge B C E F H M Q R S T U W X u n
        Jobs Job Job_Id Job_Name Job_Owner job_state Hold_Types queue project array max_run_subjobs
        job_array_id Variable_List ctime qtime etime mtime stime obittime start_time comp_time
        exit_status Resource_List select ncpus ngpus mem pmem vmem pvmem procs nodes nodect ppn gpus
        walltime kw mw gw
        Data timestamp pbs_version pbs_server Server server_state Active total_jobs query_other_jobs
        job_history_enable keep_completed queue_type Execution Route enabled started hasnodes
        default_chunk Qlist partition resources_default neednodes
        Node name state ntype np properties status physmem power_state resources_available
        resources_assigned free job-busy job-exclusive job-sharing offline down state-unknown
    """
    environment: ClassVar = {"TZ": "UTC0"}
    unset_variables = submit_unset_variables = ("PBS_QSTAT_", "PBS_DPREFIX")
    submit_inherits = ("PBS_DEFAULT", "PBS_SERVER", "PBS_CONF_FILE")
    refusal_pattern = REFUSAL
    doubt_pattern = DOUBT
    hold_command = ("qhold", "-h", "u")  # does nothing to a running job submitted with `-c n`
    release_command = ("qrls", "-h", "u")
    delete_command = ("qdel",)
    gone_pattern = re.compile(
        r"(unknown|nonexistent) job id|job has finished|invalid for state", re.IGNORECASE
    )

    product: str  # its name, for errors
    qsub: Qsub

    @staticmethod
    @abstractmethod
    def _request(wanted: Attributes) -> Resources:
        """Returns the size of a job, from its Resource_List."""

    @abstractmethod
    def _list_jobs(self) -> Records:
        """Returns the id and attributes of every job in the queue."""

    @abstractmethod
    def _read_jobs(self, ended_since: float | None) -> tuple[Snapshot, Attributes]:
        """Returns a snapshot without nodes, and the server's attributes."""

    @abstractmethod
    def _read_queues(self) -> QueueAttributes:
        """Returns the attributes of each queue, by name."""

    @abstractmethod
    def _read_nodes(self, queues: QueueAttributes, jobs: list[Job]) -> list[Node]:
        """Returns the nodes, each with the queues that it serves."""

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

    def submit_command(self, launch: Launch) -> list[str]:
        return self.qsub.command(launch)

    def job_script(self, launch: Launch) -> str:
        return self.qsub.script(launch)

    def parse_job_ids(self, output: str) -> list[str]:
        return [line for line in map(str.strip, output.splitlines()) if JOB_ID.fullmatch(line)]

    def list_tasks(self, jobs: Sequence[Job]) -> list[QueuedTask]:
        labels = {job.id: job.label for job in jobs}
        with self._parsing("qstat"):
            return [
                _queued_task(job_id, labels[job_id], job)
                for job_id, job in self._list_jobs()
                if job_id in labels
                and name_for(labels[job_id]) == name_for(text_at(job, "Job_Name"))
                and job["Job_Owner"].partition("@")[0] == self.account.name
                and job["job_state"] not in _OVER
            ]

    def find_waiting_tasks(self, jobs: Sequence[Job]) -> list[QueuedTask]:
        """Returns the jobs that had not started in the snapshot, to spare a full listing."""
        waiting = (job for job in jobs if not job.started_at)
        return [QueuedTask(job.id, job.label, waiting=True, held=False) for job in waiting]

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

    def _parsing(self, program: str) -> contextlib.AbstractContextManager[None]:
        return parsing(self.product, program, _GARBLED)


def _queued_task(job_id: str, label: str, job: Attributes) -> QueuedTask:
    """A waiting job counts as held only once the user hold has put it in state H."""
    state, has_hold = job["job_state"], "u" in job.get("Hold_Types", "")
    waiting = state in _WAITING
    return QueuedTask(job_id, label, waiting, held=has_hold and (state == "H" or not waiting))
