"""Runs Glideway's contract suite on the adapter, with toyq's own code answering its commands."""

import pytest
import toyq
from glideway_toyq import Toyq

from glideway.client.schedulers.testing import StandIn, SubmittingContract
from glideway.common.runner import CommandError

TOYQ_STATES = {"idle": "waiting", "held": "held", "running": "running"}
MODEL_STATES = {"waiting": "idle", "held": "held", "running": "running", "ended": "cancelled"}


def as_toyq_job(task):
    return {
        "id": task.number,
        "name": task.name,
        "user": toyq.USER if task.own else "someone-else",
        "state": TOYQ_STATES.get(task.state, "ended"),
        "cpus": task.cpus,
        "memory": task.memory_mb,
        "walltime": task.walltime,
        "submitted": task.submitted_at,
        "started": task.started_at,
        "ended": task.ended_at,
        "exit_code": {"done": 0, "failed": 1}.get(task.state),
    }


class ToyqStandIn(StandIn):
    scheduler = Toyq
    lacks = frozenset({"arrays", "gpus", "several nodes", "dependent", "error"})
    directive = "#TOYQ --walltime=60"

    def answer(self, command, env, stdin):
        """Copies the model into a toyq queue, runs the command on it, and copies changes back."""
        (machine,) = self.cluster.machines
        node = {"name": machine.name, "cpus": machine.cpus, "memory": machine.memory_mb}
        jobs = [as_toyq_job(task) for task in self.cluster.tasks]
        queue = {"served": self.cluster.now, "node": node, "jobs": jobs}
        if command[1] == "submit":
            self.before_submission(command)
        try:
            return toyq.execute(queue, command[1:], stdin, self.cluster.now)
        except toyq.Failure as failure:
            raise CommandError("toyq", "exited with code 1", 1, str(failure)) from None
        finally:
            self.copy_back(jobs)

    def copy_back(self, jobs):
        for job in jobs[len(self.cluster.tasks) :]:
            size = {"cpus": job["cpus"], "memory_mb": job["memory"], "walltime": job["walltime"]}
            self.cluster.add("idle", age=0, own=True, name=job["name"], **size)
        for task, job in zip(self.cluster.tasks, jobs, strict=True):
            if not task.ended_at:
                task.state, task.ended_at = MODEL_STATES[job["state"]], job["ended"]


class TestToyq(SubmittingContract):
    @pytest.fixture
    def stand_in(self):
        return ToyqStandIn()
