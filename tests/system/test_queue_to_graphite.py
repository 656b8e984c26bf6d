"""A real queue, read by a real client, shows in real Graphite with the scheduler's own counts."""

import os
import signal

import pytest

from tests.support import eventually, glideway
from tests.system import slurm
from tests.system.graphite import STOCK_FLAGS, forget_gauges, latest, points
from tests.system.htcondor import condor, condor_q, pool  # noqa: F401
from tests.system.slurm import slurm_queue  # noqa: F401


class Site:
    def __init__(self, name, client):
        self.path, self.client = f"stats.gauges.glideway.{name}", client

    def reads(self, section="total", **expected):
        def check():
            assert {m: latest(f"{self.path}.{section}.jobs.{m}") for m in expected} == expected
            return True

        eventually(check, timeout=60, pause=0.5)

    def between_two_reports(self, action):
        self.client.process.send_signal(signal.SIGSTOP)
        try:
            action()
        finally:
            self.client.process.send_signal(signal.SIGCONT)

    def has_idle_times_of(self, eligible_times):
        """Each point is late by at most an interval and a flush, and never early."""
        expected = {
            "min": max(eligible_times),
            "avg": sum(eligible_times) / len(eligible_times),
            "max": min(eligible_times),
        }

        def check():
            for kind, since in expected.items():
                at, waited = points(f"{self.path}.total.jobs.{kind}_idle_time")[-1]
                assert -1 <= (at - since) - waited <= 4
            return True

        assert expected["min"] - expected["max"] > 8, "too close together to tell apart"
        eventually(check, timeout=60, pause=0.5)


@pytest.fixture
def start_site(start_server, start_daemon, tmp_path):
    def start(name):
        server, token = start_server(*STOCK_FLAGS), tmp_path / "token"
        token.write_text(glideway("token", "add", name, "--state-dir", server.state_dir).stdout)
        flags = ["--server", server.url, "--token-file", token, "--interval", 2]
        hostile = {"TZ": "Etc/GMT+6", "SQUEUE_STATES": "F", "_CONDOR_CONDOR_Q_ONLY_MY_JOBS": "1"}
        client = start_daemon(
            "client", "--site", name, "--scheduler", name, *flags, env=os.environ | hostile
        )
        site = Site(name, client)
        site.reads(submitted_total=0, running=0, idle=0, held=0)
        return site

    yield start
    forget_gauges("glideway")


def wait_until_oldest_has_waited(site, seconds):
    eventually(lambda: latest(f"{site.path}.total.jobs.max_idle_time") > seconds, timeout=60)


@pytest.mark.usefixtures("slurm_queue")
def test_slurm(start_site):
    site = start_site("slurm")
    slurm.sbatch("--cpus-per-task=2", "--array=1-3")
    slurm.sbatch("--partition=closed")
    slurm.sbatch("--hold", "--job-name=odd|name\nRUNNING")
    wait_until_oldest_has_waited(site, 10)
    slurm.sbatch("--partition=closed", "--array=1-25")
    slurm.wait_until_running(3)

    listing = ("env", "SLURM_TIME_FORMAT=%s", "squeue", "-ahr", "-tPENDING", "-OEligibleTime")
    eventually(
        lambda: slurm.run(*listing).count("N/A") == 1, 90
    )  # set by the scheduler's next pass
    eligible = [int(since) for since in slurm.run(*listing).split() if since != "N/A"]
    assert (len(eligible), len(slurm.squeue("-t", "PENDING"))) == (26, 27)
    site.reads(running=len(slurm.squeue("-t", "RUNNING")), idle=26, held=1, submitted_total=30)
    site.reads("partitions.closed", running=0, idle=26, held=0)
    site.has_idle_times_of(eligible)
    assert latest(f"{site.path}.total.capacity.cpus.free") == 10

    site.between_two_reports(lambda: slurm.sbatch("--wait", script="true"))
    site.reads(running=3, idle=26, submitted_total=31)
    assert 1 in dict(points(f"{site.path}.total.jobs.submitted", since="-15s")).values()


def test_htcondor(start_site, pool):  # noqa: F811
    site = start_site("htcondor")
    pool.start_worker(cpus=4)
    running = pool.submit("request_memory = 100", count=3)
    pool.submit("requirements = false")
    pool.submit("hold = true")
    wait_until_oldest_has_waited(site, 10)
    pool.submit("requirements = false", count=25)
    pool.wait_until_running(running, 3)

    counts = [condor_q("JobStatus").count(status) for status in "215"]
    assert counts == [3, 26, 1]
    site.reads(**dict(zip(["running", "idle", "held"], counts, strict=True)), submitted_total=30)
    site.has_idle_times_of([int(at) for at in condor_q("QDate", constraint="JobStatus == 1")])
    eventually(lambda: latest(f"{site.path}.total.capacity.cpus.free") == 1)

    def come_and_go():
        cluster = pool.submit("request_memory = 100", seconds=0)
        eventually(lambda: condor("condor_history", cluster, "-af", "JobStatus") == "4\n", 90)

    site.between_two_reports(come_and_go)
    site.reads(running=3, idle=26, submitted_total=31)
    assert 1 in dict(points(f"{site.path}.total.jobs.submitted", since="-15s")).values()
