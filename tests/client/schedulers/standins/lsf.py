"""LSF 10.1. The JSON follows the captures; no capture backs the tables."""

import json
import os
import pwd
import re
import shlex
import time

from glideway.common.runner import CommandError
from tests.client.schedulers.standins import StandIn

ME = pwd.getpwuid(os.getuid()).pw_name
STATES = {"idle": "PEND", "dependent": "PEND", "held": "PSUSP", "running": "RUN"}
STATES |= {"suspended": "USUSP", "done": "DONE", "failed": "EXIT", "cancelled": "EXIT"}
REASONS = {
    "idle": "There are no suitable hosts for the job;",
    "dependent": "Job dependency condition not satisfied;",
    "held": "Job was suspended by the user while pending;",
}
SIGNALS = {
    "bstop": {"idle": "held", "dependent": "held", "running": "suspended"},
    "bresume": {"held": "idle", "suspended": "running"},
    "bkill": dict.fromkeys(("idle", "dependent", "held", "running", "suspended"), "cancelled"),
}
QUEUE = """
QUEUE: main
  -- For normal jobs.  This is the default queue.

PARAMETERS/STATISTICS
PRIO NICE STATUS          MAX JL/U JL/P JL/H NJOBS  PEND   RUN SSUSP USUSP  RSV PJOBS
 30    0  Open:Active       -    -    -    -     0     0     0     0     0    0     0

USERS: all
HOSTS:  compute/
"""


def listing(command, kind, records):
    document = {"COMMAND": command, kind: len(records), "RECORDS": records}
    return json.dumps(document, indent=2, separators=(",", ":")).replace("/", "\\/") + "\n"


def address(task):
    return f"{task.number}[{task.index}]" if task.index else str(task.number)


