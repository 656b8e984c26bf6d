"""Real jobs draw the glideins that can run them and no others, and what keeps them idle shows."""

import contextlib
import re
import shutil
import urllib.request
from collections import Counter
from pathlib import Path

import psutil
import pytest

from glideway.common.allocation.tags import prefix_of, tag_prefix
from tests.support import ROOT, eventually, glideway
from tests.system.htcondor import USER, as_user, condor, condor_q, configured, pool, slots  # noqa: F401
from tests.system.loop import loop as loop
from tests.system.slurm import slurm_queue  # noqa: F401

SMALL = "request_memory = 500"
WELL = "The site is well"  # the overview's heading


class Reader:
    """Sees the server as an operator does."""

    def __init__(self, loop):
        self.server = loop.server
        role = ("--role", "reader", "--state-dir", self.server.state_dir)
        self.token = glideway("token", "add", "operator", *role).stdout.strip()
        self.flags = ("--token-file", loop.write("reader.token", self.token))

    def demand(self):
        return self.server.status(*self.flags)["demand"]

    def wait_for_demand(self, idle):
        def is_read():
            demand = self.demand()
            return demand["age"] is not None and sum(n["count"] for n in demand["needs"]) == idle

        eventually(is_read, timeout=60)

    def problems(self):
        found = self.server.status(*self.flags)["problems"]
        return {each["code"]: each["message"] for each in found}

    def status(self):
        done = glideway("status", "--server", self.server.url, *self.flags, check=False)
        return " ".join(done.stdout.split())

    def page(self, path):
        headers = {"Authorization": f"Bearer {self.token}"}
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.server.port}{path}", None, headers
        )
        with urllib.request.urlopen(request, timeout=60) as answer:
            return answer.read().decode()


@pytest.fixture
def reader(loop):
    return Reader(loop)


@pytest.fixture
def repository():
    folder = Path("/cvmfs/icecube.opensciencegrid.org")  # the testbed's root is its own
    folder.mkdir(parents=True)
    (folder / "README").touch()
    yield folder.name
    shutil.rmtree(folder)


def cycle(loop, site):
    """Runs one cycle of a site's client, and returns how many glideins of each kind it started."""
    glideway("client", "--once", "--config", loop.configs[site], **loop.as_site())
    started = Counter()
    for decision in loop.status(site)["decisions"]:
        assert not decision["backing_off"]
        started[decision["kind"]] += decision["start"]
    return +started


def would_start(loop, site, kinds):
    """The same as `cycle`, from a dry run."""
    plan = glideway("client", "--dry-run", "--config", loop.configs[site], **loop.as_site()).stdout
    found = re.findall(r"(\d+) of this would be submitted as (\S+)", plan)
    return {
        kind: sum(int(count) for count, tag in found if prefix_of(tag) == tag_prefix(site, kind))
        for kind in kinds
    }


def wait_until_finished(loop, cluster, count):
    """Returns the sites at which a cluster's jobs ran."""

    def sites():
        found = loop.finished(cluster, "MachineAttrGlidewaySite0")
        return len(found) == count and set(found)

    return eventually(sites, timeout=120, pause=0.5)


def test_jobs_that_nothing_matches_cost_one_probe_a_kind_and_delay_nobody(loop, reader):
    kinds = {"sized": "", "fixed": 'cpus = 2\nmemory = "2 GB"'}
    loop.add_site("cedar", "slurm", kinds, idle_exit=10)
    typos = loop.submit("requirements = HAS_CVMFS_typo", SMALL, count=6)
    reader.wait_for_demand(6)
    assert cycle(loop, "cedar") == {"sized": 1, "fixed": 1}
    while loop.glideins_left() or slots():  # until the probes have left, unclaimed
        assert not cycle(loop, "cedar")
    assert not cycle(loop, "cedar")
    assert [len(loop.started("cedar", kind)) for kind in kinds] == [1, 1]
    assert reader.demand()["unservable"] == 6
    assert not loop.status("cedar")["failures"]

    loop.server.stop()
    loop.server.start()
    reader.wait_for_demand(6)
    assert not cycle(loop, "cedar")

    # Only a real worker tells its OS, so a server that had forgotten would start just a probe.
    on = 'requirements = GLIDEIN_SiteResource == "{}" && OpSysName == "Debian"'.format
    condor("condor_hold", typos)
    reader.wait_for_demand(0)
    good = [loop.submit(SMALL, "accounting_group_user = ann", on(kind), count=3) for kind in kinds]
    reader.wait_for_demand(6)
    alone = would_start(loop, "cedar", kinds)
    condor("condor_release", typos)
    reader.wait_for_demand(12)
    assert cycle(loop, "cedar") == alone == {"sized": 3, "fixed": 2}
    loop.start_client("cedar")
    assert [wait_until_finished(loop, cluster, 3) for cluster in good] == [{"cedar"}] * 2


