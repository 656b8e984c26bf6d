"""Moves samples from the drop folder into reports.

Any user can write to that folder, so a sample is accepted only if its file belongs to the owner of
the job that it describes.
"""

from pathlib import Path

from msgspec.structs import replace

from glideway.client.jobwatch import drop
from glideway.client.snapshot import Job, Snapshot, State
from glideway.common.errors import ConfigError
from glideway.common.messages.fields import MAX_COUNT
from glideway.common.messages.jobwatch import MAX_SAMPLES, MAX_TRACES, Request, Trace
from glideway.common.messages.report import CLOCK_TOLERANCE, Report

_MAX_REMEMBERED = 10_000


class Collector:
    """The client's side of the drop folder. Each cycle calls `fill`, and then `clear`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._taken: list[Path] = []
        self._owners: dict[str, tuple[int, str]] = {}  # by job id: its owner's uid and its cluster
        self._running: dict[tuple[str, str], Trace] = {}  # by job id and node

    def fill(self, report: Report, snapshot: Snapshot | None) -> None:
        """Adds the waiting samples to a report.

        If the queue could not be read, the jobs' owners are unknown, so the files wait for the next
        cycle.
        """
        self._taken = []
        try:
            drop.check(self._folder)
            if snapshot and (refused := self._take(report, snapshot)):
                report.add_note(
                    f"{refused} files in `jobwatch_dir` were not samples from a job's owner"
                )
        except ConfigError as error:
            report.add_note(str(error))
        except OSError as error:
            report.add_note(f"cannot list `jobwatch_dir`: {error.strerror}")

    def clear(self) -> None:
        """Deletes the files that `fill` took. Call it once the report has been saved or sent.

        After a crash between the two, the samples are sent again, and the server ignores the
        repeats.
        """
        while self._taken:
            drop.remove(self._taken.pop())

    def _take(self, report: Report, snapshot: Snapshot) -> int:
        """Puts the oldest genuine samples in the report, and returns how many files it refused."""
        files = drop.oldest(self._folder, MAX_SAMPLES)
        jobs = {job.id: job for job in snapshot.jobs} if files or self._running else {}
        read_since = report.time - report.read_seconds - CLOCK_TOLERANCE
        traces: dict[tuple[str, str], Trace] = {}
        refused = 0
        for file in files:
            if not (found := drop.read(file)):
                refused += 1
            else:
                trace, about = found
                job, key = jobs.get(trace.id), (trace.id, trace.node)
                if self._is_genuine(trace, about.st_uid, job, snapshot.all_users):
                    if key not in traces and len(traces) == MAX_TRACES:
                        continue
                    traces[key] = _joined(traces.get(key), trace, job, report.time)
                elif not job and about.st_ctime > read_since:
                    continue  # its job may be newer than our reading of the queue
                else:
                    refused += 1
            self._taken.append(file)
        self._add_endings(traces, jobs, report.time)
        report.watched = list(traces.values())
        return refused

    def _add_endings(
        self, traces: dict[tuple[str, str], Trace], jobs: dict[str, Job], now: float
    ) -> None:
        """Marks watched jobs as ended once the queue shows that they are over.

        Where Slurm uses control groups, it kills the sampler before that can report the end itself.
        """
        self._running |= {key: replace(t, samples=[]) for key, t in traces.items() if t.id in jobs}
        for key, trace in list(self._running.items()):
            over = trace.id not in jobs or jobs[trace.id].state is State.ENDED
            if over and (key in traces or len(traces) < MAX_TRACES):
                traces[key] = replace(traces.get(key, trace), ended=True, collected=now)
                del self._running[key]

    def _is_genuine(self, trace: Trace, uid: int, job: Job | None, sees_all: bool) -> bool:
        """Whether a file of the user `uid` may be trusted for the job that it names.

        If Slurm hides other users' jobs from the client, the first user to send a sample for a job
        is taken to be its owner.
        """
        if len(trace.samples) > 1:
            return False
        if job and job.uid is not None:
            if job.uid != uid:
                return False
            if self._owners.get(trace.id, (uid,))[0] != uid:  # Slurm has used the id again
                del self._owners[trace.id]
        elif sees_all and trace.id not in self._owners:
            return False
        self._owners[trace.id] = claim = self._owners.pop(trace.id, (uid, trace.cluster))
        if len(self._owners) > _MAX_REMEMBERED:
            del self._owners[next(iter(self._owners))]
        return claim == (uid, trace.cluster)


def _joined(earlier: Trace | None, trace: Trace, job: Job | None, now: float) -> Trace:
    samples = (earlier.samples if earlier else []) + trace.samples
    return replace(
        trace, samples=samples, requested=_completed(trace.requested, job), collected=now
    )


def _completed(request: Request, job: Job | None) -> Request:
    """Fills in a missing memory request from the queue.

    A plain `srun` does not pass a default memory limit to its tasks, so the sampler cannot know it.
    """
    if request.memory_mb or not job or not job.cpus:
        return request
    return replace(request, memory_mb=min(job.memory_mb * request.cpus // job.cpus, MAX_COUNT))
