"""Each batch system as the judge of accounting: its own records, and an admin's commands."""

import contextlib
import re
import subprocess
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from defusedxml import ElementTree

from tests.system import slurm
from tests.system.htcondor import condor_q, configured
from tests.system.slurm import run

LARGE_NODE = "CPUs=64 RealMemory=128000"


class Run(NamedTuple):
    """A glidein that held a node, as its batch system has recorded it."""

    tag: str
    core_seconds: float
    timed_out: bool


class Slurm:
    """Without a database. Its records are those of the job completion log."""

    scheduler = "slurm"
    directives = ()
    stays_waiting = "#SBATCH --begin=now+1hour"
    log = Path("/var/log/slurm-jobs.log")

    def set_up(self, loop):
        lines = f"JobCompType=jobcomp/filetxt\nJobCompLoc={self.log}"
        return slurm.reconfigured(lines, node=LARGE_NODE)

    def tags_by_id(self):
        listed = run("squeue", "--noheader", "--array", "--format=%i %j")
        return dict(map(str.split, listed.splitlines()))

    def cancel(self, ids):
        run("scancel", *ids)

    def runs(self):
        for line in self.log.read_text().splitlines():
            job = dict(word.partition("=")[::2] for word in line.split())
            if job["NodeList"] == "testbed":
                start, end = (datetime.fromisoformat(job[at]) for at in ("StartTime", "EndTime"))
                used = (end - start).total_seconds() * int(job["ProcCnt"])
                yield Run(job["Name"], used, job["JobState"] == "TIMEOUT")


class SlurmWithDatabase(Slurm):
    """It forgets ended jobs as soon as it can, and bills more than their CPUs."""

    @contextlib.contextmanager
    def set_up(self, loop):
        with slurm.reconfigured("MinJobAge=2", node=LARGE_NODE), slurm.accounting_database():
            run("scontrol", "update", "partition=main", "TRESBillingWeights=CPU=3.25")
            yield

    def runs(self):
        listed = run("sacct", "-anPX", "-S", "now-1hour", "-o", "JobName,CPUTimeRAW,State,NodeList")
        # Earlier tests' jobs reach the new database too, and some have line breaks in their names.
        for tag, used, state in re.findall(r"^([\w.]+)\|(\d+)\|(.*)\|testbed$", listed, re.M):
            yield Run(tag, int(used), state == "TIMEOUT")


class GridEngine:
    """It needs the fixture `cluster`, which also undoes these changes."""

    scheduler = "gridengine"
    directives = ()
    stays_waiting = "#$ -a 203701010000"

    def set_up(self, loop):
        run("qconf", "-rattr", "exechost", "complex_values", "slots=64,h_vmem=128G", "testbed")
        run("qconf", "-mattr", "queue", "slots", "64", "main")
        return contextlib.nullcontext()

    def tags_by_id(self):
        listed = ElementTree.fromstring(run("qstat", "-xml", "-u", "*", "-g", "d"))
        tasks = ({part.tag: part.text for part in task} for task in listed.iter("job_list"))
        return {f"{t['JB_job_number']}.{t.get('tasks', 1)}": t["JB_name"] for t in tasks}

    def cancel(self, ids):
        subprocess.run(["qdel", *ids], capture_output=True, timeout=120)  # one may just have ended

    def runs(self):
        lines = Path("/var/lib/gridengine/default/common/accounting").read_text().splitlines()
        for job in (line.split(":") for line in lines if not line.startswith("#")):
            name, started, seconds, slots = job[4], int(job[9]), float(job[13]), int(job[34])
            if started:
                yield Run(name, seconds * slots, "h_rt=10," in f"{job[39]}," and seconds >= 9)


class HTCondor:
    """The pool's own schedd, with one worker that takes only glideins."""

    scheduler = "htcondor"
    directives = ("requirements = TARGET.GlidewayTag is undefined",)
    stays_waiting = "concurrency_limits = scarce:99999999"

    def set_up(self, loop):
        loop.pool.start_worker(64, 128000, extra="START = TARGET.GlidewayTag isnt undefined")
        return configured("PERIODIC_EXPR_INTERVAL = 2", "-schedd")

    def tags_by_id(self):
        shown = 'strcat(ClusterId, ".", ProcId)', "GlidewayTag"
        words = condor_q(*shown, constraint="isString(GlidewayTag)")
        return dict(zip(words[::2], words[1::2], strict=True))

    def cancel(self, ids):
        subprocess.run(["condor_rm", *ids], capture_output=True, timeout=120)

    def runs(self):
        shown = "GlidewayTag", "RemoteWallClockTime * CpusProvisioned", "RemoveReason"
        wanted = "isString(GlidewayTag) && RemoteWallClockTime > 0"
        for line in run("condor_history", "-constraint", wanted, "-af", *shown).splitlines():
            tag, used, reason = line.split(maxsplit=2)
            yield Run(tag, float(used), "PeriodicRemove" in reason)
