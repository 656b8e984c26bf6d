"""A release's client with this server, this client with a release's server, and an upgrade."""

import contextlib
import json
import sqlite3
import time
import zlib

import pytest

from tests.compatibility.pool import PATIENCE, SITE
from tests.compatibility.versions import CURRENT
from tests.support import eventually, glideway


@pytest.fixture(params=["old client, new server", "new client, old server"])
def client_version(request, release, server):
    """Starts the server in one version, and returns the other."""
    client_is_old = request.param.startswith("old client")
    server.start(CURRENT if client_is_old else release)
    return release if client_is_old else CURRENT


@pytest.mark.parametrize("transport", ["websocket", "post"])
def test_glideins_follow_demand_and_back_off(client_version, server, site, transport):
    site.start(client_version, transport)
    server.set_demand(100)
    server.wait_for_glideins(running=2, idle=3)
    assert server.site_status()["connected"] is (transport == "websocket")
    server.set_demand(0)
    server.wait_for_glideins(running=2, idle=0)
    assert "back-off" not in server.request("/").text

    site.fail_glideins()
    server.set_demand(100)
    eventually(lambda: "back-off" in server.request("/").text, PATIENCE)
    eventually(lambda: "exit code 3" in server.request(f"/site?name={SITE}").text, PATIENCE)


def test_why_says_that_an_old_server_is_too_old(release, server):
    server.start(release)
    assert "too old" in glideway("why", "1.0", *server.as_admin, check=False).stderr


def test_records_wait_for_an_old_server_to_be_upgraded(release, server, site):
    server.start(release)
    site.start(CURRENT)
    server.set_demand(100)
    server.wait_for_glideins(running=2, idle=3)
    eventually(lambda: "until the server is upgraded" in site.daemon.log, PATIENCE)
    assert "too old" in glideway("usage", *server.as_admin, check=False).stderr
    assert site.daemon.log.count("records") == 1
    server.stop()
    server.start(CURRENT)
    eventually(lambda: [row["glideins"] for row in server.call("usage")["rows"]] == [2], PATIENCE)


def test_usage_says_what_an_old_client_leaves_out(release, server, site):
    server.start(CURRENT)
    site.start(release)
    server.set_demand(100)
    server.wait_for_glideins(running=2, idle=3)
    assert "send no records" in glideway("usage", *server.as_admin).stderr
    site.daemon.stop()
    site.start(CURRENT)
    eventually(lambda: [row["glideins"] for row in server.call("usage")["rows"]] == [2], PATIENCE)
    (note,) = server.call("usage")["notes"]
    assert "upgraded" in note


def test_a_budget_holds_with_an_old_server(release, server, site):
    server.start(release)
    site.start(CURRENT, glideins="budget = { core_hours = 60.1 }")  # three glideins of 20 hours
    server.set_demand(100)
    server.wait_for_glideins(running=2, idle=1)
    eventually(lambda: "budget for core-hours allows no more" in site.daemon.log, PATIENCE)


def test_an_old_release_reads_the_classes_that_demand_prints(release, server, tmp_path):
    server.start(CURRENT)
    server.set_demand(7)
    (file := tmp_path / "demand.json").write_text(
        CURRENT.run("demand", "--json", *server.as_admin).stdout
    )
    assert json.loads(file.read_text())[0]["sites"] == []
    (row,) = json.loads(release.run("demand", "--set", file, "--json", *server.as_admin).stdout)
    assert row["count"] == 7


def test_an_operators_commands(client_version, server, site, tmp_path):
    def run(*arguments):
        return client_version.run(*arguments, *server.as_admin).stdout

    site.start(client_version)
    (tmp_path / "demand.json").write_text('[{"memory": 500, "count": 100}]')
    (row,) = json.loads(run("demand", "--set", tmp_path / "demand.json", "--json"))
    assert (row["memory"], row["count"]) == (500, 100)
    server.wait_for_glideins(running=2, idle=3)

    assert "new disks" in run("drain", SITE, "--until", "+2h", "--reason", "new disks")
    server.wait_for_glideins(running=2, idle=0)
    assert "new disks" in run("status")
    run("undrain", SITE)
    server.wait_for_glideins(running=2, idle=3)

    job = {"id": 1, "destination": SITE, "tool": "bwa", "queue_time": 5, "run_time": 60}
    server.call("add_jobs", jobs=[job])
    (row,) = json.loads(run("stats", "--tool", "bwa", "--json"))["tools"]
    assert (row["destination"], row["count"], row["run_time"]["max"]) == (SITE, 1, 60)
    ranking = json.loads(run("rank", SITE, "nowhere", "--cpus", "1", "--json"))
    assert [each["site"] for each in ranking["ranked"]] == [SITE]
    assert [each["site"] for each in ranking["excluded"]] == ["nowhere"]


def test_the_problems_of_a_releases_client_have_codes(release, server, site):
    def wait_for(*codes):
        def found():
            return [each["code"] for each in server.site_status()["problems"]]

        eventually(lambda: found() == list(codes), PATIENCE)

    server.start(CURRENT)
    site.start(release)
    wait_for()
    release.run("stop", *site.flags)
    wait_for("stopped")
    release.run("resume", *site.flags)
    wait_for()
    site.fail_glideins()
    server.set_demand(100)
    wait_for("back_off")
    (site.folder / "start.sh").unlink()
    wait_for("missing_file", "back_off")


