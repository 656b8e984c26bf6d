"""Backups, the health routes and a standby, in real processes."""

import json
import resource
import shutil
import signal
import sqlite3
import subprocess
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import trustme

from glideway.client.delivery.rpc_client import call
from glideway.client.settings import ClientSettings
from glideway.common.config.loader import load
from glideway.common.errors import ConfigError, LinkError
from glideway.common.messages.calls import Receipt, ReportCall
from glideway.common.messages.job_events import Finished
from glideway.server.settings import ServerSettings
from glideway.server.statistics.store import StatisticsStore
from glideway.server.storage.store import Store
from tests.builders import report
from tests.support import ROOT, Server, eventually, free_port, glideway, glideway_json
from tests.test_glideins import Site


def get(server, route):
    try:
        reply = urllib.request.urlopen(f"http://127.0.0.1:{server.port}{route}", timeout=20)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    with reply:
        return reply.status, json.load(reply)


def ask(server, method, params=None):
    return call(ClientSettings(server=server.url), method, params or {}, object)


def back_up(state_dir, file, **options):
    return glideway("backup", file, "--state-dir", state_dir, **options)


def restore(file, state_dir):
    """By the manual's own commands."""
    manual = (ROOT / "docs/operator/availability.md").read_text()
    script = manual.split("## Restoring")[1].split("```sh")[1].split("```")[0]
    variables = f"STATE='{state_dir}' BACKUP='{file}'"
    subprocess.run(["sh", "-ec", f"{variables}\n{script}"], check=True)


@pytest.fixture
def primary(start_server):
    return start_server("--no-auth")


@pytest.fixture
def start_standby(tmp_path, daemons):
    def start(primary, *flags, scheme="http"):
        config = tmp_path / "standby.toml"
        config.write_text(f'standby_for = "{scheme}://127.0.0.1:{primary.port}"')
        daemons.append(standby := Server(tmp_path / "standby", "--config", config, *flags))
        back_up(primary.state_dir, tmp_path / "backup.db")
        restore(tmp_path / "backup.db", standby.state_dir)
        return standby.start()

    return start


def test_a_backup_of_a_busy_server_restores_what_was_acknowledged(primary, tmp_path):
    file, sent = tmp_path / "backup.db", [report()]
    primary.send("cedar", sent[0])
    glideway("token", "add", "cedar", "--state-dir", primary.state_dir)
    ask(primary, "drain", {"site": "cedar", "reason": "new disks"})
    with ThreadPoolExecutor() as threads:
        backup = threads.submit(back_up, primary.state_dir, file)
        while not backup.done() and len(sent) < 200:
            sent.append(report())
            primary.send("cedar", sent[-1])
    assert "1 site, 1 token" in backup.result().stdout
    assert (file.stat().st_mode & 0o777, list(tmp_path.glob("*backup.db*"))) == (0o600, [file])
    primary.send("fir", report())
    primary.kill()  # which leaves its write-ahead log behind
    restore(file, primary.state_dir)
    primary.start()
    kept = [each.id for each in primary.history("cedar")]
    assert kept == [each.id for each in sent[: max(1, len(kept))]]
    (site,) = primary.status()["sites"]
    assert site["downtimes"][0]["reason"] == "new disks"
    assert glideway_json("token", "list", "--state-dir", primary.state_dir)[0]["name"] == "cedar"


@pytest.mark.parametrize("fault", ["is damaged", "holds no site", "no server's", "cannot copy"])
def test_a_good_backup_outlives_a_bad_one(tmp_path, fault):
    state, file, options = tmp_path / "state", tmp_path / "backups" / "b.db", {}
    file.parent.mkdir()
    glideway("token", "add", "cedar", "--state-dir", state)
    back_up(state, file)
    good, database = file.read_bytes(), state / Store.FILE_NAME
    if fault == "is damaged":  # a row no longer agrees with its index
        database.write_bytes(database.read_bytes().replace(b"cedarsite", b"cedaxsite"))
    elif fault == "cannot copy":  # as on a full disk
        size = (len(good) // 2,) * 2
        options["preexec_fn"] = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, size)
    else:
        shutil.rmtree(state)
        if fault == "holds no site":
            Store(state).close()
    failed = back_up(state, file, check=False, **options)
    assert (failed.returncode, fault in failed.stderr) == (1, True), failed.stderr
    assert (file.read_bytes(), list(file.parent.iterdir())) == (good, [file])


def test_a_backup_replaces_nothing_but_a_backup(tmp_path):
    glideway("token", "add", "cedar", "--state-dir", tmp_path)
    (tmp_path / "server.toml").write_text("no_auth = true")
    refusals = {"server.db": "own files", "server.toml": "not a backup", "no/b.db": "cannot write"}
    for name, refusal in refusals.items():
        assert refusal in back_up(tmp_path, tmp_path / name, check=False).stderr


def test_the_routes_need_no_token_and_follow_the_disk(start_server):
    server = start_server()
    assert get(server, "/ready") == (200, {"ready": True, "cause": None})
    with closing(sqlite3.connect(server.state_dir / Store.FILE_NAME)) as other:
        other.execute("BEGIN IMMEDIATE")
        stuck = (503, {"ready": False, "cause": "the server cannot use its disk"})
        eventually(lambda: get(server, "/ready") == stuck)
        assert get(server, "/health") == (200, {"role": "active"})
    eventually(lambda: get(server, "/ready")[0] == 200)