def test_jobs_get_the_sites_and_repositories_that_they_name(loop, reader, repository):
    loop.add_site("cedar", "slurm", {"main": ""}, f'cvmfs = ["{repository}"]', idle_exit=60)
    loop.add_site("oak", "local", {"main": ""})
    for_oak = loop.submit('+DESIRED_Sites = "oak"', SMALL, count=2)
    reader.wait_for_demand(2)
    assert not cycle(loop, "cedar")

    loop.start_client("cedar")
    wishes = ['GLIDEIN_Site == "cedar"', f"HAS_CVMFS_{repository.replace('.', '_')}"]
    clusters = [loop.submit(f"requirements = {wish}", SMALL, count=1) for wish in wishes]
    assert [wait_until_finished(loop, cluster, 1) for cluster in clusters] == [{"cedar"}] * 2
    assert slots()  # cedar's idle workers neither run the jobs for oak, nor count against them
    loop.start_client("oak")
    assert wait_until_finished(loop, for_oak, 2) == {"oak"}


def test_a_cpu_job_leaves_the_gpu_glidein_alone(loop):
    gpu = 'gpu_only = true\nenvironment = { CUDA_VISIBLE_DEVICES = "0" }'
    loop.add_site("cedar", "local", {"gpu": gpu}, idle_exit=600)  # Slurm has no GPUs here
    cpu_job = loop.submit(SMALL, "priority = 10", count=1)  # so it is offered each slot first
    gpu_job = loop.submit(SMALL, "request_gpus = 1", count=1)
    loop.start_client("cedar")
    assert wait_until_finished(loop, gpu_job, 1) == {"cedar"}
    assert condor_q("NumJobStarts", constraint=f"ClusterId == {cpu_job}") == ["0"]
    assert len(loop.started("cedar", "gpu")) == 1


def test_jobs_that_fit_no_site_and_an_expired_pool_token_show(loop, reader):
    loop.add_site("cedar", "slurm", {"main": ""})
    loop.start_client("cedar")
    eventually(lambda: WELL in reader.page("/"), timeout=60)
    too_large = loop.submit("request_memory = 1TB", count=540)
    words = "no site's glideins can run 540 idle jobs"
    eventually(lambda: words in reader.problems().get("unservable_jobs", ""), timeout=60)
    assert words in reader.status()
    assert "can run 540 idle jobs" in reader.page("/")
    assert WELL not in reader.page("/")
    words = "none of the pool's 540 idle jobs can run on this kind"
    eventually(lambda: words in reader.status(), timeout=60)
    assert "540 idle jobs can run on this kind" in reader.page("/site?name=cedar")
    assert not loop.started("cedar")
    loop.pool.remove(too_large)
    eventually(lambda: WELL in reader.page("/"), timeout=60)

    identity = ("-identity", f"{USER}@testbed", "-authz", "ADVERTISE_STARTD")
    loop.write("pool.token", condor("condor_token_create", *identity, "-lifetime", "1"))
    words = "pool.token expired at"
    eventually(lambda: words in str(loop.status("cedar")["decisions"]), timeout=60)
    problems = {each["code"]: each["message"] for each in loop.status("cedar")["problems"]}
    assert words in problems["pool_token"]
    assert words in reader.status()
    assert WELL not in reader.page("/")
    assert words in reader.page("/") and words in reader.page("/site?name=cedar")


@pytest.fixture
def negotiator_as_the_manual_says():
    lines = re.findall("^NEGOTIATOR_.*", (ROOT / "docs/operator/pool.md").read_text(), re.MULTILINE)
    with configured("\n".join(lines), "-negotiator"):
        yield


@pytest.mark.usefixtures("negotiator_as_the_manual_says")
def test_the_ad_of_a_killed_glidein_covers_no_job(loop):
    loop.add_site("cedar", "slurm", {"main": ""}, idle_exit=600)
    loop.start_client("cedar")
    wait_until_finished(loop, loop.submit(SMALL, count=1), 1)
    free = ("condor_status", "-constraint", "PartitionableSlot && Cpus > 0", "-af", "Name")
    [name] = eventually(lambda: condor(*free).split(), timeout=60)
    [glidein] = map(psutil.Process, loop.started("cedar"))
    glidein.suspend()  # or it would see its worker die, and tidy up
    for process in [*glidein.children(recursive=True), glidein]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    cluster = loop.submit(SMALL, count=1)
    eventually(lambda: len(loop.started("cedar")) == 2, timeout=60)
    assert name in condor(*free).split()
    wait_until_finished(loop, cluster, 1)
