"""The real TPV routes jobs by what a real server knows of real Slurm."""

import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import ROOT, eventually, glideway
from tests.system import slurm

TPV_PYTHON = ROOT / "build" / "tpv" / "bin" / "python"
DEPLOY = ROOT / "deploy" / "tpv"
SITES = ["cedar", "birch"]  # the example's destinations, in TPV's own order
PARTITIONS = "\n".join(
    f"PartitionName={site} Nodes=testbed DefMemPerCPU=1000 State=UP" for site in SITES
)
# The request that configurations for the TPV metascheduler API send
EXISTING_RANK = """
import requests
request = {
    "objectstores": {"nfs": {"latitude": 48.0, "longitude": 7.8}},
    "datasets": helpers.get_dataset_attributes(job.input_datasets),
    "job_info": {"tool_id": tool.id, "mem": mem, "cores": cores, "gpus": 0},
    "destinations": [{"id": d.id, **d.context} for d in candidate_destinations],
}
url = glideway_server.replace("/jsonrpc", "/process_data")
ids = requests.post(url, json=request, timeout=60).json()["sorted_destinations"]
sorted((d for d in candidate_destinations if d.id in ids), key=lambda d: ids.index(d.id))
"""


@pytest.fixture(scope="module")
def tpv():
    assert TPV_PYTHON.exists(), "TPV is not installed; run scripts/venv-tpv outside the testbed"
    with subprocess.Popen(  # -P, or this folder's modules would hide packages of the same name
        [TPV_PYTHON, "-P", Path(__file__).with_name("tpv_router.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        # Compiling Galaxy takes longer than the rest, so keep the result.
        env=os.environ | {"PYTHONPATH": str(DEPLOY), "PYTHONDONTWRITEBYTECODE": ""},
    ) as process:
        yield process
        process.kill()


@pytest.fixture
def pool(tpv, start_server, start_daemon, tmp_path):
    """Two sites, each with its own client and a destination that names its own partition."""
    config = tmp_path / "server.toml"
    config.write_text(
        'router_addresses = ["127.0.0.1"]\n'
        + "".join(f'destinations.{site}.partition = "{site}"\n' for site in SITES)
    )
    server = start_server("--config", config)

    def token(name, role):
        added = glideway("token", "add", name, "--role", role, "--state-dir", server.state_dir)
        (tmp_path / name).write_text(added.stdout)
        return tmp_path / name

    def client(site):
        flags = ["--server", server.url, "--token-file", token(site, "site"), "--interval", 1]
        flags += ["--state-dir", tmp_path / f"{site}-state"]
        return start_daemon("client", "--site", site, "--scheduler", "slurm", *flags)

    with slurm.reconfigured(PARTITIONS):
        clients = {site: client(site) for site in SITES}
        yield SimpleNamespace(server=server, clients=clients, token=token("galaxy", "reader"))


@pytest.fixture
def route(tpv, pool, tmp_path):
    """Routes a job by the shipped example, with this test's server and tools laid over it."""
    example = (DEPLOY / "tpv.yml").read_text()
    # A loaded machine may miss the usual deadline.
    patient = example.replace("rank(globals(),", "rank(globals(), timeout=60,")
    (tmp_path / "example.yml").write_text(patient)
    url = pool.server.url.replace("ws:", "http:")
    place = {"latitude": 50.1, "longitude": 8.7, "note": "a context holds anything"}
    ours = {
        "global": {"context": {"glideway_server": url, "glideway_token_file": str(pool.token)}},
        "tools": {
            "existing": {"rank": EXISTING_RANK},
            "huge": {"mem": "cores * 500"},
            "picky": {"scheduling": {"prefer": ["fast"]}},
        },
        "destinations": {
            "cedar": {"context": place},
            "birch": {"context": place, "scheduling": {"accept": ["fast"]}},
        },
    }
    (tmp_path / "ours.yml").write_text(json.dumps(ours))

    def route(tool_id="bwa"):
        config = [str(tmp_path / name) for name in ("example.yml", "ours.yml")]
        job = {"config": config, "tool_id": tool_id, "datasets": [["nfs", 10**6], [None, 5]]}
        print(json.dumps(job), file=tpv.stdin, flush=True)
        return SimpleNamespace(**json.loads(tpv.stdout.readline()))

    return route


def fill(partition):
    """Fills a partition. It gets half of the shared node, so that the other one has room."""
    slurm.empty_queue()
    for site in SITES:
        cpus = 8 if site == partition else 16
        slurm.run("scontrol", "update", f"partition={site}", f"MaxCPUsPerNode={cpus}")
    slurm.sbatch(f"--partition={partition}", "--array=1-40", "--cpus-per-task=2")
    slurm.wait_until_running(4)


def test_tpv_picks_the_emptier_site_drops_an_offline_one_and_outlives_the_server(pool, route):
    def comes_to(*order):
        def check():
            for tool_id in ("bwa", "existing"):
                answer = route(tool_id)
                assert vars(answer) == {"destination": order[0], "order": [*order], "warnings": []}
            return True

        eventually(check, timeout=90, pause=1)

    fill("cedar")
    comes_to("birch", "cedar")
    fill("birch")
    comes_to("cedar", "birch")

    fits_nowhere = route("huge")
    assert fits_nowhere.order == SITES
    assert "every destination is excluded" in fits_nowhere.warnings[0]

    pool.clients["cedar"].kill()
    comes_to("birch")

    pool.server.stop()
    first, second = route(), route("picky")
    assert (first.destination, first.order) == ("cedar", ["cedar", "birch"])
    assert "refused" in first.warnings[0]
    assert (second.order, second.warnings) == (["birch", "cedar"], [])
