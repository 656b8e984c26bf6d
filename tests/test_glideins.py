"""The whole loop in real processes, on `local`, with a start script that only sleeps."""

import json
import os
import signal

import pytest

from tests.support import eventually, glideway, glideway_json, write_command


class Site:
    def __init__(self, folder, url):
        self.folder, self.url, self.config = folder, url, folder / "site.toml"
        self.flags = ["--config", self.config]
        self.write()

    def write(self, script="sleep 600", top="", glideins=""):
        write_command(self.folder, "start.sh", script)
        self.config.write_text(f"""
            server = "{self.url}"
            site = "cedar"
            scheduler = "local"
            state_dir = "cedar"
            interval = 0.5
            {top}
            local = {{ cpus = 2, memory = "8 GB" }}
            [glideins]
            start_script = "start.sh"
            {glideins}
            [glideins.partitions.main]
            max_idle = 3
        """)

    def demand_file(self, count):
        (self.folder / "demand.json").write_text(json.dumps([{"memory": 500, "count": count}]))
        return self.folder / "demand.json"

    def set_demand(self, count):
        glideway("demand", "--server", self.url, "--set", self.demand_file(count))

    def problems(self, server):
        """The messages of the problems in the latest report, by code."""
        reports = server.history("cedar") if server.site("cedar") else []
        assert reports
        return {each.code: each.message for each in reports[-1].problems}

    def glideins(self):
        counts = glideway_json("snapshot", *self.flags)["total"]["glideins"]
        return counts["running"], counts["idle"]


@pytest.fixture
def server(start_server):
    return start_server("--no-auth")


@pytest.fixture
def site(tmp_path, server, daemons):
    site = Site(tmp_path, server.url)
    yield site
    for daemon in daemons:
        daemon.kill()
    glideway("stop", *site.flags)
    eventually(lambda: site.glideins() == (0, 0))


@pytest.mark.parametrize("transport", ["websocket", "post"])
def test_glideins_follow_demand(site, server, start_daemon, transport):
    site.write(top=f'transport = "{transport}"')
    client = start_daemon("client", *site.flags)
    site.set_demand(100)
    eventually(lambda: site.glideins() == (2, 3))
    eventually(lambda: server.site("cedar")["total"]["glideins"]["requested"]["idle"]["cpus"] == 3)
    eventually(lambda: "because max_idle" in glideway("status", "--server", server.url).stdout)
    site.set_demand(0)
    eventually(lambda: site.glideins() == (2, 0))
    eventually(lambda: "cancelling 3 waiting glideins, because the pool has no idle" in client.log)


def test_a_dry_run_shows_what_cron_then_does(site, server):
    site.set_demand(2)
    dry_run = glideway("client", *site.flags, "--dry-run").stdout
    assert "starting 2 glideins, because 2 idle jobs can run" in dry_run
    assert "start.sh" in dry_run
    assert (site.glideins(), (site.folder / "cedar").exists()) == ((0, 0), False)
    for _ in range(2):
        glideway("client", *site.flags, "--once")
    assert sum(site.glideins()) == 2


def test_stop_needs_no_server_and_lasts_until_resume(site, server, start_daemon):
    start_daemon("client", *site.flags)
    site.set_demand(100)
    eventually(lambda: site.glideins() == (2, 3))
    server.kill()
    assert "Removed 5 glideins" in glideway("stop", *site.flags).stdout
    server.start()
    site.set_demand(100)
    eventually(lambda: "stopped by" in server.site("cedar")["decisions"][0]["limit"])
    eventually(lambda: site.glideins() == (0, 0))
    glideway("resume", *site.flags)
    eventually(lambda: site.glideins() == (2, 3))


def test_drain_and_forget(site, server, start_daemon):
    client, remote = start_daemon("client", *site.flags), ["--server", server.url]
    site.set_demand(100)
    eventually(lambda: site.glideins() == (2, 3))
    assert "did you mean `cedar`" in glideway("drain", "ceder", *remote, check=False).stderr
    glideway("drain", "cedar", "--until", "+2h", "--reason", "new disks", *remote)
    eventually(lambda: site.glideins() == (2, 0))
    assert "new disks" in glideway("status", *remote).stdout
    glideway("undrain", "cedar", *remote)
    eventually(lambda: site.glideins() == (2, 3))
    client.stop()
    glideway("forget", "cedar", *remote)
    assert server.site("cedar") is None


def test_the_end_of_a_failed_glideins_log_reaches_the_server(site, server, start_daemon):
    site.write("echo cvmfs is not mounted; exit 3")
    start_daemon("client", *site.flags)
    site.set_demand(100)
    status = ["status", "--server", server.url, "--site", "cedar"]
    eventually(lambda: "back-off" in glideway(*status).stdout, timeout=60)
    assert "cvmfs is not mounted" in glideway(*status).stdout
    assert "exit code 3" in glideway(*status).stdout
    assert "`glideway resume`" in eventually(lambda: site.problems(server).get("back_off"))
    assert "`glideway resume`" in glideway("doctor", *site.flags).stdout
    site.write()
    assert "Cleared: main (1 CPU" in glideway("resume", *site.flags).stdout
    eventually(lambda: site.glideins() == (2, 3) and not site.problems(server))


