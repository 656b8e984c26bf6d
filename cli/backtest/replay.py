"""Replays a workload log to the server's predictors, as reports made by the client's own code.

Each user plays the router's account. So each has an account's predictor of their own, which sees
the whole site's numbers and that user's jobs, as if the client had been set to that user alone.
"""

from collections import defaultdict
from collections.abc import Iterator
from math import ceil

from glideway.cli.backtest.swf import LoggedJob, WorkloadLog
from glideway.client.monitoring.account import summarize_account
from glideway.client.monitoring.job_events import to_starts
from glideway.client.monitoring.metrics import summarize
from glideway.client.snapshot import Job, Node, Snapshot, State
from glideway.common.messages.account import AccountJobs
from glideway.common.messages.job_events import Start
from glideway.common.messages.report import Resources, Section
from glideway.server.prediction.account_features import Sent
from glideway.server.prediction.account_predictor import AccountPredictor
from glideway.server.prediction.predictor import Predictor

INTERVAL = 60
EPOCH = 86400  # added to the log's times, since a time of 0 means unknown in a snapshot
_SUBMIT, _START, _END = range(3)


def replay(trace: WorkloadLog) -> Iterator[tuple[float, float]]:
    """Yields each job's predicted p50 and p95, as of the last report before its submission."""
    cluster, site = _Cluster(trace), Predictor()
    accounts: dict[str, AccountPredictor] = defaultdict(lambda: AccountPredictor(site))
    sent: dict[str, Sent] = {}  # since the last report, for the users whose predictors have seen it
    for job in trace.jobs:
        for now in cluster.reports_until(_report_after(job.submit) - INTERVAL):
            active = cluster.active_users()
            for user in active:
                accounts[user].observe(now, cluster.account(user))
            site.observe(now, cluster.section(), cluster.starts())
            sent = dict.fromkeys(active, Sent())
        question = job.cpus, 0, job.walltime, EPOCH + job.submit
        if user := job.user:
            if (
                user not in sent
            ):  # a report without arrivals or starts matters only if it is the last
                accounts[user].observe(cluster.now, cluster.account(user))
                sent[user] = Sent()
            prediction = accounts[user].predict(*question, sent[user])
            sent[user] = sent[user].plus(1, job.cpus)
        else:
            prediction = site.predict(*question)
        assert prediction, "the predictor has seen a queue"
        yield prediction


def _report_after(time: float) -> int:
    """Returns the time of the first report that shows what happened at `time`."""
    return ceil(time / INTERVAL) * INTERVAL


def _events(jobs: list[LoggedJob]) -> Iterator[tuple[float, int, int]]:
    for index, job in enumerate(jobs):
        if job.wait is not None:
            yield job.submit, _SUBMIT, index
            yield job.submit + job.wait, _START, index
            yield job.submit + job.wait + job.run, _END, index


class _Cluster:
    """The cluster that the log describes, simulated forward from one report to the next."""

    def __init__(self, trace: WorkloadLog) -> None:
        self._trace = trace
        self._events = sorted(_events(trace.jobs), reverse=True)
        self._queue: dict[int, Job] = {}  # with the jobs that ended since the previous report
        self._arrived: list[Job] = []
        self._started: list[Job] = []
        self._ended: list[int] = []
        self._busy = self._most_busy = 0
        self.now = -1

    def reports_until(self, last: int) -> Iterator[int]:
        """Moves to each report up to `last`, skipping earlier ones in which nothing happened."""
        while self.now != EPOCH + last:
            time = min(last, _report_after(self._events[-1][0])) if self._events else last
            self._advance(time)
            self.now = EPOCH + time
            yield self.now

    def section(self) -> Section:
        return summarize(self._snapshot(), arrived={job.id for job in self._arrived})[0]

    def starts(self) -> list[Start]:
        return to_starts(self._started, self.now)

    def active_users(self) -> set[str]:
        """Returns the users whose jobs arrived or started since the previous report."""
        return {job.user for job in (*self._arrived, *self._started) if job.user}

    def account(self, user: str) -> AccountJobs:
        arrived = {job.id for job in self._arrived}
        return summarize_account(self._snapshot(), user, arrived, self._started).total

    def _advance(self, until: int) -> None:
        for index in self._ended:
            del self._queue[index]
        self._arrived, self._started, self._ended = [], [], []
        while self._events and self._events[-1][0] <= until:
            time, kind, index = self._events.pop()
            logged = self._trace.jobs[index]
            if kind == _SUBMIT:
                job = self._queue[index] = Job(
                    id=str(index),
                    state=State.IDLE,
                    partitions=(),
                    cpus=logged.cpus,
                    walltime=logged.walltime,
                    submitted_at=EPOCH + time,
                    user=logged.user,
                )
                self._arrived.append(job)
            elif kind == _START:
                job = self._queue[index]
                job.state, job.started_at = State.RUNNING, EPOCH + time
                self._started.append(job)
                self._busy += logged.cpus
            else:
                self._queue[index].state = State.ENDED
                self._ended.append(index)
                self._busy -= logged.cpus
        self._most_busy = max(self._most_busy, self._busy)

    def _snapshot(self) -> Snapshot:
        # Without a stated size, only the past may tell how large the machine is.
        total = self._trace.cpus or max(1, self._trace.nodes, self._most_busy)
        node = Node(
            name="machine",
            partitions=("all",),
            total=Resources(total),
            unused=Resources(max(0, total - self._busy)),
            usable=True,
        )
        return Snapshot(time=self.now, jobs=list(self._queue.values()), nodes=[node])
