"""Slurm 24.11's commands. tests/system/ checks the adapter against the real ones."""

import itertools
import os
import pwd
import re
from collections import defaultdict

from tests.client.schedulers.standins import StandIn

CONFIG = """\
Configuration data as of {now}
MinJobAge               = 300 sec
PrivateData             = none
SlurmUser               = slurm(64030)
SLURM_VERSION           = 24.11.5
"""
STATES = {  # the state, its short form and the reason
    "idle": ("PENDING", "PD", "Priority"),
    "held": ("PENDING", "PD", "JobHeldUser"),
    "dependent": ("PENDING", "PD", "Dependency"),
    "error": ("PENDING", "PD", "InvalidAccount"),
    "running": ("RUNNING", "R", "None"),
    "done": ("COMPLETED", "CD", "None"),
    "failed": ("FAILED", "F", "NonZeroExitCode"),
    "cancelled": ("CANCELLED", "CA", "None"),
}
UNSET = {
    **dict.fromkeys(["tres-per-job", "tres-per-task", "tres-per-socket"], "N/A"),
    **dict.fromkeys(["Comment", "WCKey", "Account", "Reservation"], "(null)"),
    "NumNodes": 1,
    "NumTasks": 1,
    "Sockets": "*",
}
LISTING = ("all", "local", "noconvert", "Format")
SHOW = ["--all", "--local", "--details", "--oneliner", "show"]
PARTITION = {"PartitionName": "main", "Default": "YES", "MaxTime": "UNLIMITED", "State": "UP"}


def options(words, *known):
    """The long options by name, and the other words."""
    found = dict(word[2:].partition("=")[::2] for word in words if word.startswith("--"))
    assert found.keys() <= set(known), words
    return found, [word for word in words if not word.startswith("--")]


def table(layout, rows):
    """What `--Format=COLUMN:SUFFIX,...` prints."""
    columns = [part.split(":") for part in layout.split(",")]
    rows = itertools.chain([{name: name.upper() for name, _ in columns}], rows)
    return "".join("".join([f"{row[name]}{end}" for name, end in columns]) + "\n" for row in rows)


def records(entity, rows):
    """What `scontrol --oneliner show` prints."""
    lines = (" ".join(f"{key}={value}" for key, value in row.items()) + "\n" for row in rows)
    return "".join(lines) or f"No {entity}s in the system\n"


def is_pending(task):
    return STATES[task.state][0] == "PENDING"


def address(task):
    return str(task.number) if task.index is None else f"{task.number}_{task.index}"


def uid(task):
    return os.getuid() + (not task.own)