def test_server_takes_one_url_or_several(tmp_path):
    (file := tmp_path / "site.toml").write_text('server = ["https://a:1", "ws://b", "wss://a:1/"]')
    assert load(ClientSettings, file).servers == ("wss://a:1/jsonrpc", "ws://b/jsonrpc")
    assert load(ClientSettings, file, {"server": ("ws://c",)}).servers == ("ws://c/jsonrpc",)
    with pytest.raises(ConfigError, match="names no server"):
        load(ClientSettings, None, {"server": []})
    urls = tuple(f"ws://127.0.0.1:{free_port()}/{name}" for name in "ab")
    with pytest.raises(LinkError, match=r"/a: connection refused.*/b: connection refused"):
        call(ClientSettings(server=urls), "status", {}, object)


def test_promotion_needs_an_admin_and_a_silent_primary(start_server, start_standby, tmp_path):
    certificate = trustme.CA().issue_cert("127.0.0.1")  # which the standby has no CA for
    certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "s.pem")
    primary = start_server("--tls-cert", tmp_path / "s.pem")
    for role in ("admin", "reader"):
        token = glideway("token", "add", role, "--role", role, "--state-dir", primary.state_dir)
        (tmp_path / role).write_text(token.stdout)
    standby = start_standby(primary, scheme="https")

    def promote(role, *flags):
        flags = ["--server", standby.url, "--token-file", tmp_path / role, *flags]
        return glideway("promote", *flags, check=False).stderr

    assert "is active; stop it first" in promote("admin")
    primary.kill()
    assert "needs an admin's token" in promote("reader")
    assert "the standby alone" in promote("admin", "--server", primary.url)
    assert get(standby, "/ready") == (503, {"ready": False, "cause": "the server is a standby"})
    assert (promote("admin"), get(standby, "/ready")[0]) == ("", 200)
    standby.kill()
    assert get(standby.start(), "/health") == (200, {"role": "standby"})


def test_a_repeated_report_counts_once_on_the_standby(primary, start_standby):
    early, late = (report(finished=[Finished(1, 2, "bwa")]) for _ in range(2))
    primary.send("cedar", early)
    standby = start_standby(primary, "--no-auth")
    settings = ClientSettings(server=(standby.url, primary.url))

    def is_repeat(each):
        return call(settings, "report", ReportCall("cedar", each), Receipt).duplicate

    assert not is_repeat(late)
    assert len(primary.history("cedar")) == 2  # the active one is preferred, wherever it is listed
    primary.kill()
    assert [is_repeat(each) for each in (early, late, late)] == [True, False, True]
    assert [each.id for each in standby.history("cedar")] == [early.id, late.id]
    with closing(Store(standby.state_dir)) as store:
        assert (
            StatisticsStore(ServerSettings(), store).statistics.summaries("bwa")["cedar"].count == 2
        )


def test_a_server_that_hangs_is_passed_over(primary, start_server):
    other = start_server("--no-auth")
    urls = (primary.url, other.url)
    settings = ClientSettings(server=urls, network_timeout=3)
    primary.process.send_signal(signal.SIGSTOP)
    call(settings, "report", ReportCall("cedar", report()), Receipt)
    primary.process.send_signal(signal.SIGCONT)
    assert (len(primary.history("cedar")), len(other.history("cedar"))) == (0, 1)


def test_a_site_fails_over_and_back_within_its_caps(primary, start_standby, start_daemon, tmp_path):
    site = Site(tmp_path, primary.url)
    standby = start_standby(primary, "--no-auth")
    flags = [*site.flags, "--server", primary.url, "--server", standby.url]

    def set_demand(server, count):
        ask(server, "set_demand", {"needs": [{"shape": {"memory_mb": 500}, "count": count}]})

    def decisions(server):
        return str(ask(server, "status")["sites"])

    client = start_daemon("client", *flags)
    try:
        set_demand(primary, 2)
        set_demand(standby, 100)
        eventually(lambda: site.glideins() == (2, 0))
        primary.kill()
        eventually(lambda: "the server is a standby" in decisions(standby))
        assert (site.glideins(), ask(standby, "get_state")) == ((2, 0), [])
        glideway("promote", "--server", standby.url)
        eventually(lambda: site.glideins() == (2, 3))
        assert ask(standby, "get_state")
        known = len(primary.start().history("cedar"))
        set_demand(primary, 100)
        eventually(lambda: get(standby, "/health")[1] == {"role": "standby"})
        eventually(lambda: len(primary.history("cedar")) > known + 3)
        assert "max_idle" in decisions(primary)
        assert client.stop() == 0
        checks = glideway_json("doctor", *flags, check=False)
        assert [c["detail"].endswith("standby") for c in checks if c["check"] == "server"] == [0, 1]
        last = primary.history("cedar")[-1].total.glideins
        assert last.submitted_total == 5  # so none beyond the cap came and went unseen
        for server in (primary, standby):
            times = [each.time for each in server.history("cedar")]
            assert len(times) == len(set(times))
    finally:
        client.kill()
        glideway("stop", *site.flags)
        eventually(lambda: site.glideins() == (0, 0))