class Commands(StandIn):
    lacks = frozenset({"error"})
    directive = "#BSUB -P physics"

    def __init__(self, cluster):
        super().__init__(cluster)
        self.parameters = {"CLEAN_PERIOD": 3600, "SECURE_JOB_INFO_LEVEL": 0}
        self.unit = "MB"
        self.queues, self.our_queues = QUEUE, ["main"]

    def answer(self, command, env, stdin):
        machines = self.cluster.machines
        match command:
            case ["bjobs", "-u", user, *ended, "-X", "-o", names, "-json"] if ended in ([], ["-a"]):
                return self.bjobs(user, ended, names.upper().split(), env)
            case ["bparams", "-a"]:
                lines = (f"\t{name} = {value}\n" for name, value in self.parameters.items())
                return "lsb.params configuration at Fri Dec 25 06:00:00 2026\n" + "".join(lines)
            case ["badmin", "showconf", "mbd"]:
                return f"MBD configuration at Fri Dec 25\n\tLSF_UNIT_FOR_LIMITS = {self.unit}\n"
            case ["bhosts", "-X", "-o", names, "-json"]:
                hosts = [{n: str(h[n]) for n in names.upper().split()} for h in self.hosts()]
                return listing("bhosts", "HOSTS", hosts)
            case ["bqueues", "-l"]:
                return self.queues
            case ["bqueues", "-w", "-u", user] if user == ME:
                rows = (f"{name}  30  Open:Active - - - - 0 0 0 0\n" for name in self.our_queues)
                return "QUEUE_NAME PRIO STATUS MAX JL/U JL/P JL/H NJOBS PEND RUN SUSP\n" + "".join(
                    rows
                )
            case ["bmgroup", "-r", "-w"]:
                return f"GROUP_NAME    HOSTS\ncompute      {' '.join(m.name for m in machines)} \n"
            case ["lshosts", "-w"]:
                rows = (
                    f"{m.name} X86_64 Xeon 12.5 {m.cpus} {gigabytes(m)} - Yes ()\n"
                    for m in machines
                )
                return "HOST_NAME type model cpuf ncpus maxmem maxswp server RESOURCES\n" + "".join(
                    rows
                )
            case ["lsload", "-w", "-I", "mem"]:
                rows = (f"{m.name}  ok  {gigabytes(m)}\n" for m in machines)
                return "HOST_NAME  status  mem\n" + "".join(rows)
            case ["bsub", *options]:
                self.before_submission(command)
                return self.bsub(options, stdin)
            case [program, *ids] if program in SIGNALS and ids:
                return self.signal(program, ids)
        raise AssertionError(command)

    def bjobs(self, user, ended, names, env):
        assert (env["TZ"], env["LSB_DISPLAY_YEAR"]) == ("UTC0", "Y")
        tasks = [t for t in self.cluster.tasks if ended or STATES[t.state] not in ("DONE", "EXIT")]
        records = (self.record(t) for t in tasks if user == "all" or (t.own and user == ME))
        return listing("bjobs", "JOBS", [{name: r[name] for name in names} for r in records])

    def record(self, task):
        def date(moment, mark=""):
            return time.strftime("%b %e %H:%M:%S %Y", time.gmtime(moment)) + mark if moment else ""

        memory = task.memory_mb / {"MB": 1, "GB": 1024}[self.unit]
        usage = f"mem={memory:.2f}" + (f":ngpus_physical={task.gpus:.2f}" if task.gpus else "")
        forecast = task.started_at and task.started_at + task.walltime
        return {
            "JOBID": str(task.number),
            "JOBINDEX": str(task.index or 0),
            "STAT": STATES[task.state],
            "USER": ME if task.own else "someone",
            "QUEUE": task.queue,
            "JOB_NAME": task.name + (f"[{task.index}]" if task.index else ""),
            "PROJ_NAME": "default",
            "PEND_REASON": REASONS.get(task.state, ""),
            "SUBMIT_TIME": date(task.submitted_at),
            "SPECIFIED_START_TIME": "",
            "IPENDTIME": "",
            "START_TIME": date(task.started_at),
            "FINISH_TIME": date(task.ended_at or forecast, " L"),
            "RUNTIMELIMIT": f"{task.walltime / 60:.1f}",
            "SLOTS": str(task.cpus) if task.started_at else "",
            "NREQ_SLOT": str(task.cpus),
            "EXEC_HOST": f"{task.cpus}*{self.cluster.machines[0].name}" if task.started_at else "",
            "COMBINED_RESREQ": f"select[type == local] order[r15s:pg] rusage[{usage}]",
            "MEMLIMIT": "",
            "EXIT_REASON": "TERM_OWNER: job killed by owner" if task.state == "cancelled" else "",
        }

    def hosts(self):
        tasks = [task for task in self.cluster.tasks if task.state in ("running", "suspended")]
        for machine in self.cluster.machines:
            slots = sum(task.cpus for task in tasks)
            status = "closed_Full" if slots >= machine.cpus else "ok"
            yield {
                "HOST_NAME": machine.name,
                "STATUS": "closed_Adm" if machine.closed else status,
                "MAX": machine.cpus,
                "NJOBS": slots,
                "NGPUS": machine.gpus,
                "NGPUS_ALLOC": sum(task.gpus for task in tasks),
            }
            tasks = []

    def bsub(self, options, script):
        assert script.startswith("#!/bin/bash\n")
        options.remove("-rn")
        words = shlex.split(" ".join(re.findall(r"(?m)^#BSUB (.*)", script))) + options
        given = dict(zip(words[::2], words[1::2], strict=True))
        assert set(given) <= {"-q", "-J", "-o", "-e", "-n", "-R", "-M", "-W", "-gpu", "-cwd", "-P"}
        name, tasks = re.fullmatch(r"([\w.]+)(?:\[1-(\d+)\])?", given["-J"]).groups()
        size = {"cpus": int(given["-n"]), "memory_mb": int(given["-M"].removesuffix("MB"))}
        queue = given.get("-q", "main")
        added = self.cluster.add(
            "idle", int(tasks or 0), 0, name=name, own=True, queue=queue, **size
        )
        return f"Job <{added[0].number}> is submitted to queue <{queue}>.\n"

    def signal(self, program, ids):
        tasks, errors = {address(task): task for task in self.cluster.tasks}, ""
        for job in ids:
            task = tasks[job]
            assert task.own
            if STATES[task.state] in ("DONE", "EXIT"):
                errors += f"Job <{job}>: Job has already finished\n"
            task.state = SIGNALS[program].get(task.state, task.state)
            if task.state == "cancelled":
                task.ended_at = self.cluster.now
        if errors:
            raise CommandError(program, "exited with code 255", 255, errors)
        done = {"bstop": "stopped", "bresume": "resumed", "bkill": "terminated"}[program]
        return "".join(f"Job <{job}> is being {done}\n" for job in ids)


def gigabytes(machine):
    return f"{machine.memory_mb / 1024:.1f}G"
