"""Counts a job once if the job router has copied it within the schedd."""

from classad2 import ClassAd

from glideway.client.snapshot import Job, State
from glideway.common.htcondor.values import text

ATTRIBUTES = ["RoutedToJobId", "RoutedFromJobId"]


class Routes:
    """Pairs the originals and the copies among the jobs of one listing.

    Each must name the other, since an id alone may be that of a job in another schedd. The schedd
    cannot group jobs that name different ids, so each is a Job of its own.
    """

    def __init__(self) -> None:
        self._originals: dict[tuple[str, str], Job] = {}  # by the original's id and the copy's
        self._copies: dict[tuple[str, str], Job] = {}

    def add(self, job: Job, ad: ClassAd) -> None:
        copy, original = (text(ad, name) for name in ATTRIBUTES)
        if copy:
            self._originals[job.id, copy] = job
        if original:
            self._copies[original, job.id] = job

    def without_copies(self, jobs: list[Job]) -> list[Job]:
        """Drops the copies, and gives each original the size and partition of its copy.

        The original is the one to keep: it was submitted, and removing it removes both.
        """
        dropped = set()
        for pair in reversed(self._copies):  # the newest first, as a copy may be routed again
            if original := self._originals.get(pair):
                _take_over(original, self._copies[pair])
                dropped.add(pair[1])
        return [job for job in jobs if job.id not in dropped]


def _take_over(original: Job, copy: Job) -> None:
    original.cpus, original.memory_mb, original.gpus = copy.cpus, copy.memory_mb, copy.gpus
    original.partitions, original.walltime = copy.partitions, copy.walltime
    original.node = copy.node
    if (original.state, copy.state) == (State.IDLE, State.RUNNING):  # the router has yet to look
        original.state, original.started_at = copy.state, copy.started_at
