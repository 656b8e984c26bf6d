"""`glideway usage` agrees with the batch systems' own records, after a run with many faults."""

import contextlib
import json

import psutil
import pytest

from glideway.client.glideins.activity.lines import read_activity
from glideway.common.allocation.tags import prefix_of, tag_prefix
from tests.support import eventually, glideway_json, is_gone
from tests.system.batch_records import GridEngine, HTCondor, Slurm, SlurmWithDatabase
from tests.system.gridengine import cluster, qconf  # noqa: F401
from tests.system.htcondor import condor, condor_q, pool  # noqa: F401
from tests.system.loop import loop as loop
from tests.system.pilot import folder  # noqa: F401
from tests.system.slurm import slurm_queue  # noqa: F401

# By kind: its CPUs, how many glideins it has at once, and its walltime. Two cores can carry only
# a few workers, so most glideins get no further than their set-up.
KINDS = {
    "small": (1, 6, "30m"),
    "wide": (2, 2, "30m"),
    "fails": (2, 20, "30m"),
    "hangs": (1, 2, "10s"),
    "waits": (1, 2, "30m"),
}
WORKING = ("small", "wide")
SETUPS = {"fails": "sleep $((10 + $$ % 30)); exit 1", "hangs": "while sleep 1; do :; done"}
PATIENCE = {"timeout": 300, "pause": 1}


