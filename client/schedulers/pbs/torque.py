"""The adapter for Torque 4 and later."""

import shutil
import time
from collections.abc import Set

from glideway.client.schedulers.pbs.adapter import PbsFamily
from glideway.client.schedulers.pbs.jobs import Records, nodes_request
from glideway.client.schedulers.pbs.nodes import torque_nodes
from glideway.client.schedulers.pbs.parse import (
    Attributes,
    QueueAttributes,
    from_text,
    from_xml,
    is_true,
    number,
    text_at,
)
from glideway.client.schedulers.pbs.submit import Qsub
from glideway.client.snapshot import Snapshot, State

_ONE_JOB_A_NODE = ("singlejob", "singletask")


class Torque(PbsFamily):
    """Reads the XML and text output of qstat and pbsnodes."""

    commands = ("qstat", "pbsnodes", "qsub", "qhold", "qrls", "qdel")
    product = "Torque 4 or later"
    qsub = Qsub(
        size=(
            "#PBS -l nodes=1:ppn={cpus}{if_no_gpus}",
            "#PBS -l nodes=1:ppn={cpus}:gpus={gpus}",
            "#PBS -l mem={memory_mb}mb",
            "#PBS -l walltime={walltime_hms}",
        ),
        options="a:A:b:c:C:d:D:e:EfF:hi:Ij:J:k:K:l:L:m:M:nN:o:p:P:q:r:S:t:T:u:v:Vw:W:xXz",
        forbidden="CIJPtuz",
    )
    cpus_resource = "procct"  # a limit on ncpus does not bind a job that asks with `nodes`
    _request = staticmethod(nodes_request)

    _alone: Set[str] = frozenset()  # the jobs of the latest reading that share no node

    @classmethod
    def installed(cls) -> bool:
        """Looks for qstat and pbsnodes, but rules out PBS and Slurm, which may have both too."""
        has = shutil.which
        return all(map(has, ("qstat", "pbsnodes"))) and not any(map(has, ("pbs_rstat", "squeue")))

    def _list_jobs(self) -> Records:
        output = self.run("qstat", "-t", "-x")
        if output.strip():
            return ((job["Job_Id"], job) for job in from_xml(output, "Job"))
        # Older releases print nothing for an empty queue, as a broken wrapper would.
        server = self._read_server()
        if is_true(server.get("query_other_jobs")) and int(server["total_jobs"]):
            raise ValueError("the server has jobs")
        return []

    def _read_jobs(self, ended_since: float | None) -> tuple[Snapshot, Attributes]:
        notes: list[str] = []
        jobs, server = (
            self._to_jobs(self._note_alone(self._list_jobs()), notes),
            self._read_server(),
        )
        snapshot = Snapshot(time=time.time(), jobs=jobs, nodes=None, notes=notes)
        if ended_since is not None:
            # A queue may keep them for longer than the server does.
            ages = (snapshot.time - job.ended_at for job in jobs if job.state is State.ENDED)
            if max([number(server.get("keep_completed")), *ages]) < snapshot.time - ended_since:
                snapshot.notes.append(
                    "finished jobs may be missing, also from `submitted`: "
                    "the server's keep_completed is shorter than the time between readings"
                )
        return snapshot, server

    def _note_alone(self, records: Records) -> Records:
        """Passes the records on, and keeps the ids of the jobs that want nodes of their own."""
        self._alone = alone = set[str]()
        for job_id, job in records:
            if text_at(job, "Resource_List.naccesspolicy").lower() in _ONE_JOB_A_NODE:
                alone.add(job_id)
            yield job_id, job

    def _read_server(self) -> Attributes:
        (server,) = from_text(self.run("qstat", "-B", "-f"), "Server").values()
        return server

    def _read_queues(self) -> QueueAttributes:
        return from_text(self.run("qstat", "-Q", "-f"), "Queue")

    def _add_nodes(
        self, snapshot: Snapshot, queues: QueueAttributes, server: Attributes
    ) -> Set[str]:
        listed = from_xml(self.run("pbsnodes", "-x"), "Node")
        snapshot.nodes = list(torque_nodes(listed, queues, snapshot.jobs, self._alone))
        defaults = {name: {**server, **queue} for name, queue in queues.items()}
        policies = {n: d.get("resources_default.naccesspolicy", "") for n, d in defaults.items()}
        return {name for name, rule in policies.items() if rule.lower() in _ONE_JOB_A_NODE}
