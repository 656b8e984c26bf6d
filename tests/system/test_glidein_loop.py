"""Idle jobs in a real pool make real sites start glideins, which run them and leave."""

from tests.support import eventually
from tests.system import slurm
from tests.system.htcondor import NEVER_STARTS, pool, slots  # noqa: F401
from tests.system.loop import loop as loop
from tests.system.slurm import slurm_queue  # noqa: F401

SHAPES = {(1, 500): 20, (2, 1500): 12, (4, 3000): 8}


def test_forty_jobs_of_mixed_shapes_run_on_two_sites_and_no_glidein_is_left(loop):
    assert slots() == []
    for scheduler in ("slurm", "local"):
        loop.start_site(scheduler)
        eventually(lambda site=scheduler: loop.status(site)["decisions"], timeout=60)
    clusters = [
        loop.submit(f"request_cpus = {cpus}", f"request_memory = {memory}", count=count)
        for (cpus, memory), count in SHAPES.items()
    ]
    loop.wait_until_done()

    sites = [site for each in clusters for site in loop.finished(each, "MachineAttrGlidewaySite0")]
    assert (len(sites), set(sites)) == (40, {"slurm", "local"})
    assert slurm.squeue() == []
    eventually(lambda: not slots(), timeout=60)
    assert 0 < eventually(lambda: loop.status("slurm")["total"]["glideins"].get("useful_share")) < 1


def test_a_glidein_started_through_htcondor(loop):
    loop.pool.start_worker(cpus=2, extra="START = TARGET.GlidewayTag isnt undefined")
    loop.start_site("htcondor", 'directives = ["requirements = TARGET.GlidewayTag is undefined"]')
    # The site's own worker looks like a free slot of the pool, so ask for more than it holds.
    cluster = loop.submit("request_memory = 500", count=6)
    loop.wait_until_done()
    assert set(loop.finished(cluster, "MachineAttrGlidewaySite0")) == {"htcondor"}
    assert eventually(lambda: loop.status("htcondor")["total"]["glideins"].get("useful_share")) > 0


def test_jobs_that_match_and_never_start_make_the_site_back_off(loop):
    loop.add_site("slurm", "slurm", {"main": ""}, idle_exit=2)
    loop.start_client("slurm")
    loop.submit(NEVER_STARTS, "request_memory = 500", count=50)
    eventually(lambda: "back-off" in str(loop.status("slurm")["decisions"]), timeout=180, pause=1)
    assert "never claimed" in loop.status("slurm")["failures"][-1]["cause"]
    probe = "starting 1 glidein, because earlier ones failed (back-off, retrying"
    eventually(lambda: probe in loop.clients["slurm"].log, 180)
