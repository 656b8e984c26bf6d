"""The adapter for PBS Pro 18 and later, and for OpenPBS."""

import shutil
import time
from collections.abc import Iterator, Mapping, Set
from itertools import chain

from glideway.client.schedulers.base import PartialHistoryError, ended_glideins
from glideway.client.schedulers.command import IDS_PER_CALL, batches
from glideway.client.schedulers.parsing import noting
from glideway.client.schedulers.pbs.adapter import PbsFamily
from glideway.client.schedulers.pbs.jobs import JOB_ID, Records, select_request
from glideway.client.schedulers.pbs.nodes import (
    charge_exclusive_vnodes,
    exclusive_queues,
    pbs_nodes,
)
from glideway.client.schedulers.pbs.parse import (
    Attributes,
    PbsDocument,
    QueueAttributes,
    from_json,
    from_text,
    is_true,
    moment,
    queue_from_json,
    seconds,
)
from glideway.client.schedulers.pbs.submit import PBS_REFUSAL_CODES, Qsub
from glideway.client.snapshot import Job, Snapshot
from glideway.common.config.units import format_duration
from glideway.common.errors import SchedulerError
from glideway.common.runner import CommandError

MAX_HISTORY = 5 * IDS_PER_CALL
_DEFAULT_HISTORY_DURATION = 14 * 86400
_TOO_LARGE = "Insufficient amount of resource"
_SELECT = "#PBS -l select=1:ncpus={cpus}:mem={memory_mb}mb"


