import json
import os

import pytest

from glideway.cli.main import COMMANDS
from glideway.client.delivery.rpc_client import call
from glideway.client.settings import ClientSettings
from glideway.common.messages.calls import Receipt, ReportCall
from tests.builders import report
from tests.support import free_port, glideway, glideway_json


def test_help_describes_every_command():
    described = {
        line.split()[0] for line in glideway("--help").stdout.splitlines() if "  " in line[3:]
    }
    assert described >= set(COMMANDS)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["snapshto"], "did you mean `snapshot`?"),
        (["client"], "give --site NAME"),
        (["client", "--site", "a", "--interval", "-1"], "--interval"),
        (["client", "--site", "a", "--token-file", "absent"], "cannot read"),
        (["client", "--site", "a", "--state-dir", "/dev/null/x"], "choose another `state_dir`"),
        (["snapshot", "--config", "absent.toml"], "cannot read absent.toml"),
        (["server", "--no-auth", "--listen", "0.0.0.0:1"], "only on loopback"),
        (["server", "--tls-cert", "absent.pem"], "PEM"),
        (["token", "add", "two\nlines"], "not a name"),
        (["token", "revoke", "nobody"], "no server's database is in"),
        (["client", "--site", "a", "--token-file", "gw_secret"], "not the token"),
        (["server", "--listen", "a..b:1"], "not an address"),
        (["status", "--server", f"ws://127.0.0.1:{free_port()}"], "is the server running?"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else value,
)
def test_bad_input_gets_its_cause(arguments, expected):
    result = glideway(*arguments, check=False)
    assert result.returncode != 0
    assert expected in result.stderr


def test_tokens_are_added_listed_and_revoked(tmp_path):
    folder = ["--state-dir", tmp_path / "server"]
    (secret,) = glideway("token", "add", "cedar", *folder).stdout.split()
    glideway("token", "add", "grafana", "--role", "reader", *folder)
    assert "revoke it first" in glideway("token", "add", "cedar", *folder, check=False).stderr
    assert "mean `cedar`" in glideway("token", "revoke", "ceder", *folder, check=False).stderr
    table = glideway("token", "list", *folder).stdout
    assert ("cedar" in table, secret in table) == (True, False)
    glideway("token", "revoke", "cedar", *folder)
    assert [(t["name"], t["role"]) for t in glideway_json("token", "list", *folder)] == [
        ("grafana", "reader")
    ]


def test_snapshot_and_dry_run_need_no_server_and_store_nothing(tmp_path):
    flags = ["--scheduler", "local", "--state-dir", tmp_path / "unused"]
    total = glideway_json("snapshot", *flags)["total"]
    assert (total["jobs"]["idle"], total["capacity"]["cpus"]["free"] > 0) == (0, True)
    assert json.loads(glideway("client", "--dry-run", *flags).stdout)["total"] == total
    assert "main" in glideway("snapshot", *flags).stdout
    assert not (tmp_path / "unused").exists()


def test_snapshot_does_not_import_what_only_the_daemon_needs(tmp_path):
    """These imports would take longer than reading a large Slurm queue."""
    flags = ["--scheduler", "local", "--state-dir", tmp_path, "--json"]
    result = glideway("snapshot", *flags, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "glideway.client.reader" in imported
    assert not imported & {"asyncio", "tornado", "rich", "glideway.client.glideins.factory"}


def test_a_site_can_show_only_its_own_jobs(tmp_path):
    (tmp_path / "c.toml").write_text('own_jobs_only = true\nscheduler = "local"')
    assert glideway_json("snapshot", "--config", tmp_path / "c.toml")["total"]["jobs"] is None


def test_status_shows_a_sites_text_as_text(start_server):
    server, name = start_server("--no-auth"), "[red]x[/b] :smile:"
    failed = report(total=None, partitions=(), error="\x1b[2Jgone")
    call(ClientSettings(server=server.url), "report", ReportCall(name, failed), Receipt)
    assert f"{name}: \\x1b[2Jgone" in glideway("status", "--server", server.url).stdout


def test_doctor_finds_what_is_wrong_with_a_site(start_server, tmp_path):
    server, token = start_server(), tmp_path / "token"
    token.write_text(glideway("token", "add", "cedar", "--state-dir", server.state_dir).stdout)
    flags = ["doctor", "--server", server.url, "--scheduler", "local", "--token-file", token]
    token.chmod(0o600)
    assert {finding["result"] for finding in glideway_json(*flags, "--site", "cedar")} == {"ok"}
    token.chmod(0o644)
    result = glideway(*flags, "--site", "ceder", check=False)
    assert result.returncode == 1
    assert "chmod 600" in result.stdout
    assert "not that of site `ceder`" in result.stdout


@pytest.mark.parametrize(("mode", "result"), [(0o600, "ok"), (0o644, "warning")])
def test_doctor_warns_of_a_password_that_all_can_read(tmp_path, mode, result):
    config = tmp_path / "server.toml"
    config.write_text(f'database = "postgresql://me:hush@127.0.0.1:{free_port()}/glideway"')
    config.chmod(mode)
    found = glideway_json("doctor", "server", "--config", config, check=False)
    assert [each["result"] for each in found if each["check"] == "password"] == [result]
    assert "hush" not in str(found)


def test_doctor_finds_what_is_wrong_with_a_server(tmp_path):
    closed = f"127.0.0.1:{free_port()}"
    flags = ["--listen", closed, "--statsd", closed, "--carbon", closed, "--state-dir", tmp_path]
    (tmp_path / "server.db").write_text("damaged " * 100)
    failed = [f for f in glideway_json("doctor", *flags, check=False) if f["result"] == "failed"]
    assert [finding["check"] for finding in failed] == ["database", "statsd", "Carbon"]
