"""Runs the adapter's child programs in this process, against daemons made of real ClassAds."""

import io
import os
import pwd
import re
import sys
import threading
from collections import defaultdict
from itertools import takewhile
from types import SimpleNamespace
from unittest import mock

import htcondor2
from classad2 import ClassAd, ExprTree
from htcondor2 import QueryOpt

from glideway.client.schedulers.htcondor import change, query
from glideway.client.schedulers.htcondor.adapter import CHANGE_COMMAND, QUERY_COMMAND
from glideway.common.htcondor import child
from glideway.common.runner import CommandError
from tests.client.schedulers.standins import StandIn, remembered

STATUS = {"idle": 1, "running": 2, "cancelled": 3, "done": 4, "failed": 4, "held": 5, "error": 5}
ACCOUNT = pwd.getpwuid(os.getuid()).pw_name


def project(attributes, names):
    return {name: attributes[name] for name in names if name in attributes}


def tester(expression):
    """HTCondor's own evaluator, asked once for each set of the values that matter."""
    tree, names, known = ExprTree(str(expression)), set(re.findall(r"\w+", str(expression))), {}

    def holds(attributes):
        used = project(attributes, names)
        if (key := tuple(used.items())) not in known:
            known[key] = tree.eval(ClassAd(used)) is True
        return known[key]

    return holds


class Schedd:
    def __init__(self, cluster):
        self.cluster = cluster
        self.tags = {}  # by cluster id
        self.can_group = True
        self.keeps_ended = False  # as with `leave_in_queue`

    def query(self, constraint="true", projection=(), limit=None, opts=QueryOpt.Default):
        queued = self._jobs(queued=True)
        if opts == QueryOpt.SummaryOnly:
            return [ClassAd({"AllusersJobs": len(queued), "ServerTime": self.cluster.now})]
        found = filter(tester(constraint), queued)
        if opts == QueryOpt.GroupBy:
            ads = self._group(found, projection) if self.can_group and limit else []
        else:
            assert opts in (QueryOpt.Default, QueryOpt.IncludeClusterAd)
            ads = [project(job, projection) for job in found]
        return list(map(ClassAd, ads[:limit]))

    def history(self, constraint, projection, match, since="false"):
        jobs = sorted(self._jobs(queued=False), key=lambda job: -job["EnteredCurrentStatus"])
        is_too_old = tester(since)
        searched = takewhile(lambda job: not is_too_old(job), jobs)
        found = list(filter(tester(constraint or "true"), searched))
        return [ClassAd(project(job, projection)) for job in found[:match]]

    def submit(self, description):
        tasks = self.cluster.add(
            "idle",
            tasks=int(description.getQArgs()),
            age=0,
            own=True,
            cpus=int(description["request_cpus"]),
            memory_mb=int(description["request_memory"]),
            gpus=int(description.get("request_gpus", 0)),
        )
        self.tags[tasks[0].number] = ExprTree(description["MY.GlidewayTag"]).eval()
        return SimpleNamespace(cluster=lambda: tasks[0].number)

    def reschedule(self):
        pass

    def act(self, action, constraint, reason):
        assert action == htcondor2.JobAction.Remove
        holds = tester(constraint)
        for task in self.cluster.tasks:
            if not task.ended_at and holds(self._attributes(task)):
                task.state, task.ended_at = "cancelled", self.cluster.now
        return ClassAd({"TotalError": 0, "TotalPermissionDenied": 0})

    def _group(self, jobs, projection):
        groups = defaultdict(list)
        for job in jobs:
            groups[tuple(project(job, projection).items())].append(job)
        return [
            dict(shared, JobCount=len(jobs), JobIds="{ClusterId}.{ProcId} ...".format(**jobs[0]))
            for shared, jobs in groups.items()
        ]

    def _jobs(self, queued):
        sizes = {task.number: task.index or 1 for task in self.cluster.tasks}
        return [
            self._attributes(task) | {"TotalSubmitProcs": sizes[task.number]}
            for task in self.cluster.tasks
            if queued == (self.keeps_ended or not task.ended_at)
        ]

    def _attributes(self, task):
        job = {
            "ClusterId": task.number,
            "ProcId": (task.index or 1) - 1,
            "Owner": ACCOUNT if task.own else "stranger",
            "Cmd": "/home/user/run.sh",
            "JobBatchName": task.name,
            "JobUniverse": 5,
            "JobStatus": STATUS[task.state],
            "QDate": task.submitted_at,
            "EnteredCurrentStatus": task.ended_at or task.started_at or task.submitted_at,
            "RequestCpus": task.cpus,
            "RequestMemory": task.memory_mb,
            "RequestGpus": task.gpus,
            "MaxRuntime": task.walltime,
        }
        if task.number in self.tags:
            job["GlidewayTag"] = self.tags[task.number]
        if task.state in ("held", "error"):
            job["HoldReasonCode"] = 1 if task.state == "held" else 13
        if task.started_at:
            job["JobCurrentStartDate"] = task.started_at
            host = "LastRemoteHost" if task.ended_at else "RemoteHost"
            job[host] = f"slot1_1@{self.cluster.machines[0].name}"
        if task.ended_at:
            job["LastJobStatus"] = 2 if task.started_at else 1
        if task.state in ("done", "failed"):
            job["CompletionDate"], job["ExitCode"] = task.ended_at, int(task.state == "failed")
        return job


