"""Real client and server processes, on the `local` scheduler unless a fault needs a stand-in."""

import os
import signal
from itertools import pairwise

import pytest
import trustme

from glideway.client import schedulers
from glideway.client.reader import Reader
from glideway.client.settings import ClientSettings
from glideway.common.retry import Backoff
from tests.relay import Relay
from tests.support import eventually, free_port, glideway, is_gone, write_command


@pytest.fixture
def client_flags(tmp_path):
    def flags(url, settings="", scheduler="local"):
        config = tmp_path / "site.toml"
        config.write_text(f'site = "cedar"\nstate_dir = "cedar"\ninterval = 0.5\n{settings}')
        return ["client", "--config", config, "--server", url, "--scheduler", scheduler]

    return flags


@pytest.fixture
def tls_server(start_server, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "s.pem"
    )
    server = start_server("--tls-cert", tmp_path / "s.pem")
    server.url = server.url.replace("ws:", "wss:")
    token = glideway("token", "add", "cedar", "--state-dir", server.state_dir).stdout
    (tmp_path / "token").write_text(token)
    server.access = ["--token-file", tmp_path / "token", "--ca-file", tmp_path / "ca.pem"]
    return server


def test_no_report_is_lost_or_doubled_when_either_side_is_killed(
    start_server, start_daemon, client_flags
):
    server = start_server("--no-auth")
    client = start_daemon(*client_flags(server.url))
    acknowledged = eventually(lambda: server.history("cedar"))
    server.kill()
    eventually(lambda: "wait in the spool" in client.log)
    client.kill()
    for _ in range(3):
        failed = glideway(*client_flags(server.url), "--once", check=False)
        assert (failed.returncode, "waits in the spool" in failed.stderr) == (1, True)
    server.start()
    assert server.history("cedar")[: len(acknowledged)] == acknowledged
    known = len(server.history("cedar"))
    restarted = server.status()["time"]
    assert glideway(*client_flags(server.url), "--once").stderr == ""
    times = [report.time for report in server.history("cedar")]
    assert all(earlier < later for earlier, later in pairwise(times))
    assert len(times) >= known + 4
    assert times[-2] < restarted < times[-1]


def test_submitted_total_grows_across_runs_from_cron(start_server, client_flags, tmp_path):
    server = start_server("--no-auth")
    for count in (0, 2, 3):
        if count:
            glideway("local", "submit", "--state-dir", tmp_path / "cedar", "--count", count, "true")
        glideway(*client_flags(server.url), "--once")
    counts = [
        (r.total.jobs.submitted, r.total.jobs.submitted_total) for r in server.history("cedar")
    ]
    assert counts == [(0, 0), (2, 2), (3, 5)]


def test_a_report_whose_receipt_was_lost_arrives_once(start_server, client_flags):
    server = start_server("--no-auth")
    with Relay(server.port) as relay:
        relay.swallow_reply_with = b"duplicate"
        assert glideway(*client_flags(relay.url), "--once", check=False).returncode == 1
        assert len(server.history("cedar")) == 1
        glideway(*client_flags(relay.url), "--once")
    assert len(server.history("cedar")) == 2


@pytest.mark.parametrize("interval", ["0.5", "1h"], ids=["by a call", "by a ping"])
def test_a_dead_link_is_noticed(start_server, start_daemon, client_flags, interval):
    server = start_server("--no-auth")
    with Relay(server.port) as relay:
        start_daemon(*client_flags(relay.url, "network_timeout = 1"), "--interval", interval)
        eventually(lambda: server.history("cedar"))
        relay.dead_through = len(relay.openings)
        eventually(lambda: len(relay.openings) > relay.dead_through, timeout=40)


def test_a_backlog_passes_the_rate_limit_in_time(start_server, client_flags, tmp_path):
    (tmp_path / "server.toml").write_text("max_calls_per_second = 0.5")
    server = start_server("--no-auth", "--config", tmp_path / "server.toml")
    server.stop()
    glideway(*client_flags(server.url), "--once", check=False)
    server.start()
    glideway(*client_flags(server.url), "--once")
    assert len(server.history("cedar")) == 2


def test_it_posts_where_websockets_are_blocked(start_server, start_daemon, client_flags):
    server = start_server("--no-auth")
    with Relay(server.port) as relay:
        relay.blocks_websockets = True
        client = start_daemon(*client_flags(relay.url))
        eventually(lambda: len(server.history("cedar")) > 1)
    assert "connected by POST" in client.log


def test_tls_needs_the_right_ca(tls_server, client_flags):
    refused = glideway(*client_flags(tls_server.url), *tls_server.access[:2], "--once", check=False)
    assert "is not trusted" in refused.stderr
    assert "ca_file" in refused.stderr
    glideway(*client_flags(tls_server.url), *tls_server.access, "--once")
    assert tls_server.site("cedar", *tls_server.access)["total"]["jobs"]["idle"] == 0


def test_a_renewed_certificate_is_served_after_sighup(tls_server, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "s.pem"
    )
    tls_server.process.send_signal(signal.SIGHUP)
    assert eventually(lambda: tls_server.status(*tls_server.access))["sites"]


