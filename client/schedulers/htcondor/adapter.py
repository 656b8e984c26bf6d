"""The HTCondor adapter. The bindings run in its child processes, query.py and change.py."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from glideway.client.glidein_settings import Kind
from glideway.client.schedulers.base import PartialHistoryError, Scheduler, ended_glideins
from glideway.client.schedulers.command import make_log_dir, ours, writing_to
from glideway.client.schedulers.htcondor.description import (
    describe,
    leaves_the_pool,
    retire_test,
    script,
    script_file,
)
from glideway.client.schedulers.htcondor.messages import (
    DEFAULT_PARTITION,
    ChangeRequest,
    ChangeResult,
    JobList,
    ProbeRequest,
    ProbeResult,
    ReadRequest,
    SlotList,
    Topic,
)
from glideway.client.schedulers.launch import Launch
from glideway.client.schedulers.parsing import noting
from glideway.client.snapshot import Job, Limits, Snapshot, State
from glideway.common.errors import RejectedError, SchedulerError
from glideway.common.htcondor import child

QUERY_COMMAND = child.module_command("glideway.client.schedulers.htcondor.query")
CHANGE_COMMAND = child.module_command("glideway.client.schedulers.htcondor.change")
PROBE_COMMAND = child.module_command("glideway.client.schedulers.htcondor.gateways.probe")
# A variable `_CONDOR_X` overrides HTCondor's setting X. The child gets only those that find a
# daemon or authenticate to it, since others could change or break its answer.
_WITHHELD_VARIABLE = re.compile(
    r"_CONDOR_(?!(TOOL[._])?(SEC_|AUTH_SSL_|KERBEROS_|SCITOKENS_|TRUST_DOMAIN|UID_DOMAIN|NETWORK_"
    r"|ENABLE_IPV|CONDOR_HOST|COLLECTOR_HOST|SCHEDD_(HOST|NAME|(SUPER_)?ADDRESS_FILE)))",
    re.IGNORECASE,
)
CONFIG_FILES = ("/etc/condor/condor_config", "/usr/local/etc/condor_config")

T = TypeVar("T")


@dataclass(frozen=True)
class HTCondorSettings:
    """The table [htcondor] of a site's settings."""

    schedd: str | None = None
    collector: str | None = None
    partition_attribute: str | None = None
    machine_attribute: str | None = None  # None means the same as `partition_attribute`


