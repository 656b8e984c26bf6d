"""The real local queue and its database, with the model in place of the dispatcher."""

from contextlib import contextmanager

from glideway.client.schedulers.local.adapter import Local
from glideway.client.schedulers.local.model import EndReason, Phase
from glideway.client.schedulers.local.queue import LocalQueue
from glideway.client.schedulers.local.settings import LocalSettings
from glideway.client.schedulers.local.table import open_table
from glideway.client.settings import ClientSettings
from tests.client.schedulers.standins import StandIn

OUTCOMES = {"done": EndReason.EXITED, "failed": EndReason.EXITED, "cancelled": EndReason.CANCELLED}
SHARED_FIELDS = ("name", "cpus", "memory_mb", "gpus", "walltime")


def row(place, task):
    return {
        "id": place,
        "spec": 0,
        "token": "",
        "state": Phase.ENDED if task.ended_at else task.state,
        "submitted_at": task.submitted_at,
        "eligible_at": None if task.state == "held" else task.submitted_at,
        "started_at": task.started_at or None,
        "ended_at": task.ended_at or None,
        "outcome": OUTCOMES.get(task.state),
        "exit_code": {"done": 0, "failed": 1}.get(task.state),
        **{field: getattr(task, field) for field in SHARED_FIELDS},
    }


class Commands(StandIn):
    """Each transaction is a call. A job's id is its task's place in the cluster's list."""

    lacks = frozenset({"commands", "arrays", "several nodes", "other users", "dependent", "error"})
    directive = "module load python"
    _frozen = False
    _written = False

    def adapter(self, state_dir, **settings):
        system, (machine,) = self, self.cluster.machines

        class Queue(LocalQueue):
            def _used(self):
                return True

            @contextmanager
            def _table(self):
                with open_table(self.folder) as table, table.transaction(), system.mirrored(table):
                    self._resize(table)
                    yield table

        class Adapter(Local):
            queue = Queue(state_dir, LocalSettings(**size(machine)))

        return Adapter(ClientSettings(site="cedar", state_dir=state_dir, **settings), self)

    def freeze(self):
        self._frozen = True

    @contextmanager
    def mirrored(self, table):
        if self._frozen and self._written:
            yield
            return
        self.before_call(["transaction"])
        self.calls.append(["transaction"])
        table._database.execute("DELETE FROM jobs")
        for place, task in enumerate(self.cluster.tasks, 1):
            table._insert("jobs", row(place, task))
        self._written = True
        yield
        for job in table.jobs(0):
            if job.id > len(self.cluster.tasks):
                fields = {field: getattr(job, field) for field in SHARED_FIELDS}
                self.cluster.add("idle", age=0, own=True, **fields)
            elif job.stopping_at:
                task = self.cluster.tasks[job.id - 1]
                task.state, task.ended_at = "cancelled", self.cluster.now


def size(machine):
    return {"cpus": machine.cpus, "memory": machine.memory_mb, "gpus": machine.gpus}
