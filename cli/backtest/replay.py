"""Replays a workload log to the server's predictor, as reports made by the client's own code."""

from collections.abc import Iterator
from math import ceil

from glideway.cli.backtest.swf import LoggedJob, WorkloadLog
from glideway.client.monitoring.job_events import to_starts
from glideway.client.monitoring.metrics import summarize
from glideway.client.snapshot import Job, Node, Snapshot, State
from glideway.common.messages.job_events import Start
from glideway.common.messages.report import Resources, Section
from glideway.server.prediction.predictor import Predictor

INTERVAL = 60
EPOCH = 86400  # added to the log's times, since a time of 0 means unknown in a snapshot
_SUBMIT, _START, _END = range(3)


def replay(trace: WorkloadLog) -> Iterator[tuple[float, float]]:
    """Yields each job's predicted p50 and p95, as of the last report before its submission."""
    cluster, predictor = _Cluster(trace), Predictor()
    for job in trace.jobs:
        for report in cluster.reports_until(_report_after(job.submit) - INTERVAL):
            predictor.observe(*report)
        prediction = predictor.predict(job.cpus, 0, job.walltime, EPOCH + job.submit)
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
    """The cluster that the log describes, simulated forward in time."""

    def __init__(self, trace: WorkloadLog) -> None:
        self._trace = trace
        self._events = sorted(_events(trace.jobs), reverse=True)
        self._queue: dict[int, Job] = {}
        self._time: int | None = None
        self._most_busy = 0

    def reports_until(self, last: int) -> Iterator[tuple[float, Section, list[Start]]]:
        """Yields the reports up to `last`, skipping earlier ones in which nothing happened."""
        while self._time != last:
            self._time = min(last, _report_after(self._events[-1][0])) if self._events else last
            arrived, started = self._advance(self._time)
            now = EPOCH + self._time
            snapshot = Snapshot(time=now, jobs=list(self._queue.values()), nodes=[self._node()])
            yield now, summarize(snapshot, arrived=arrived)[0], to_starts(started, now)
            self._queue = {i: j for i, j in self._queue.items() if j.state is not State.ENDED}

    def _advance(self, until: int) -> tuple[set[str], list[Job]]:
        """Applies the events up to `until`. Returns the ids submitted and the jobs started."""
        arrived, started = set(), []
        while self._events and self._events[-1][0] <= until:
            time, kind, index = self._events.pop()
            if kind == _SUBMIT:
                logged = self._trace.jobs[index]
                arrived.add(str(index))
                self._queue[index] = Job(
                    id=str(index),
                    state=State.IDLE,
                    partitions=(),
                    cpus=logged.cpus,
                    walltime=logged.walltime,
                    submitted_at=EPOCH + time,
                )
            elif kind == _START:
                job = self._queue[index]
                job.state, job.started_at = State.RUNNING, EPOCH + time
                started.append(job)
            else:
                self._queue[index].state = State.ENDED
        return arrived, started

    def _node(self) -> Node:
        busy = sum(job.cpus for job in self._queue.values() if job.state is State.RUNNING)
        self._most_busy = max(self._most_busy, busy)
        # Without a stated size, only the past may tell how large the machine is.
        total = self._trace.cpus or max(1, self._trace.nodes, self._most_busy)
        return Node(
            name="machine",
            partitions=("all",),
            total=Resources(total),
            unused=Resources(max(0, total - busy)),
            usable=True,
        )
