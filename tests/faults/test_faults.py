import contextlib
import os
import re
import sqlite3
import subprocess
import sys

import psutil
import pytest

from glideway.client.delivery.rpc_client import call
from glideway.client.schedulers.local.model import JobSpec
from glideway.client.settings import ClientSettings
from glideway.common.messages.report import Resources
from tests.faults.evidence import acknowledged, await_reports, count, settle
from tests.faults.strikes import FAULTS
from tests.faults.world import MAX_TOTAL, World, wait_for
from tests.support import ROOT, eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has prlimit")


def test_a_round_of_faults_does_no_harm_and_leaves_no_process(tmp_path):
    command = [sys.executable, "-m", "tests.faults", "one-server", "--rounds", "1"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("struck: ") == len(FAULTS)
    assert re.search(r"[1-9]\d* glideins that filled a cap", result.stdout)

    def left_behind():
        everyone = psutil.process_iter(["environ"])
        return [p for p in everyone if (p.info["environ"] or {}).get("TMPDIR") == str(tmp_path)]

    eventually(lambda: not left_behind())


@pytest.fixture
def world(tmp_path):
    with contextlib.ExitStack() as stack:
        yield World(tmp_path, stack)


def test_each_count_finds_planted_harm(world):
    def harm():
        return +count(world)[1]

    site, other = world.sites
    await_reports(site, other)
    world.set_demand(100)
    wait_for("glideins", site.queue.is_active)
    settle(world)
    assert not harm()

    reports = [each.report for each in acknowledged(site)]
    busy = next(report for report in reports if report["total"]["glideins"]["submitted"])
    world.call("report", site=site.name, report=busy | {"id": "again"})
    assert harm() == {"submissions counted twice": busy["total"]["glideins"]["submitted"]}

    with contextlib.closing(sqlite3.connect(world.server.folder / "server.db", 60)) as db, db:
        db.execute("DELETE FROM reports WHERE id IN (?, 'again')", [busy["id"]])
    assert harm()["acknowledged reports lost"] == 1
    assert harm()["submissions lost"] == busy["total"]["glideins"]["submitted"]
    assert harm()["points in Carbon without a report"] == 1

    call(ClientSettings(server=site.relay.url), "report", {"site": site.name, "report": busy}, dict)
    assert (harm()["reports counted twice"], harm()["acknowledged reports lost"]) == (1, 0)

    world.carbon.lines.clear()
    assert harm()["reports missing in Carbon"] >= len(reports) // 2

    spec = JobSpec(command=["sleep", "60"], resources=Resources(1, 1))
    other.queue.submit(spec, count=MAX_TOTAL + 1)
    assert harm()["glideins over a cap"]
