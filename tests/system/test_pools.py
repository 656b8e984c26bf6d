"""Two pools' clients on real Slurm, with one account, one site name and one log folder."""

import json
import shutil

from tests.support import glideway, write_command
from tests.system.htcondor import as_user
from tests.system.pilot import folder as folder
from tests.system.slurm import sbatch, slurm_queue, squeue, wait_until_running  # noqa: F401

SETTINGS = """
site = "cedar"
scheduler = "slurm"
transport = "none"
state_dir = "{name}"
[glideins]
start_script = "start.sh"
demand_file = "{name}.json"
log_dir = "logs"
[glideins.partitions.main]
max_total = 3
walltime = "10m"
"""


def test_each_client_touches_only_its_own_pools_glideins(slurm_queue, folder):  # noqa: F811
    def run(name, *command):
        flags = ["--config", folder / f"{name}.toml"]
        return glideway(*command, *flags, cwd=folder, **as_user()).stdout

    def cycle(name, demand):
        (folder / f"{name}.json").write_text(json.dumps([{"memory": 100, "count": demand}]))
        run(name, "client", "--once")
        return set(squeue("--user=pilot"))

    sbatch("--exclusive", as_pilot=False)  # so that the glideins wait
    wait_until_running(1)
    write_command(folder, "start.sh", "sleep 600")
    for name in "ice", "fire":
        (folder / f"{name}.toml").write_text(SETTINGS.format(name=name))
    ices = cycle("ice", 100)
    both = cycle("fire", 100)
    assert (len(ices), len(both)) == (3, 6)

    shutil.rmtree(folder / "fire")
    assert cycle("fire", 100) == both
    assert cycle("fire", 0) == ices
    fires = cycle("fire", 100) - ices
    assert "Removed 3 glideins" in run("ice", "stop")
    assert (set(squeue("--user=pilot")), len(fires)) == (fires, 3)