def test_status_gives_a_releases_causes_as_problems(release, server):
    server.start(release)
    (status,) = CURRENT.json("status", *server.as_admin)["sites"]
    assert status["problems"] == [{"code": "offline", "message": "has never reported"}]


def test_a_retirement_that_one_side_is_too_old_for_says_so(client_version, server, site):
    site.start(client_version)
    server.wait_for_glideins(running=0, idle=0)
    refusal = CURRENT.run("drain", SITE, "--retire", *server.as_admin, check=False)
    cause = "this server is too old" if client_version is CURRENT else "it is too old"
    assert (refusal.returncode, cause in refusal.stderr) == (1, True)


def spooled_ids(site):
    with contextlib.closing(sqlite3.connect(site.state_dir / "client.db")) as spool:
        rows = spool.execute("SELECT body FROM reports ORDER BY position").fetchall()
    return [json.loads(zlib.decompress(body))["report"]["id"] for (body,) in rows]


def queued_jobs(version, site):
    jobs = version.json("local", "list", *site.flags)["jobs"]
    return {job["id"]: (job["name"], job["state"], job["started_at"]) for job in jobs}


def ledger(site):
    return json.loads((site.state_dir / "ledger.json").read_text())


def test_an_upgrade_in_place_loses_nothing_and_starts_nothing_twice(release, server, site):
    server.start(release)
    site.start(release)
    server.set_demand(100)
    server.wait_for_glideins(running=2, idle=3)
    downtimes = server.call("drain", site=SITE, start=time.time() + 30 * 86400, reason="new roof")
    job = {"id": 1, "destination": SITE, "tool": "bwa", "queue_time": 5, "run_time": 60}
    server.call("add_jobs", jobs=[job])
    statistics = server.call("stats", tool="bwa")["tools"]
    site.stop()
    delivered = [report["id"] for report in server.history()]
    server.stop()
    for _ in range(2):
        assert "spool" in release.run("client", "--once", *site.flags, check=False).stderr
    spooled, jobs, old_ledger = spooled_ids(site), queued_jobs(release, site), ledger(site)
    assert len(set(spooled) - set(delivered)) >= 2
    assert sorted(state for _, state, _ in jobs.values()) == ["idle"] * 3 + ["running"] * 2

    server.start(CURRENT)  # with the tokens that the release made
    server.set_demand(100)
    site.start(CURRENT)
    # The server may have stored a report whose receipt the client did not live to see.
    old_ids = list(dict.fromkeys(delivered + spooled))
    eventually(lambda: len(server.history()) >= len(old_ids) + 5, PATIENCE)
    history = server.history()
    assert [report["id"] for report in history[: len(old_ids)]] == old_ids
    counts = [report["total"]["glideins"] for report in history]
    assert sum(each.get("submitted", 0) for each in counts) == counts[-1]["submitted_total"] == 5
    assert server.site_status()["downtimes"] == [each | {"retire": False} for each in downtimes]
    assert server.call("stats", tool="bwa")["tools"] == statistics
    assert server.call("add_jobs", jobs=[job])["repeated"] == 1
    assert queued_jobs(CURRENT, site) == jobs
    assert site.glideins_started() == 2
    assert ledger(site)["id"] == old_ledger["id"]
    assert ledger(site)["entries"].keys() == old_ledger["entries"].keys()

    server.set_demand(0)
    server.wait_for_glideins(running=2, idle=0)
    assert "Removed 2 glideins" in CURRENT.run("stop", *site.flags).stdout
    server.wait_for_glideins(running=0, idle=0)

    server.stop()
    going_back = release.run("token", "list", *server.flags, check=False)
    assert going_back.returncode == 1
    assert "format" in going_back.stderr


def start_glideins_and_lose_the_ledger(version, server, site):
    server.start(CURRENT)
    site.start(version)
    server.set_demand(100)
    server.wait_for_glideins(running=2, idle=3)
    site.stop()
    (site.state_dir / "ledger.json").unlink()


def test_a_releases_glideins_in_no_ledger_are_counted_and_left_alone(release, server, site):
    start_glideins_and_lose_the_ledger(release, server, site)
    jobs = queued_jobs(release, site)
    (demand := site.folder / "demand.json").write_text('[{"memory": 500, "count": 100}]')
    own_demand = f'[glideins]\ndemand_file = "{demand}"'  # the server would wait for the old client
    site.config.write_text(site.config.read_text().replace("[glideins]", own_demand))
    CURRENT.run("client", "--once", *site.flags)
    assert "unknown_pool" in [each["code"] for each in server.site_status()["problems"]]
    said = CURRENT.run("stop", *site.flags).stdout
    assert "Removed 0 glideins" in said
    assert "--unknown-pool" in said
    assert queued_jobs(CURRENT, site) == jobs
    assert "Removed 5 glideins" in CURRENT.run("stop", "--unknown-pool", *site.flags).stdout


def test_a_release_does_not_take_a_tag_with_a_pool_for_its_own(release, server, site):
    start_glideins_and_lose_the_ledger(CURRENT, server, site)
    assert "Removed 0 glideins" in release.run("stop", *site.flags).stdout
    assert "Removed 5 glideins" in CURRENT.run("stop", *site.flags).stdout