def test_it_posts_through_a_proxy_that_never_sees_the_token(tls_server, client_flags):
    with Relay(tls_server.port) as proxy:
        environment = {**os.environ, "HTTPS_PROXY": f"http://127.0.0.1:{proxy.port}"}
        glideway(*client_flags(tls_server.url), *tls_server.access, "--once", env=environment)
    assert proxy.openings
    assert all(o.startswith(b"CONNECT") and b"gw_" not in o for o in proxy.openings)
    assert tls_server.site("cedar", *tls_server.access)["total"]


def test_a_client_takes_up_a_replaced_token(tls_server, start_daemon, client_flags, tmp_path):
    client = start_daemon(*client_flags(tls_server.url), *tls_server.access)
    eventually(lambda: tls_server.site("cedar", *tls_server.access)["connected"])
    folder = ["--state-dir", tls_server.state_dir]
    glideway("token", "revoke", "cedar", *folder)
    eventually(lambda: "unknown or revoked" in client.log)
    (tmp_path / "token").write_text(glideway("token", "add", "cedar", *folder).stdout)
    eventually(lambda: "reach the server again" in client.log)
    assert "gw_" not in client.log + tls_server.log


@pytest.fixture
def slow_clock(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import time\nreal = time.time\ntime.time = lambda: real() - 7200"
    )
    return {**os.environ, "PYTHONPATH": str(tmp_path)}


def test_setting_the_clock_right_does_not_misplace_the_spool(
    start_server, client_flags, slow_clock
):
    glideway(*client_flags(f"ws://127.0.0.1:{free_port()}"), "--once", env=slow_clock, check=False)
    server = start_server("--no-auth")
    glideway(*client_flags(server.url), "--once")
    spooled, fresh = server.history("cedar")
    assert 0 < fresh.time - spooled.time < 600


def test_a_state_folder_serves_one_site(start_server, client_flags):
    flags = [*client_flags(start_server("--no-auth").url), "--once"]
    glideway(*flags)
    assert "state of site `cedar`" in glideway(*flags, "--site", "oak", check=False).stderr


def test_a_scheduler_that_left_the_path_is_unknown_not_empty(tmp_path, monkeypatch):
    monkeypatch.setattr(schedulers, "resolve", lambda _: "local")
    reader = Reader(ClientSettings(site="cedar", state_dir=tmp_path))
    first, tally, _ = reader.next_report(None)
    assert "no batch system" in first.notes[0]
    tally.scheduler = "slurm"
    assert "slurm is no longer found" in reader.next_report(tally)[0].error


def test_a_wrong_clock_is_shown_and_corrected(start_server, client_flags, slow_clock):
    server = start_server("--no-auth")
    flags = [*client_flags(server.url), "--interval", 60, "--once"]
    glideway(*flags, env=slow_clock)
    site = server.site("cedar")
    assert (site["state"], site["clock_offset"]) == ("online", pytest.approx(-7200, abs=5))
    assert "behind" in glideway("status", "--server", server.url).stdout


def test_a_second_client_is_refused(start_server, start_daemon, client_flags):
    server = start_server("--no-auth")
    first = start_daemon(*client_flags(server.url))
    eventually(lambda: server.history("cedar"))
    second = glideway(*client_flags(server.url), "--once", check=False)
    assert (second.returncode, f"process {first.process.pid}" in second.stderr) == (1, True)


@pytest.fixture
def broken_slurm(tmp_path):
    def install(script):
        for name in ("squeue", "sinfo", "scontrol"):
            write_command(tmp_path / "bin", name, script)
        return {**os.environ, "PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}

    return install


def test_a_failing_scheduler_is_unknown_not_empty(start_server, client_flags, broken_slurm):
    server = start_server("--no-auth")
    flags = [*client_flags(server.url, scheduler="slurm"), "--interval", 60, "--once"]
    assert glideway(
        *flags, env=broken_slurm("echo no controller >&2; exit 1"), check=False
    ).returncode
    site = server.site("cedar")
    assert (site["state"], site["total"], site["partitions"]) == ("unreadable", None, {})
    assert "no controller" in site["cause"]


def test_a_hung_scheduler_freezes_no_cycle(start_server, start_daemon, client_flags, broken_slurm):
    server = start_server("--no-auth")
    flags = client_flags(server.url, "command_timeout = 0.3", "slurm")
    start_daemon(*flags, env=broken_slurm("sleep 3600 & wait"))
    eventually(lambda: len(server.history("cedar")) >= 3)
    assert all("no answer" in report.error for report in server.history("cedar"))


def test_sigterm_ends_a_client_that_waits_on_everything(
    start_server, start_daemon, client_flags, broken_slurm, tmp_path
):
    server = start_server("--no-auth")
    server.process.send_signal(signal.SIGSTOP)
    flags = client_flags(server.url, 'command_timeout = "1h"\nnetwork_timeout = "1h"', "slurm")
    client = start_daemon(*flags, env=broken_slurm(f"sleep 3600 & echo $! >{tmp_path}/pid; wait"))
    pid = int(eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
    assert client.stop() == 0
    eventually(lambda: is_gone(pid))


def test_pauses_grow_to_a_limit_and_differ():
    backoff = Backoff(1, 60)
    pauses = [backoff.pause() for _ in range(20)]
    assert pauses[:6] == sorted(pauses[:6])
    assert all(30 <= pause <= 60 for pause in pauses[6:])
    assert len(set(pauses)) == 20
