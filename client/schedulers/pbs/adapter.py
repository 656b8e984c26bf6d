"""`PbsFamily`, the base class of the adapters for PBS and Torque."""

import contextlib
import re
from abc import abstractmethod
from collections.abc import Sequence, Set
from typing import ClassVar

import msgspec
from msgspec.structs import replace

from glideway.client.glidein_settings import Kind
from glideway.client.schedulers.command import (
    CommandScheduler,
    QueuedTask,
)
from glideway.client.schedulers.launch import Launch
from glideway.client.schedulers.parsing import noting, parsing
from glideway.client.schedulers.pbs.jobs import JOB_ID, Records, name_for, to_jobs
from glideway.client.schedulers.pbs.limits import Policy, is_route_only
from glideway.client.schedulers.pbs.parse import Attributes, QueueAttributes, is_true, text_at
from glideway.client.schedulers.pbs.submit import DOUBT, REFUSAL, Qsub
from glideway.client.snapshot import Job, Limits, Snapshot
from glideway.common.errors import SchedulerError
from glideway.common.messages.report import Resources

_WAITING, _OVER = frozenset("QHWT"), frozenset("CFXM")
_EXCLUSIVE = re.compile(r"place=[^,]*excl|naccesspolicy=single(job|task)", re.IGNORECASE)
_GARBLED = (ValueError, KeyError, TypeError, AttributeError, msgspec.DecodeError)


class PbsFamily(CommandScheduler):
    """What PBS and Torque have in common. A subclass runs and parses its own listings."""

    # Glideins are single jobs. In PBS an array's tasks must be rerunnable and cannot be held, and
    # Torque appends a task's number to the name of its log.
    has_arrays = False
    walltime_step = 1
    vocabulary = """
        t f x a v json tm ge B C E F H M Q R S T U W X u n
        Jobs Job Job_Id Job_Name Job_Owner job_state Hold_Types queue project array max_run_subjobs
        job_array_id Variable_List ctime qtime etime mtime stime obittime start_time comp_time
        substate job_history_duration
        exit_status Resource_List select ncpus ngpus mem pmem vmem pvmem procs nodes nodect ppn gpus
        walltime kw mw gw
        Data timestamp pbs_version pbs_server Server server_state Active total_jobs query_other_jobs
        job_history_enable keep_completed queue_type Execution Route enabled started hasnodes
        default_chunk Qlist partition resources_default neednodes
        Node name state ntype np properties status physmem power_state resources_available
        resources_assigned free job-busy job-exclusive job-sharing offline down state-unknown
        host resv sharing place excl exclhost shared default_shared default_excl default_exclhost
        force_excl force_exclhost ignore_excl resv-exclusive exec_host run_count comment
        default_queue route_destinations from_route_only resources_max resources_min procct max_run
        max_run_res max_user_res PBS_GENERIC PBS_ALL disallowed_types acl_logic_or acl_user_enable
        acl_users acl_group_enable acl_groups req_information task_count lprocs memory
        Resv ID reserve_state reserve_start reserve_end resv_nodes RESV_CONFIRMED RESV_RUNNING
        jobs naccesspolicy singlejob singletask Can Never Run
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
    cpus_resource: str  # the resource by which limits count the CPUs of a job like ours

    _route_only: Set[str] = frozenset()  # as of the latest reading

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
    def _add_nodes(
        self, snapshot: Snapshot, queues: QueueAttributes, server: Attributes
    ) -> Set[str]:
        """Sets the snapshot's nodes, and returns the queues that hand out whole nodes."""

    def read(self, ended_since: float | None) -> Snapshot:
        with self._parsing("qstat"):
            snapshot, server = self._read_jobs(ended_since)
        with noting(snapshot.notes, "capacity is unknown, as are the queues' limits"):
            self._add_queues_and_nodes(snapshot, server)
        # Operators and managers see every job, whatever the server's setting.
        if not is_true(server.get("query_other_jobs")) and all(job.own for job in snapshot.jobs):
            snapshot.all_users = False
            snapshot.notes.append("the server hides other users' jobs (query_other_jobs)")
        if self.settings.own_jobs_only:
            snapshot.jobs, snapshot.all_users = [job for job in snapshot.jobs if job.own], False
        return snapshot

    def limits_for(self, kind: Kind, queue: str, snapshot: Snapshot) -> Limits:
        """Returns the limits of the queue that qsub is given, as the kind's options change them."""
        options = self.qsub.site_options(kind, queue)
        queue = dict(options).get("-q", snapshot.default_partition)
        if queue and snapshot.lists_all_partitions and queue not in snapshot.partitions:
            return Limits(denied="the server has no such queue")
        limits = super().limits_for(kind, queue, snapshot)
        if queue in self._route_only and not limits.denied:
            return Limits(denied="the queue has from_route_only; name its routing queue instead")
        asked = ",".join(value for option, value in options if option == "-l")
        # Where the site words the request, we do not know which amounts the server compares.
        if kind.size_directives is not None or re.search(r"\b(select|nodes|mem)=", asked):
            limits = replace(
                limits, max_cpus=None, min_cpus=None, max_memory_mb=None, max_gpus=None
            )
        if re.search(r"\bwalltime=[^{]", asked):
            limits = replace(limits, max_walltime=None)
        exclusive = "-n" in dict(options) or bool(_EXCLUSIVE.search(asked))
        return replace(limits, whole_nodes=limits.whole_nodes or exclusive)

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

    def _add_queues_and_nodes(self, snapshot: Snapshot, server: Attributes) -> None:
        with self._parsing("qstat"):
            queues = self._read_queues()
        snapshot.partitions = {name: is_true(q.get("started")) for name, q in queues.items()}
        snapshot.lists_all_partitions = bool(queues)
        snapshot.default_partition = text_at(server, "default_queue")
        self._route_only = {name for name, queue in queues.items() if is_route_only(queue)}
        groups, exclusive = None, frozenset[str]()
        if any(is_true(queue.get("acl_group_enable")) for queue in queues.values()):
            with noting(snapshot.notes, "queues' acl_groups are taken to admit us"):
                groups = self.groups()
        with noting(snapshot.notes, "capacity is unknown"), self._parsing("pbsnodes"):
            exclusive = frozenset(self._add_nodes(snapshot, queues, server))
            if not snapshot.nodes:
                snapshot.nodes = None
                raise SchedulerError("pbsnodes shows no nodes")
        policy = Policy(server, queues, self.account.name, groups, self.cpus_resource, exclusive)
        snapshot.limits = policy.limits()

    def _to_jobs(self, records: Records, notes: list[str]) -> list[Job]:
        tool = self.settings.tool_attribute
        return to_jobs(records, self._request, self.account.name, tool, notes)

    def _parsing(self, program: str) -> contextlib.AbstractContextManager[None]:
        return parsing(self.product, program, _GARBLED)


def _queued_task(job_id: str, label: str, job: Attributes) -> QueuedTask:
    """A waiting job counts as held only once the user hold has put it in state H."""
    state, has_hold = job["job_state"], "u" in job.get("Hold_Types", "")
    waiting = state in _WAITING
    return QueuedTask(job_id, label, waiting, held=has_hold and (state == "H" or not waiting))
