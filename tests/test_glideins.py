"""The whole loop in real processes, on `local`, with a start script that only sleeps."""

import json
import os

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
    eventually(lambda: "cancelling 3 waiting glideins, because the pool needs fewer" in client.log)


def test_a_dry_run_shows_what_cron_then_does(site, server):
    site.set_demand(2)
    dry_run = glideway("client", *site.flags, "--dry-run").stdout
    assert "starting 2 glideins, because the pool needs that many" in dry_run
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
