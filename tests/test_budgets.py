"""Budgets in real processes: two sites on `local`, with a start script that only sleeps."""

import json
import shutil

import pytest

from tests.support import eventually, glideway, glideway_json, write_command


@pytest.fixture
def write_site(tmp_path, daemons):
    written = []

    def write(name, url, budget=""):
        write_command(tmp_path, "start.sh", "sleep 600")
        written.append(config := tmp_path / f"{name}.toml")
        config.write_text(f"""
            server = "{url}"
            site = "{name}"
            scheduler = "local"
            state_dir = "{name}"
            interval = 0.5
            local = {{ cpus = 8, memory = "8 GB" }}
            [glideins]
            start_script = "start.sh"
            {budget}
            [glideins.partitions.main]
            walltime = "1h"
            max_cpus = 1
        """)
        return ["--config", config]

    yield write
    for daemon in daemons:
        daemon.kill()
    for config in written:
        glideway("stop", "--config", config, check=False)


def running(flags):
    return glideway_json("snapshot", *flags)["total"]["glideins"]["running"]


def test_the_demand_moves_on_and_a_lost_ledger_refills_nothing(
    tmp_path, start_server, start_daemon, write_site
):
    server = start_server("--no-auth")
    poor = write_site("cedar", server.url, "budget = { core_hours = 1000 }")
    rich = write_site("maple", server.url)
    assert "998 spent" in glideway("budget", *poor, "--spent-core-hours", "997.9").stdout
    (tmp_path / "demand.json").write_text(json.dumps([{"memory": 500, "count": 5}]))
    glideway("demand", "--server", server.url, "--set", tmp_path / "demand.json")
    client = start_daemon("client", *poor)
    eventually(lambda: running(poor) == 2)
    start_daemon("client", *rich)
    eventually(lambda: running(rich) == 3)
    eventually(lambda: "because the site's budget for core-hours allows no more" in client.log)
    (budget,) = server.site("cedar")["budgets"]
    assert budget["left"] == pytest.approx(0.1, abs=0.01)
    assert "budget_low" in [each["code"] for each in server.site("cedar")["problems"]]

    client.kill()
    assert "ask for more hours" in glideway("budget", *poor).stdout
    (tmp_path / "cedar" / "ledger.json").unlink()
    for copies in tmp_path / "cedar" / "budget", tmp_path / "xdg" / "glideway" / "budgets":
        shutil.rmtree(copies)
    glideway("client", *poor, "--once")
    (budget,) = glideway_json("budget", *poor)["budgets"]
    assert (budget["spent"] >= 997.9, running(poor)) == (True, 2)
    assert "the site's budget for core-hours" in glideway("doctor", *poor, check=False).stdout


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--spent-gpu-hours", "1"], "sets no `gpu_hours`"),
        (["--spent-core-hours", "1", "--kind", "mian"], "did you mean `main`"),
        (["--spent-core-hours", "-1"], "out of range"),
    ],
)
def test_a_bad_entry_is_refused(tmp_path, write_site, flags, error):
    site = write_site("cedar", "ws://127.0.0.1:1", "budget = { core_hours = 10 }")
    assert error in glideway("budget", *site, *flags, check=False).stderr
    assert not (tmp_path / "cedar").exists()