class Site:
    """A site whose jobs each keep one glidein busy, until they are let go."""

    def __init__(self, loop, batch):
        self.loop, self.batch, self.name = loop, batch, type(batch).__name__.lower() + "-usage"
        kinds = {kind: self._settings(kind) for kind in KINDS}
        setup = [
            f"case $GLIDEWAY_TAG in {tag_prefix(self.name, kind, '*')}*) {line};; esac"
            for kind, line in SETUPS.items()
        ]
        loop.add_site(self.name, batch.scheduler, kinds, usual="", setup=setup)
        loop.start_client(self.name)

    def _settings(self, kind):
        cpus, count, walltime = KINDS[kind]
        directives = [*self.batch.directives, *[self.batch.stays_waiting] * (kind == "waits")]
        return f"""
            queue = "main"
            cpus = {cpus}
            memory = 1500
            disk = 100
            walltime = "{walltime}"
            max_total = {count}
            max_idle = {count}
            max_per_cycle = {count}
            start = 'TARGET.For =?= "{self.name} {kind}"'
            directives = {json.dumps(directives)}
            """

    def submit_jobs(self):
        """A working kind gets short jobs, and then as many that wait for a file to appear."""
        for kind, (cpus, count, _) in KINDS.items():
            lines = [f'+For = "{self.name} {kind}"', f"request_cpus = {cpus}"]
            lines += ["request_memory = 100", "job_lease_duration = 30"]  # so a kill shows soon
            if kind in WORKING:
                self.loop.submit(*lines, "priority = 1", count=count // 2)
            wait = f"sleep 2; until [ -e {self.loop.pool.folder}/{kind}.go ]; do sleep 2; done"
            lines += ["executable = /bin/sh", f"arguments = \"-c '{wait}'\"", "+Waits = true"]
            self.loop.submit(*lines, count=count)

    def is_full(self):
        running = condor_q("ProcId", constraint=f"{self._ours} && Waits && JobStatus == 2")
        return len(running) == sum(KINDS[kind][1] for kind in WORKING)

    def has_logged_its_jobs(self):
        """A worker looks at its jobs once a second, and SIGKILL loses what it has not seen."""
        logs = (self.loop.pool.folder / self.name).rglob("*.log")
        told = [read_activity(log.read_text(), None)[0] for log in logs]
        work = [row for activity in told if activity for row in activity.work]
        return sum(row.jobs for row in work if row.fate == "completed") == len(self.completed())

    def has_started(self, kind):
        return len(self.loop.started(self.name, kind)) >= KINDS[kind][1]

    def withdraw(self, kind):
        condor("condor_rm", "-constraint", f'For == "{self.name} {kind}"')

    def queued(self, kind):
        prefix = tag_prefix(self.name, kind)
        return [job for job, tag in self.batch.tags_by_id().items() if prefix_of(tag) == prefix]

    def kill_one(self):
        """Ends every process of a glidein at once, so that its log says nothing of it."""
        script = psutil.Process(self.running("small")[0])
        for process in [script, *script.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def running(self, kind):
        return [pid for pid in self.loop.started(self.name, kind) if not is_gone(pid)]

    def runs(self):
        tags = set((self.loop.pool.folder / f"{self.name}.started").read_text().split())
        return [run for run in self.batch.runs() if run.tag in tags]

    def completed(self):
        """The seconds and the cores of each job that completed here, by condor_history."""
        done = f"{self._ours} && JobStatus == 4"
        shown = "-af", "CommittedTime", "CpusProvisioned"
        lines = condor("condor_history", "-constraint", done, *shown).splitlines()
        return [tuple(map(float, line.split())) for line in lines]

    def usage(self):
        token = self.loop.pool.folder / f"{self.name}.token"
        rows = glideway_json("usage", "--server", self.loop.server.url, "--token-file", token)
        return next((row for row in rows["rows"] if row["site"] == self.name), None)

    @property
    def _ours(self):
        return f'regexp("^{self.name} ", For ?: "")'


def run_with_faults(loop, sites):
    for site in sites:
        site.submit_jobs()
    for kind in SETUPS:
        for site in sites:
            eventually(lambda site=site, kind=kind: site.has_started(kind), **PATIENCE)
            site.withdraw(kind)
    eventually(lambda: all(site.is_full() for site in sites), **PATIENCE)
    eventually(lambda: all(site.has_logged_its_jobs() for site in sites), **PATIENCE)

    daemons = [loop.server, *loop.clients.values()]
    for daemon in daemons:
        daemon.kill()
    for site in sites:
        site.withdraw("waits")
        doomed = [*site.queued("waits"), *site.queued("small")[-2:]]
        site.kill_one()
        site.batch.cancel(doomed)
    (loop.pool.folder / "wide.go").touch()  # so these glideins end while no client watches
    eventually(lambda: not any(site.running("wide") for site in sites), **PATIENCE)
    for daemon in daemons:
        daemon.start()

    (loop.pool.folder / "small.go").touch()
    loop.wait_until_done()


def check(site):
    started = sum(len(site.loop.started(site.name, kind)) for kind in KINDS)
    eventually(lambda: len(site.runs()) >= started, **PATIENCE)
    runs, completed = site.runs(), site.completed()
    assert len(runs) >= 30
    assert sum(run.timed_out for run in runs) >= 1
    charged = sum(run.core_seconds for run in runs)
    worked = sum(seconds * cores for seconds, cores in completed)
    allowed = max(0.02 * worked, sum(cores for _, cores in completed))  # or a second a job

    def agrees():
        row = site.usage()
        assert row
        assert row["glideins"] == len(runs)
        assert row["estimated_core_hours"] == 0
        assert row["charged_core_hours"] * 3600 == pytest.approx(charged, rel=0.01)
        assert row["completed_jobs"] == len(completed)
        assert row["completed_core_hours"] * 3600 == pytest.approx(worked, abs=allowed)
        return row

    row = eventually(agrees, timeout=120, pause=2)
    print(
        f"{site.name}: {len(runs)} glideins, {len(completed)} jobs; in core-seconds, "
        f"charged {row['charged_core_hours'] * 3600:.0f} against {charged:.0f}, "
        f"completed {row['completed_core_hours'] * 3600:.0f} against {worked:.0f}"
    )


@pytest.mark.parametrize(
    "systems",
    [(SlurmWithDatabase, GridEngine), (Slurm, HTCondor)],
    ids=["sacct and qacct", "slurm without a database and htcondor"],
)
def test_hours_agree_with_the_batch_systems_records(loop, systems):
    with contextlib.ExitStack() as undo:
        batches = [system() for system in systems]
        for batch in batches:
            undo.enter_context(batch.set_up(loop))
        sites = [Site(loop, batch) for batch in batches]
        run_with_faults(loop, sites)
        for site in sites:
            check(site)