class Collector:
    def __init__(self, cluster):
        self.cluster = cluster

    def query(self, kind, constraint, projection):
        assert kind == htcondor2.AdType.Startd
        slots = filter(tester(constraint), self._slots())
        return [ClassAd(project(slot, projection)) for slot in slots]

    def _slots(self):
        running = [task for task in self.cluster.tasks if task.state == "running"]
        for machine in self.cluster.machines:
            state = "Drained" if machine.closed else "Unclaimed"
            parent = {"Machine": machine.name, "PartitionableSlot": True, "State": state}
            for name, field in ("Cpus", "cpus"), ("Memory", "memory_mb"), ("Gpus", "gpus"):
                parent[f"TotalSlot{name}"] = total = getattr(machine, field)
                parent[name] = total - sum(getattr(task, field) for task in running)
            yield parent
            claimed = {"Machine": machine.name, "DynamicSlot": True, "State": "Claimed"}
            yield from (claimed | {"Cpus": task.cpus} for task in running)
            running = []


class Commands(StandIn):
    lacks = frozenset({"dependent"})  # DAGMan submits a job only when its parents are done
    directive = "accounting_group = physics"

    def __init__(self, cluster):
        super().__init__(cluster)
        self.schedd, self.collector = Schedd(cluster), Collector(cluster)
        self._turn = threading.Lock()  # the adapter asks from two threads, and patches are global

    def run(self, command, **options):
        with self._turn:
            return super().run(command, **options)

    def answer(self, command, env, stdin):
        program = {QUERY_COMMAND: query, CHANGE_COMMAND: change}[tuple(command[:4])]
        if '"description":"' in stdin and '"description":""' not in stdin:
            self.before_submission(command)
        source, output = (SimpleNamespace(buffer=io.BytesIO(b)) for b in (stdin.encode(), b""))
        process = SimpleNamespace(argv=command[3:], stdin=source, stdout=output, exit=sys.exit)
        with (
            mock.patch.object(child, "sys", process),
            mock.patch.object(htcondor2, "Schedd", lambda: self.schedd),
            mock.patch.object(htcondor2, "Collector", lambda _=None: self.collector),
        ):
            try:
                program.main()
            except SystemExit as stop:
                raise CommandError(program.__name__, "exited with code 1", 1, str(stop)) from None
        return output.buffer.getvalue().decode()

    def freeze(self):
        """The ads are what is recorded, since the children do the parsing."""
        self.schedd.query = remembered(self.schedd.query)
        self.schedd.history = remembered(self.schedd.history)
        self.collector.query = remembered(self.collector.query)
