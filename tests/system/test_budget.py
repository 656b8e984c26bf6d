"""A budget on real Slurm, judged by Slurm's own records of what it ran."""

import json
import shutil

import pytest

from glideway.common.allocation.tags import tag_prefix
from tests.support import eventually, glideway_json, write_command
from tests.system.batch_records import Slurm
from tests.system.htcondor import as_user
from tests.system.pilot import folder as folder
from tests.system.slurm import squeue

BUDGET = 135  # core-seconds
COST = 60  # the least that a glidein reserves, since Slurm rounds its walltime up to a minute
SITE = f"""
    site = "budgeted"
    scheduler = "slurm"
    transport = "none"
    state_dir = "state"
    interval = 1
    [glideins]
    start_script = "start.sh"
    demand_file = "demand.json"
    budget = {{ core_hours = {BUDGET / 3600} }}
    [glideins.partitions.main]
    queue = "main"
    walltime = "30s"
    max_cpus = 1
"""


def test_a_budget_is_used_up_once_although_the_state_folder_is_lost(folder, start_daemon):
    write_command(folder, "start.sh", "sleep 20")
    (folder / "demand.json").write_text(json.dumps([{"memory": 100, "count": 50}]))
    (folder / "site.toml").write_text(SITE)
    flags = "--config", folder / "site.toml"
    as_site = {"cwd": folder, **as_user(XDG_STATE_HOME=str(folder / "xdg"))}
    slurm, ours = Slurm(), tag_prefix("budgeted")

    def spent_in_the_end():
        shown = glideway_json("budget", *flags, **as_site)
        assert [each["code"] for each in shown["problems"]] == ["budget_spent"]
        assert not shown["budgets"][0]["reserved"]
        assert not squeue()
        return shown["budgets"][0]["spent"] * 3600

    def runs():
        return [run.core_seconds for run in slurm.runs() if run.tag.startswith(ours)]

    with slurm.set_up(None):
        client = start_daemon("client", *flags, **as_site)
        eventually(lambda: slurm.log.exists() and runs(), timeout=120, pause=1)
        client.kill()
        shutil.rmtree(folder / "state")
        client.start()
        spent = eventually(spent_in_the_end, timeout=180, pause=2)
        assert BUDGET - COST < sum(runs()) <= BUDGET
        assert spent == pytest.approx(sum(runs()), abs=1)
