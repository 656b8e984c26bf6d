"""What the stand-ins for PBS and Torque share: qsub, holds and qdel."""

import getopt
import re

from glideway.client.schedulers.base import Account
from glideway.common.runner import CommandError
from tests.client.schedulers.standins import StandIn

ENDED = ("done", "failed", "cancelled")
EXIT_CODES = {"done": 0, "failed": 1}
HOLDS = {"held": "u", "dependent": "s", "error": "s"}


def hms(seconds):
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


class Family(StandIn):
    directive = "#PBS -A physics"
    name_pattern = size_pattern = qsub_flags = ""

    def __init__(self, cluster):
        super().__init__(cluster)
        self.shows_others = True
        self.keeps_history = True
        self.server, self.queues = {}, {}  # more attributes, and more queues
        self.uncheckpointed, self.held_running = set(), set()

    def adapter(self, state_dir, **settings):
        adapter = super().adapter(state_dir, **settings)
        adapter.account = Account(1000, "pilot")
        return adapter

    def answer(self, command, env, stdin):
        program, *words = command
        if program == "qsub":
            self.before_submission(command)
            return self.qsub(words, stdin)
        if program in ("qhold", "qrls"):
            assert words[:2] == ["-h", "u"]
            return self.change(program, words[2:])
        if program == "qdel":
            return self.change(program, words)
        return self.show(command, env)

    def all_queues(self):
        usual = {"queue_type": "Execution", "enabled": "True", "started": "True"}
        return {name: usual | more for name, more in ({"main": {}} | self.queues).items()}

    def id(self, task):
        return f"{task.number}{'' if task.index is None else f'[{task.index}]'}.head"

    def visible(self):
        return [task for task in self.cluster.tasks if task.own or self.shows_others]

    def running_on(self, machine):
        first = machine is self.cluster.machines[0]
        return [task for task in self.cluster.tasks if first and task.state == "running"]

    def common(self, task, ended_letter):
        letter = {"idle": "Q", "running": "R"}.get(task.state, "H")
        return {
            "Job_Name": task.name,
            "Job_Owner": f"{'pilot' if task.own else 'alice'}@login1",
            "job_state": ended_letter if task.state in ENDED else letter,
            "queue": task.queue,
            "server": "head",
            "Hold_Types": "u" if task.number in self.held_running else HOLDS.get(task.state, "n"),
            **({"exec_host": f"{self.cluster.machines[0].name}/0"} if task.started_at else {}),
        }

    def qsub(self, words, script):
        pairs, operands = getopt.getopt(words, "A:c:e:j:k:l:N:o:q:r:S:" + self.qsub_flags)
        options = dict(pairs)
        assert not operands
        if not re.fullmatch(self.name_pattern, options["-N"]):
            raise CommandError("qsub", "exited with code 2", 2, "qsub: illegal -N value\n")
        if options.get("-q", "main") != "main":
            raise CommandError("qsub", "exited with code 170", 170, "qsub: Unknown queue\n")
        size = {k: int(v) for k, v in re.search(self.size_pattern, script).groupdict(0).items()}
        (task,) = self.cluster.add("idle", age=0, own=True, name=options["-N"], **size)
        if options.get("-c") == "n":
            self.uncheckpointed.add(task.number)
        return f"{self.id(task)}\n"

    def change(self, program, ids):
        live = {self.id(task): task for task in self.cluster.tasks if task.state not in ENDED}
        for task in (live[job_id] for job_id in ids if job_id in live):
            if program == "qdel":
                task.state, task.ended_at = "cancelled", self.cluster.now
            elif program == "qrls":
                self.held_running.discard(task.number)
                task.state = "idle" if task.state == "held" else task.state
            elif task.state == "running" and task.number in self.uncheckpointed:
                self.held_running.add(task.number)
            else:
                task.state = "held"  # a running job is checkpointed and requeued
        if gone := [f"{program}: Unknown Job Id {id}\n" for id in ids if id not in live]:
            raise CommandError(program, "exited with code 153", 153, "".join(gone))
        return ""
