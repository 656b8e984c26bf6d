"""Son of Grid Engine 8.1.9, with h_vmem consumed by the slot and gpu by the job."""

import calendar
import re
import time
from collections import defaultdict
from xml.sax.saxutils import escape

from glideway.common.runner import CommandError
from tests.client.schedulers.standins import StandIn

LETTERS = {"idle": "qw", "held": "hqw", "dependent": "hqw", "error": "Eqw", "running": "r"}
COMPLEXES = """\
#name    shortcut type   relop requestable consumable default  urgency
#---------------------------------------------------------------------
gpu      gpu      INT    <=    YES         JOB        0        0
h_rt     h_rt     TIME   <=    YES         NO         0:0:0    0
h_vmem   h_vmem   MEMORY <=    YES         YES        0        0
slots    s        INT    <=    YES         YES        1        1000
# >#< starts a comment but comments are not saved across edits --------
"""
HEAD = "<?xml version='1.0'?>\n"


def tags(**fields):
    return "".join(f"      <{k}>{v}</{k}>\n" for k, v in fields.items() if v is not None)


def iso(moment):
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(moment))


def moment(stamp):
    return calendar.timegm(time.strptime(stamp, "%Y%m%d%H%M.%S"))


def summary(tasks):
    seconds = sum(task.ended_at - task.started_at for task in tasks)
    return f"Total System Usage\n    WALLCLOCK\n{99 * '='}\n{seconds:13}\n"


def address(task):
    return f"{task.number}.{task.index}" if task.index else str(task.number)


def task_list(tasks):
    indexes = [task.index for task in tasks]
    if len(indexes) > 2 and indexes[-1] - indexes[0] == len(indexes) - 1:
        return f"{indexes[0]}-{indexes[-1]}:1"
    return indexes[0] and ",".join(map(str, indexes))


def requests(task):
    asked = {"h_rt": task.walltime, "h_vmem": f"{task.memory_mb / task.cpus:g}M"}
    return asked | ({"gpu": task.gpus} if task.gpus else {})