class Pbs(PbsFamily):
    """Reads the JSON output of qstat and pbsnodes, and finds ended jobs with qselect."""

    commands = ("qstat", "qselect", "pbsnodes", "pbs_rstat", "qsub", "qhold", "qrls", "qdel")
    product = "PBS Pro 18 or later, or OpenPBS"
    qsub = Qsub(
        size=(
            _SELECT + "{if_no_gpus}",
            _SELECT + ":ngpus={gpus}",
            "#PBS -l walltime={walltime_hms}",
        ),
        options="a:A:c:C:e:fhIj:J:k:l:m:M:N:o:p:P:q:r:R:S:u:v:VW:Xz",
        forbidden="CIJRuz",
        flags=("-f",),  # or else qsub leaves a background process, which handles later calls
    )
    cpus_resource = "ncpus"
    _request = staticmethod(select_request)

    @classmethod
    def installed(cls) -> bool:
        return all(map(shutil.which, ("qstat", "pbs_rstat")))

    def is_refusal(self, error: CommandError) -> bool:
        """Goes by qsub's exit code, unless that may be a wrapper's own, and else by its words."""
        from_qsub = any(line.startswith("qsub: ") for line in error.stderr.splitlines())
        if error.code in PBS_REFUSAL_CODES and from_qsub and not self.parse_job_ids(error.stdout):
            return True
        return super().is_refusal(error)

    def _list_jobs(self) -> Records:
        return queue_from_json(self.run("qstat", "-t", "-f", "-F", "json")).each_job()

    def _read_jobs(self, ended_since: float | None) -> tuple[Snapshot, Attributes]:
        notes: list[str] = []
        jobs = self._to_jobs(self._list_jobs(), notes)
        if self._may_gain_nodes():
            for job in jobs:
                job.never_starts = "" if _TOO_LARGE in job.never_starts else job.never_starts
        # After the queue, so that a job just submitted does not seem to begin in the future.
        status = self._qstat("-B")
        (server,) = status.servers.values()
        snapshot = Snapshot(time=status.timestamp, jobs=jobs, nodes=None, notes=notes)
        if ended_since is not None:
            with noting(snapshot.notes, "finished jobs are missing, also from `submitted`"):
                self._add_history(snapshot, server, ended_since)
        return snapshot, server

    def _may_gain_nodes(self) -> bool:
        """Cloud bursting adds nodes for jobs that the scheduler has just called too large."""
        kinds = self.settings.glideins.partitions.values() if self.settings.glideins else ()
        return not all(kind.check_limits for kind in kinds)

    def read_history(self, since: float) -> list[Job] | None:
        with self._parsing("qstat"):
            status = self._qstat("-B")
            (server,) = status.servers.values()
        if not is_true(server.get("job_history_enable")):
            return None
        notes: list[str] = []
        ids = self._ended_ids(since, "-u", self.account.name)
        jobs = ended_glideins(self._read_ended(ids, notes), since)
        kept = seconds(server.get("job_history_duration")) or _DEFAULT_HISTORY_DURATION
        if kept < status.timestamp - since:
            notes.append(f"PBS forgets jobs after {format_duration(kept)} (job_history_duration)")
        if len(ids) > MAX_HISTORY:
            notes.append(_too_many(ids))
        if notes:
            raise PartialHistoryError(notes[0], jobs)
        return jobs

    def _add_history(self, snapshot: Snapshot, server: Attributes, since: float) -> None:
        """Adds the jobs that ended since then."""
        if not is_true(server.get("job_history_enable")):
            raise SchedulerError("the server keeps no job history (job_history_enable)")
        ids = self._ended_ids(since)
        ended = self._read_ended(ids, snapshot.notes)
        snapshot.jobs = list({job.id: job for job in chain(snapshot.jobs, ended)}.values())
        if len(ids) > MAX_HISTORY:
            raise SchedulerError(_too_many(ids))

    def _ended_ids(self, since: float, *options: str) -> list[str]:
        """Has qselect pick the jobs that ended since then, as the history may hold millions."""
        changed = time.strftime("-tm.ge.%Y%m%d%H%M.%S", time.gmtime(since))
        ids = self.run("qselect", "-H", changed, *options).split()
        if not all(map(JOB_ID.fullmatch, ids)):
            raise SchedulerError("qselect printed something other than job ids")
        return ids

    def _read_ended(self, ids: list[str], notes: list[str]) -> Iterator[Job]:
        for batch in batches(ids[-MAX_HISTORY:]):
            with self._parsing("qstat"):
                listing = self._qstat("-x", "-t", "-E", ids=tuple(batch))
                ended = self._to_jobs(listing.each_job(), notes)
            asked = set(batch)  # any other record is forged, and could replace a live job
            yield from (job for job in ended if job.id in asked or job.array_id in asked)

    def _read_queues(self) -> QueueAttributes:
        return self._qstat("-Q").queues

    def _add_nodes(
        self, snapshot: Snapshot, queues: QueueAttributes, server: Attributes
    ) -> Set[str]:
        # Without -v, a host whose vnodes differ has the state "<various>".
        vnodes = from_json(self.run("pbsnodes", "-a", "-v", "-F", "json")).nodes
        reservations: Mapping[str, Attributes] = {}
        if any("resv" in vnode for vnode in vnodes.values()):
            with noting(snapshot.notes, "coming reservations and maintenance are unknown"):
                reservations = self.rarely("reservations", self._read_reservations)
        snapshot.nodes = list(pbs_nodes(vnodes, queues, reservations))
        charge_exclusive_vnodes(snapshot.jobs, vnodes)
        return exclusive_queues(vnodes, queues, server)

    def _read_reservations(self) -> Mapping[str, Attributes]:
        """Returns the reservations by id, with their times as numbers."""
        with self._parsing("pbs_rstat"):  # it prints nothing if it fails, and exits with 0
            listed = from_text(self.run("pbs_rstat", "-f"), "Resv ID")
            return {
                name: {**each, **{t: moment(each.get(t)) for t in ("reserve_start", "reserve_end")}}
                for name, each in listed.items()
            }

    def _qstat(self, *options: str, ids: tuple[str, ...] = ()) -> PbsDocument:
        return from_json(self.run("qstat", *options, "-f", "-F", "json", *ids))


def _too_many(ids: list[str]) -> str:
    return f"{len(ids)} ended, and only the last {MAX_HISTORY} are read"