def test_a_host_with_no_way_out_is_fed_through_a_file(site, server):
    site.write(top='transport = "none"', glideins='demand_file = "state"')
    site.set_demand(2)
    state = site.folder / "state"
    state.write_text(glideway("demand", "--server", server.url, "--json").stdout)
    server.kill()
    os.utime(state, (0, 0))
    assert "demand_max_age" in glideway("client", *site.flags, "--dry-run").stdout
    state.touch()
    glideway("client", *site.flags, "--once")
    assert sum(site.glideins()) == 2


def test_an_unreadable_queue_starts_nothing(site, server, tmp_path):
    for name in ("squeue", "sbatch", "scancel"):
        write_command(tmp_path / "bin", name, f"echo {name} >>{tmp_path}/calls; exit 1")
    site.set_demand(100)
    environment = {**os.environ, "PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    for _ in range(3):
        glideway(
            "client", *site.flags, "--scheduler", "slurm", "--once", env=environment, check=False
        )
    assert (tmp_path / "calls").read_text().split() == ["squeue"] * 3


def test_problems_are_reported_without_a_queue_and_cron_mails_them_once(site, server, tmp_path):
    write_command(tmp_path / "bin", "squeue", "exit 1")
    environment = {**os.environ, "PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    (tmp_path / "start.sh").unlink()
    once = ["client", *site.flags, "--scheduler", "slurm", "--once"]
    mails = [glideway(*once, env=environment, check=False).stderr for _ in range(2)]
    assert [mail.count("problem (missing_file)") for mail in mails] == [1, 0]
    assert list(site.problems(server)) == ["missing_file"]


def test_retiring_by_the_site_and_by_the_operator(site, server, start_daemon):
    client, remote = start_daemon("client", *site.flags), ["--server", server.url]
    eventually(lambda: "no demand" in site.problems(server).get("no_allocation", ""))
    site.set_demand(100)
    eventually(lambda: site.glideins() == (2, 3) and not site.problems(server))
    said = glideway("retire", *site.flags).stdout
    assert "Cancelled 3 waiting glideins" in said
    assert "could not be asked to retire" in said  # they run a start script
    eventually(lambda: list(site.problems(server)) == ["retiring"])
    assert site.glideins() == (2, 0)
    assert "Cleared: the retirement" in glideway("resume", *site.flags).stdout
    eventually(lambda: site.glideins() == (2, 3) and not site.problems(server))
    assert client.log.count("WARNING problem (retiring): retired by") == 1
    assert client.log.count("no longer a problem (retiring): retired by") == 1

    assert "retiring its glideins" in glideway("drain", "cedar", "--retire", *remote).stdout
    eventually(lambda: site.glideins() == (2, 0) and list(site.problems(server)) == ["retiring"])
    glideway("undrain", "cedar", *remote)
    eventually(lambda: site.glideins() == (2, 3) and not site.problems(server))


def test_a_site_that_never_asks_the_server_cannot_be_retired_from_there(site, server):
    site.write(glideins=f'demand_file = "{site.demand_file(0)}"')
    glideway("client", *site.flags, "--once")
    refusal = glideway("drain", "cedar", "--retire", "--server", server.url, check=False).stderr
    assert ("cannot retire glideins" in refusal, server.site("cedar")["downtimes"]) == (True, [])


def test_sighup_takes_up_good_settings_and_keeps_the_old_for_bad_ones(site, server, start_daemon):
    client, good = start_daemon("client", *site.flags, "--interval", 0.3), site.config.read_text()

    def reload(old, new):
        site.config.write_text(good.replace(old, new))
        client.process.send_signal(signal.SIGHUP)

    site.set_demand(100)
    eventually(lambda: site.glideins() == (2, 3))
    for old, new, cause in [
        ("max_idle = 3", "max_idel = 9", "`glideins.partitions.main.max_idel` is wrong"),
        ("[glideins]", "[glideins]\nsetup = [['export PIN=4711081500']]", "glideins.setup"),
        ('state_dir = "cedar"', 'state_dir = "oak"', "`state_dir` cannot change"),
        ('"start.sh"', '"strat.sh"', "strat.sh"),
        ("interval", 'token_file = "none.token"\ninterval', "none.token"),
    ]:
        reload(old, new)
        eventually(lambda cause=cause: cause in site.problems(server).get("bad_settings", ""))
        assert list(site.problems(server)) == ["bad_settings"]
    assert "did you mean `max_idle`" in client.log and "4711081500" in client.log
    assert "4711081500" not in str(server.history("cedar"))
    assert site.glideins() == (2, 3)
    for count in range(1, 6):
        reload("max_idle = 3", "max_idle = 5")
        eventually(lambda count=count: client.log.count("settings are reloaded") == count)
    eventually(lambda: site.glideins() == (2, 5) and not site.problems(server))
    eventually(lambda: server.site("cedar")["total"]["glideins"]["submitted_total"] == 7)
    history = server.history("cedar")
    assert sum(each.start for report in history for each in report.decisions) == 7
    assert {report.interval for report in history} == {0.3}
    assert client.stop() == 0