class Commands(StandIn):
    directive = "#SBATCH --account=physics"

    def __init__(self, cluster):
        super().__init__(cluster)
        self.before_signal = lambda: None  # between scancel's own listing and its signal
        self.held = set()  # addresses with no priority; a running job can be one
        self._own_ids = {}  # by address: of tasks that have left their array's record
        self._new_ids = itertools.count(5_000_000)

    def answer(self, command, env, stdin):
        program, *words = command
        if program == "sbatch":
            self.before_submission(command)
            return self.sbatch(words, stdin)
        assert env["SLURM_TIME_FORMAT"] == "%s"
        return getattr(self, program)(words)

    def squeue(self, words):
        given, _ = options(words, *LISTING, "states", "user", "jobs", "array")
        states = set(given.get("states", "PD,R").split(","))
        numbers = given.get("jobs") and set(map(int, given["jobs"].split(",")))
        records = (
            tasks
            for tasks in self._records(folded="array" not in given)
            if not states.isdisjoint(["all", *STATES[tasks[0].state][:2]])
            and int(given.get("user", uid(tasks[0]))) == uid(tasks[0])
            and (not numbers or tasks[0].number in numbers)
        )
        return table(given["Format"], map(self._job_row, records))

    def scontrol(self, words):
        if words == ["show", "config"]:
            return CONFIG.format(now=self.cluster.now)
        if words[:-1] == SHOW:
            queues = dict.fromkeys(
                task.queue for task in self.cluster.tasks if task.queue != "main"
            )
            others = [PARTITION | {"PartitionName": name, "Default": "NO"} for name in queues]
            nodes = map(self._node_row, self.cluster.machines)
            shown = {"node": nodes, "partition": [PARTITION, *others], "reservation": []}
            return records(words[-1], shown[words[-1]])
        action, addresses = words
        change = {"uhold": self.held.add, "release": self.held.discard}[action]
        for task in self._addressed(addresses.split(",")):
            change(address(task))
            if is_pending(task):
                task.state = "held" if action == "uhold" else "idle"
        return ""

    def scancel(self, words):
        given, addresses = options(words, "user", "state", "name")
        doomed = [
            task
            for task in self._addressed(addresses)
            if int(given.get("user", uid(task))) == uid(task)
            and given.get("name", task.name) == task.name
            and given.get("state") in (None, STATES[task.state][0])
        ]
        self.before_signal()
        for task in doomed:
            task.state, task.ended_at = "cancelled", self.cluster.now
        return ""

    def sbatch(self, words, script):
        given, _ = options(
            [*re.findall(r"^#SBATCH (\S+)$", script, re.MULTILINE), *words],
            *("partition", "parsable", "ignore-pbs", "no-requeue", "job-name", "output", "error"),
            *("array", "chdir", "nodes", "ntasks", "cpus-per-task", "mem", "gres", "time"),
        )
        tasks = self.cluster.add(
            "idle",
            tasks="array" in given and int(given["array"].removeprefix("0-")) + 1,
            age=0,
            own=True,
            name=given["job-name"],
            queue=given["partition"],
            cpus=int(given["cpus-per-task"]),
            memory_mb=int(given["mem"].removesuffix("M")),
            gpus=int(given.get("gres", "0").removeprefix("gpu:")),
            walltime=int(given["time"]) * 60,
        )
        return f"{tasks[0].number}\n"

    def _addressed(self, addresses):
        """An array's bare id stands for all of its tasks."""
        wanted = set(addresses)
        named = [t for t in self.cluster.tasks if {address(t), str(t.number)} & wanted]
        return [task for task in named if not task.ended_at]

    def _records(self, folded):
        """A task that starts or is changed gets a job id, but the last one keeps the array's."""
        families = defaultdict(list)
        for task in self.cluster.tasks:
            families[task.number].append(task)
        for family in families.values():
            together = [task for task in family if address(task) not in self._own_ids]
            leaving = [t for t in together if not is_pending(t) or address(t) in self.held]
            for task in leaving[: len(together) - 1]:
                self._own_ids[address(task)] = next(self._new_ids)
            together = [task for task in together if address(task) not in self._own_ids]
            apart = [task for task in family if address(task) in self._own_ids]
            if folded and is_pending(together[0]):
                yield together + list(filter(is_pending, apart))
                yield from ([task] for task in apart if not is_pending(task))
            else:
                yield from ([task] for task in family)

    def _job_row(self, tasks):
        task = tasks[0]
        indexes = "N/A" if task.index is None else ",".join(str(each.index) for each in tasks)
        hours, minutes = divmod(task.walltime // 60, 60)
        limit = f"{hours // 24}-{hours % 24:02}" if hours > 23 else hours
        deadline = task.started_at and task.started_at + task.walltime
        return UNSET | {
            "JobID": self._own_ids.get(address(task), task.number),
            "ArrayJobID": task.number,
            "ArrayTaskID": indexes,
            "UserID": uid(task),
            "UserName": pwd.getpwuid(os.getuid()).pw_name if task.own else "somebody",
            "Name": task.name,
            "State": STATES[task.state][0],
            "Reason": ",".join(dict.fromkeys(STATES[each.state][2] for each in tasks)),
            "PriorityLong": 0 if task.state == "held" or address(task) in self.held else 100,
            "Partition": task.queue,
            "SubmitTime": task.submitted_at,
            "EligibleTime": "N/A" if task.state in ("held", "dependent") else task.submitted_at,
            "StartTime": task.started_at or task.ended_at or "N/A",
            "EndTime": task.ended_at or deadline or "N/A",
            "TimeLimit": f"{limit}:{minutes:02}:00" if hours else f"{minutes}:00",
            "BatchHost": self.cluster.machines[0].name if task.started_at else "n/a",
            "NumCPUs": task.cpus,
            "tres-alloc": f"cpu={task.cpus},mem={task.memory_mb}M,node=1,billing={task.cpus}",
            "tres-per-node": f"gres/gpu:{task.gpus}" if task.gpus else "N/A",
        }

    def _node_row(self, machine):
        here = self.cluster.tasks if machine is self.cluster.machines[0] else []
        running = [task for task in here if task.state == "running"]
        busy = sum(task.cpus for task in running)
        return {
            "NodeName": machine.name,
            "CoresPerSocket": machine.cpus,
            "CPUAlloc": busy,
            "CPUEfctv": machine.cpus,
            "CPUTot": machine.cpus,
            "Gres": f"gpu:a100:{machine.gpus}(S:0)" if machine.gpus else "(null)",
            "GresUsed": f"gpu:a100:{sum(task.gpus for task in running)}(IDX:N/A)",
            "RealMemory": machine.memory_mb,
            "AllocMem": sum(task.memory_mb for task in running),
            "Sockets": 1,
            "State": ("MIXED" if busy else "IDLE") + "+DRAIN" * machine.closed,
            "Partitions": "main",
        }
