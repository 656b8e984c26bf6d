"""HTCondor, through its bindings. They run in child processes, which can be ended if they hang."""

import os
import re
import shutil
import sys
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from glideway.client.schedulers.base import Scheduler
from glideway.client.schedulers.command import make_log_dir, ours, writing_to
from glideway.client.schedulers.htcondor.description import describe, script, script_file
from glideway.client.schedulers.htcondor.settings import HTCondorSettings
from glideway.client.schedulers.launch import Launch
from glideway.client.schedulers.parsing import noting
from glideway.client.snapshot import Job, Node, Snapshot, State
from glideway.common.errors import RejectedError, SchedulerError

DEFAULT_PARTITION = "default"
QUERY_COMMAND = (sys.executable, "-P", "-m", "glideway.client.schedulers.htcondor.query")
CHANGE_COMMAND = (sys.executable, "-P", "-m", "glideway.client.schedulers.htcondor.change")
CONFIG_FILES = ("/etc/condor/condor_config", "/usr/local/etc/condor_config")

# Of the settings that the environment can override, only these find a daemon or let us in.
_FOREIGN_OVERRIDE = re.compile(
    r"_CONDOR_(?!(TOOL[._])?(SEC_|AUTH_SSL_|KERBEROS_|SCITOKENS_|TRUST_DOMAIN|UID_DOMAIN|NETWORK_"
    r"|ENABLE_IPV|CONDOR_HOST|COLLECTOR_HOST|SCHEDD_(HOST|NAME|(SUPER_)?ADDRESS_FILE)))",
    re.IGNORECASE,
)

Topic = Literal["queue", "history", "slots"]


class Question(Struct):
    """For the child process in query.py."""

    topic: Topic
    schedd: str | None = None
    collector: str | None = None
    partition_attribute: str | None = None
    account: str = ""
    since: float = 0
    tool_attribute: str | None = None
    machine_attribute: str | None = None
    in_detail: bool = False


class Listing(Struct):
    """Jobs of the queue or of the history. The `array_id` of each is its cluster."""

    jobs: list[Job]
    cluster_sizes: dict[str, int] = {}  # as submitted; 1 where unlisted
    time: float = 0
    notes: list[str] = []


class Change(Struct):
    """For the child process in change.py: a description to submit, or else jobs to remove."""

    where: Question
    description: str = ""
    tags: dict[str, str] = {}  # by job id
    only_pending: bool = True


class Outcome(Struct):
    cluster: str = ""
    refusal: str | None = None


Answer = TypeVar("Answer")


class HTCondor(Scheduler):
    settings_class = HTCondorSettings
    options: HTCondorSettings
    shares_files = False
    # A line each: the child's command, its request, jobs, nodes, and the key words of its errors.
    vocabulary = """
        python python3 P m glideway client schedulers htcondor query change
        topic queue history slots schedd collector account since in_detail partition_attribute
            tool_attribute machine_attribute
        jobs cluster cluster_sizes time notes refusal id state partitions default count array_id
            cpus memory_mb gpus submitted_at eligible_at started_at ended_at succeeded walltime
            tool_text own uid label factory
        name total unused usable usage claimed reserved used disk_mb
        s exited with code signal gave no full answer within command_timeout cut-off or garbled
            the knows failed to connect communication fetch ads from authenticate condor_q
            condor_history condor_status
    """

    @classmethod
    def installed(cls) -> bool:
        """The bindings come with Glideway, so they prove nothing."""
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
            slots = background.submit(self._ask, "slots", list[Node], in_detail=in_detail)
            queue = self._ask("queue", Listing, in_detail=in_detail)
        snapshot = Snapshot(
            time=queue.time, jobs=queue.jobs, nodes=None, partitions={DEFAULT_PARTITION: True}
        )
        with noting(snapshot.notes, "capacity is unknown"):
            snapshot.nodes = slots.result()
        if ended_since is not None:
            history = self._history(ended_since)
            snapshot.jobs = with_ended(queue, history)
            snapshot.notes += history.notes
        return snapshot

    def render(self, launch: Launch) -> str:
        return f"{self._describe(launch)}\n# {script_file(launch)}\n{script(launch)}"

    def submit(self, launch: Launch) -> str:
        change = Change(self._question("queue"), self._describe(launch))
        make_log_dir(launch)
        file = script_file(launch)
        with writing_to(file):
            file.touch(0o700)
            file.write_bytes(script(launch).encode())
        outcome = self._change("HTCondor's submission", change)
        if outcome.refusal is not None:
            raise RejectedError(f"HTCondor queued nothing: {' '.join(outcome.refusal.split())}")
        return outcome.cluster

    def cancel_pending(self, jobs: Sequence[Job]) -> None:
        self._remove(jobs, only_pending=True)

    def remove(self, jobs: Sequence[Job]) -> None:
        self._remove(jobs, only_pending=False)

    def _remove(self, jobs: Sequence[Job], only_pending: bool) -> None:
        """A reading lists glideins one by one, so each id names exactly one."""
        if tags := {job.id: job.label for job in ours(jobs)}:
            change = Change(self._question("queue"), tags=tags, only_pending=only_pending)
            self._change("HTCondor's removal", change)

    def _describe(self, launch: Launch) -> str:
        return describe(launch, self.options.partition_attribute)

    def _history(self, since: float) -> Listing:
        try:
            return self._ask("history", Listing, since)
        except SchedulerError as error:
            return Listing([], notes=[f"`submitted` may miss jobs that have ended: {error}"])

    def _question(self, topic: Topic, since: float = 0, in_detail: bool = False) -> Question:
        site, tool = self.options, self.settings.tool_attribute
        where = site.schedd, site.collector, site.partition_attribute
        return Question(
            topic, *where, self.account.name, since, tool, site.machine_attribute, in_detail
        )

    def _ask(
        self, topic: Topic, kind: type[Answer], since: float = 0, in_detail: bool = False
    ) -> Answer:
        question = msgspec.json.encode(self._question(topic, since, in_detail)).decode()
        return self._run(f"HTCondor's {topic} query", [*QUERY_COMMAND, question], kind)

    def _change(self, name: str, change: Change) -> Outcome:
        return self._run(name, CHANGE_COMMAND, Outcome, msgspec.json.encode(change).decode())

    def _run(
        self, name: str, command: Sequence[str], kind: type[Answer], stdin: str = ""
    ) -> Answer:
        try:
            output = self.runner.run(
                command,
                unset=tuple(filter(_FOREIGN_OVERRIDE.match, os.environ)),
                name=name,
                stdin=stdin,
            )
            return msgspec.json.decode(output, type=kind)
        except msgspec.DecodeError as error:
            raise SchedulerError(f"{name} gave a cut-off or garbled answer ({error})") from None


def with_ended(queue: Listing, history: Listing) -> list[Job]:
    """The queue, and the ended jobs that bring each cluster to the size it was submitted with.

    A job that ends between the two queries is in both, and a group of the queue does not name
    its members. So the cluster's size decides, and the latest to end are the ones left out.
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
        _long_gone(job, missing)
        for cluster, job in examples.items()
        if (missing := sizes.get(cluster, 1) - listed[cluster]) > 0
    ]


def _long_gone(sibling: Job, count: int) -> Job:
    """Only to be counted: how and when they ran is not known."""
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