class Commands(StandIn):
    directive = "#$ -P physics"

    def __init__(self, cluster):
        super().__init__(cluster)
        self.held_running = set()

    def adapter(self, state_dir, **settings):
        adapter = super().adapter(state_dir, **settings)
        self.user = adapter.account.name
        return adapter

    def answer(self, command, env, stdin):
        assert command[0] == "qsub" or env["TZ"] == "UTC0"
        match command:
            case ["qconf", "-sc"]:
                return COMPLEXES
            case ["qconf", "-sql", "-sq", "*@*", *hosts]:
                return self.configuration(hosts[1::2])
            case ["qconf", "-srqs"]:
                return ""
            case ["qconf", "-su" | "-sp" | "-sprj", *_]:
                raise CommandError("qconf", "exited with code 1", 1, "it does not exist\n")
            case ["qrstat", "-u", "*", "-xml"]:
                return f"{HEAD}<qrstat>\n</qrstat>\n"
            case ["qstat", "-xml", "-u", "*", "-s", "prs", "-f", "-F", _, "-r"]:
                return self.listing(self.live(), full=True)
            case ["qstat", "-xml", "-u", "*", "-s", "ha"]:
                return self.listing([])
            case ["qstat", "-xml", "-u", self.user, "-s", "prs", "-r"]:
                return self.listing([task for task in self.live() if task.own])
            case ["qstat", "-xml", "-j", numbers]:
                return self.details(set(map(int, numbers.split(","))))
            case ["qacct", "-j", "-b", stamp, "-E", "-m", *owner]:
                assert owner in ([], ["-o", self.user])
                return self.accounting(moment(stamp), only_own=bool(owner))
            case ["qacct", "-e", stamp]:
                ended = [task for task in self.cluster.tasks if task.started_at and task.ended_at]
                return summary([task for task in ended if task.started_at <= moment(stamp)])
            case ["qsub", *_, "-w", "v"]:
                return "verification: found suitable queue(s)\n"
            case ["qsub", *options]:
                self.before_submission(command)
                return self.submit(options, stdin)
            case ["qhold" | "qrls" | "qdel" as program, *ids]:
                return self.change(program, ids)
            case ["qhost", "-xml", "-F", _]:  # only damaged output leads the adapter here
                raise LookupError("the stand-in has no list of hosts")
        raise AssertionError(f"unknown command {command}")

    def configuration(self, hosts):
        instances = (
            f"qname main\nhostname {machine.name}\nuser_lists NONE\nh_vmem INFINITY\n"
            for machine in self.cluster.machines
        )
        return "".join(["main\n", *instances, *(f"hostname {host}\n" for host in hosts)])

    def live(self):
        return [task for task in self.cluster.tasks if task.state in LETTERS]

    def owner(self, task):
        return self.user if task.own else "somebody"

    def listing(self, tasks, full=False):
        running = [task for task in tasks if task.state == "running"]
        waiting = defaultdict(list)
        for task in tasks:
            if task.state != "running":
                waiting[task.number, task.state].append(task)
        placed = self.instances(running) if full else (self.row([t], named=True) for t in running)
        return (
            f'{HEAD}<job_info  xmlns:xsd="qstat.xsd">\n  <queue_info>\n{"".join(placed)}'
            f"  </queue_info>\n  <job_info>\n{''.join(map(self.row, waiting.values()))}"
            "  </job_info>\n</job_info>\n"
        )

    def instances(self, running):
        for machine in self.cluster.machines:
            here = running if machine is self.cluster.machines[0] else []
            used = sum(task.cpus for task in here)
            memory = machine.memory_mb - sum(task.memory_mb for task in here)
            values = [
                ("num_proc", "hl", machine.cpus),
                ("mem_total", "hl", f"{machine.memory_mb / 1024:.3f}G"),
                ("h_vmem", "hc", f"{memory / 1024:.3f}G"),
                ("gpu", "hc", machine.gpus - sum(task.gpus for task in here)),
                ("slots", "qc", machine.cpus - used),
            ]
            yield "    <Queue-List>\n" + tags(name=f"main@{machine.name}", qtype="BIP")
            yield tags(slots_used=used, slots_resv=0, slots_total=machine.cpus, arch="lx-amd64")
            yield tags(state="d" if machine.closed else None)
            yield from (f'<resource name="{n}" type="{t}">{v}</resource>\n' for n, t, v in values)
            yield from (self.row([task]) for task in here)
            yield "    </Queue-List>\n"

    def row(self, tasks, named=False):
        task, runs = tasks[0], tasks[0].state == "running"
        name = escape(task.name.replace("<", "%lt;"))  # sic
        fields = tags(
            JB_job_number=task.number,
            JAT_prio="0.50000",
            JB_name=name,
            JB_owner=self.owner(task),
            state="hr" if address(task) in self.held_running else LETTERS[task.state],
            JAT_start_time=iso(task.started_at) if runs else None,
            JB_submission_time=None if runs else iso(task.submitted_at),
            queue_name=f"{task.queue}@{self.cluster.machines[0].name}" if named else None,
            slots=task.cpus,
            tasks=task_list(tasks),
            full_job_name=name,
        )
        for tag in ["requested_pe", "granted_pe"][: 1 + runs] if task.cpus > 1 else []:
            fields += f'      <{tag} name="smp">{task.cpus}</{tag}>\n'
        for resource, value in requests(task).items():
            attributes = f'name="{resource}" resource_contribution="0.000000"'
            fields += f"      <hard_request {attributes}>{value}</hard_request>\n"
        fields += tags(hard_req_queue=task.queue, binding="NONE")
        return f'    <job_list state="{"running" if runs else "pending"}">\n{fields}</job_list>\n'

    def details(self, numbers):
        found = {task.number: task.submitted_at for task in self.live() if task.number in numbers}
        jobs = "".join(
            f"<element>\n{tags(JB_job_number=n, JB_submission_time=at, JB_ja_task_concurrency=0)}"
            "</element>\n"
            for n, at in found.items()
        )
        return f"{HEAD}<detailed_job_info>\n<djob_info>\n{jobs}</djob_info>\n</detailed_job_info>\n"

    def accounting(self, since, only_own):
        ended = [task for task in self.cluster.tasks if task.started_at and task.ended_at >= since]
        ended = [task for task in ended if task.own or not only_own]
        return "".join(map(self.record, ended)) + summary(ended)

    def record(self, task):
        fields = {
            "qname": task.queue,
            "hostname": self.cluster.machines[0].name,
            "owner": self.owner(task),
            "project": "NONE",
            "jobname": task.name,
            "jobnumber": task.number,
            "taskid": task.index or "undefined",
            "qsub_time": time.asctime(time.gmtime(task.submitted_at)),
            "start_time": time.asctime(time.gmtime(task.started_at)),
            "end_time": time.asctime(time.gmtime(task.ended_at)),
            "slots": task.cpus,
            "failed": "100 : assumedly after job" if task.state == "cancelled" else 0,
            "exit_status": {"done": 0, "failed": 1, "cancelled": 137}[task.state],
            "category": "-l " + ",".join(f"{k}={v}" for k, v in requests(task).items()),
        }
        return 62 * "=" + "\n" + "".join(f"{k:13}{v!s:20}\n" for k, v in fields.items())

    def submit(self, words, script):
        words.remove("-terse")
        options = dict(zip(words[::2], words[1::2], strict=True))
        assert options.keys() <= {"-q", "-b", "-sync", "-r", "-S", "-N", "-j", "-o", "-t"}
        slots = re.search(r"^#\$ -pe smp (\d+)$", script, re.MULTILINE)
        cpus, count = int(slots[1]) if slots else 1, int(options.get("-t", "1-0")[2:])
        memory = cpus * int(re.search(r"^#\$ -l h_vmem=(\d+)M$", script, re.MULTILINE)[1])
        size = {"cpus": cpus, "memory_mb": memory}
        task, *_ = self.cluster.add("idle", count, age=0, name=options["-N"], own=True, **size)
        return f"{task.number}.1-{count}:1\n" if count else f"{task.number}\n"

    def change(self, program, ids):
        tasks = {address(task): task for task in self.live()}
        for task in filter(None, map(tasks.get, ids)):
            if program == "qdel":
                task.state, task.ended_at = "cancelled", self.cluster.now
            elif program == "qrls":
                self.held_running.discard(address(task))
                task.state = "idle" if task.state == "held" else task.state
            elif task.state == "running":
                self.held_running.add(address(task))
            else:
                task.state = "held"
        if missing := set(ids) - tasks.keys():
            said = f'denied: job "{missing.pop()}" does not exist\n'
            raise CommandError(program, "exited with code 1", 1, "", said)
        return ""