class HTCondor(Scheduler):
    """Reads one schedd and the slots of its pool, and submits glideins to that schedd."""

    settings_class = HTCondorSettings
    walltime_step = 1
    options: HTCondorSettings
    fixed_options = ("schedd", "collector")
    shares_files = False
    gains_nodes = True  # jobs may flock or be routed
    # In order: the child's command, its request, jobs, nodes, and the key words of its errors.
    vocabulary = """
        python python3 P m glideway client schedulers htcondor query change
        topic queue history glideins slots schedd collector account since in_detail
            partition_attribute tool_attribute machine_attribute
        jobs cluster cluster_sizes time notes refusal id state partitions default count array_id
            cpus memory_mb gpus submitted_at eligible_at started_at ended_at succeeded walltime
            tool_text own uid label user never_starts factory node end_cause cancelled timed_out
            preempted out_of_memory node_failed passage gateway heard_at silent_since hold_reason
            beyond_retry leaving left_at known_seconds estimate
        nodes name total unused usable usage claimed reserved used disk_mb outages offers
            checks_memory
        limits denied max_walltime max_cpus max_memory_mb max_gpus min_cpus min_gpus cpu_step
            memory_per_cpu_mb whole_nodes cpu_factor amount pool largest slot
        s exited with code signal gave no full answer within command_timeout cut-off or garbled
            the knows failed to connect communication fetch ads from authenticate condor_q
            condor_history condor_status
    """

    @classmethod
    def installed(cls) -> bool:
        """Looks for `condor_q` or a configuration file, since the bindings come with Glideway."""
        if shutil.which("condor_q"):
            return True
        named = os.environ.get("CONDOR_CONFIG")
        return any(os.path.isfile(path) for path in ([named] if named else CONFIG_FILES))  # noqa: PTH113

    def read(self, ended_since: float | None) -> Snapshot:
        return self._read(ended_since, in_detail=False)

    def read_in_detail(self) -> Snapshot:
        snapshot = self._read(None, in_detail=True)
        if snapshot.jobs or snapshot.nodes:
            snapshot.partitions = {}  # no empty `default` beside the real groups
        return snapshot

    def _read(self, ended_since: float | None, in_detail: bool) -> Snapshot:
        with ThreadPoolExecutor(1) as background:
            slots = background.submit(self._ask, "slots", SlotList, in_detail=in_detail)
            queue = self._ask("queue", JobList, in_detail=in_detail)
        snapshot = Snapshot(
            time=queue.time,
            jobs=queue.jobs,
            nodes=None,
            partitions={DEFAULT_PARTITION: True},
            notes=queue.notes,
            default_partition=DEFAULT_PARTITION,
        )
        with noting(snapshot.notes, "capacity is unknown"):
            snapshot.nodes, limits = slots.result().nodes, slots.result().limits
            # They are the whole pool's, as nothing keeps a job to the slots of its partition.
            snapshot.limits = dict.fromkeys(snapshot.partition_names(), limits)
        if ended_since is not None:
            history = self._history(ended_since)
            snapshot.jobs = with_ended(queue, history)
            snapshot.notes += history.notes
        return snapshot

    def read_history(self, since: float) -> list[Job] | None:
        history = self._ask("glideins", JobList, since)
        by_id = {job.id: job for job in history.jobs}  # one may have been in the queue as well
        jobs = ended_glideins(by_id.values(), 0)  # an evicted one ended before it left the queue
        if history.notes:
            raise PartialHistoryError(history.notes[0], jobs)
        return jobs

    def render(self, launch: Launch) -> str:
        return f"{self._describe(launch)}\n# {script_file(launch)}\n{script(launch)}"

    def submit(self, launch: Launch) -> str:
        change = ChangeRequest(self._request("queue"), self._describe(launch))
        make_log_dir(launch)
        file = script_file(launch)
        with writing_to(file):
            file.touch(0o700)
            file.write_bytes(script(launch).encode())
        result = self._change("HTCondor's submission", change)
        if result.refusal is not None:
            raise RejectedError(f"HTCondor queued nothing: {' '.join(result.refusal.split())}")
        return result.cluster

    def limits_for(self, kind: Kind, queue: str, snapshot: Snapshot) -> Limits:
        return Limits() if leaves_the_pool(kind) else super().limits_for(kind, "", snapshot)

    def test_submit(self, launch: Launch) -> str | None:
        """Logs in to the kind's gateway. The local schedd cannot be asked."""
        if not (gateway := launch.kind.gateway):
            return None
        self._describe(launch)
        token = launch.kind.gateway_token_file
        timeout, walltime = self.settings.network_timeout, launch.shape.walltime
        request = ProbeRequest(gateway, str(token or ""), timeout, launch.queue, walltime)
        name = "the login to the gateway"
        result = child.ask(
            self.runner, PROBE_COMMAND, request, ProbeResult, name=name, unset=_withheld()
        )
        if result.refusal is not None:
            raise RejectedError(" ".join(result.refusal.split()))
        return result.answer

    def cancel_pending(self, jobs: Sequence[Job]) -> None:
        self._remove(jobs, only_pending=True)

    def remove(self, jobs: Sequence[Job]) -> None:
        self._remove(jobs, only_pending=False)

    def retire_test(self, tag: str, kind: Kind, log_dir: Path) -> str | None:
        return retire_test(kind)

    def ask_to_retire(self, jobs: Sequence[Job], log_dir: Path) -> None:
        if tags := {job.id: job.label for job in ours(jobs)}:
            where = self._request("queue")
            change = ChangeRequest(where, tags=tags, only_pending=False, retire=True)
            self._change("HTCondor's edit of glideins", change)

    def _remove(self, jobs: Sequence[Job], only_pending: bool) -> None:
        """Removes glideins by id. A reading never groups them, so each id names exactly one."""
        if tags := {job.id: job.label for job in ours(jobs)}:
            change = ChangeRequest(self._request("queue"), tags=tags, only_pending=only_pending)
            self._change("HTCondor's removal", change)

    def _describe(self, launch: Launch) -> str:
        return describe(launch, self.options.partition_attribute)

    def _history(self, since: float) -> JobList:
        try:
            return self._ask("history", JobList, since)
        except SchedulerError as error:
            return JobList([], notes=[f"`submitted` may miss jobs that have ended: {error}"])

    def _request(self, topic: Topic, since: float = 0, in_detail: bool = False) -> ReadRequest:
        site, tool = self.options, self.settings.tool_attribute
        where = site.schedd, site.collector, site.partition_attribute
        return ReadRequest(
            topic, *where, self.account.name, since, tool, site.machine_attribute, in_detail
        )

    def _ask(
        self, topic: Topic, answer_type: type[T], since: float = 0, in_detail: bool = False
    ) -> T:
        request, name = self._request(topic, since, in_detail), f"HTCondor's {topic} query"
        return child.ask(
            self.runner,
            QUERY_COMMAND,
            request,
            answer_type,
            name=name,
            as_argument=True,
            unset=_withheld(),
        )

    def _change(self, name: str, change: ChangeRequest) -> ChangeResult:
        return child.ask(
            self.runner, CHANGE_COMMAND, change, ChangeResult, name=name, unset=_withheld()
        )


def with_ended(queue: JobList, history: JobList) -> list[Job]:
    """The queue's jobs, plus as many ended ones as bring each cluster to its submitted size.

    A job that ends between the two queries is in both answers, and ids cannot show that, since a
    group in the queue does not name its members. So where a cluster would grow past its size,
    the jobs that ended last are left out.
    """
    sizes = history.cluster_sizes | queue.cluster_sizes
    jobs = [job for job in queue.jobs if job.state is not State.ENDED]
    listed: Counter[str] = Counter()
    for job in jobs:
        listed[job.array_id] += job.count
    ids = {job.id for job in jobs}
    for job in reversed(history.jobs):
        if job.id not in ids and listed[job.array_id] < sizes.get(job.array_id, 1):
            ids.add(job.id)
            listed[job.array_id] += 1
            jobs.append(job)
    examples = {job.array_id: job for job in queue.jobs + jobs}
    return jobs + [
        _ended_earlier(job, missing)
        for cluster, job in examples.items()
        if (missing := sizes.get(cluster, 1) - listed[cluster]) > 0
    ]


def _ended_earlier(sibling: Job, count: int) -> Job:
    """A placeholder that counts the jobs of a cluster that are in neither answer."""
    return Job(
        id=f"{sibling.array_id}.ended",
        array_id=sibling.array_id,
        state=State.ENDED,
        count=count,
        partitions=sibling.partitions,
        submitted_at=sibling.submitted_at,
        own=sibling.own,
        label=sibling.label,
    )


def _withheld() -> tuple[str, ...]:
    return tuple(filter(_WITHHELD_VARIABLE.match, os.environ))
