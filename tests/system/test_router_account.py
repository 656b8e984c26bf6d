"""The client finds the router's jobs in real queues, and names nobody."""

import msgspec
import pytest

from glideway.client.reader import Reader
from glideway.client.settings import ClientSettings
from tests.support import eventually
from tests.system import gridengine, slurm
from tests.system.htcondor import USER, condor
from tests.system.htcondor import pool as pool
from tests.system.slurm import slurm_queue as slurm_queue


@pytest.fixture
def submit(pool, slurm_queue):
    """By scheduler, a function that submits two jobs as `pilot`."""
    arrays = []
    yield {
        "slurm": lambda: slurm.sbatch("--array=1-2"),
        "gridengine": lambda: arrays.append(gridengine.qsub("-t", "1-2")),
        "htcondor": lambda: pool.submit(count=2),
    }
    for array in arrays:
        condor("qdel", array)
        eventually(lambda: not gridengine.qstat(), timeout=90)


@pytest.mark.parametrize("scheduler", ["slurm", "gridengine", "htcondor"])
def test_only_the_accounts_jobs_are_summed_up(scheduler, submit):
    readers = [
        Reader(ClientSettings(site="cedar", scheduler=scheduler, router_account=name))
        for name in (USER, "galaxy")
    ]
    tallies = [reader.next_report(None)[1] for reader in readers]
    submit[scheduler]()
    ours, other = (r.next_report(tally)[0] for r, tally in zip(readers, tallies, strict=True))
    jobs = ours.account.total
    assert jobs.idle + jobs.running == sum(each.count for each in jobs.arrivals) == 2
    assert other.account.total.idle + other.account.total.running == 0
    assert USER.encode() not in msgspec.json.encode(ours)
