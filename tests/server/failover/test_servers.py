"""Real servers that share a PostgreSQL, as their users see them."""

import json
import urllib.error
import urllib.request

import pytest

from glideway.client.delivery.rpc_client import call
from glideway.client.settings import ClientSettings
from glideway.common.errors import GlidewayError, RpcError
from glideway.common.messages.calls import ErrorCode, ReportCall
from tests.builders import report
from tests.compatibility.versions import RELEASES, VersionDaemon, install_release
from tests.postgres import Postgres
from tests.relay import Relay
from tests.support import eventually, glideway, glideway_json

pytestmark = pytest.mark.postgres


def get(server, path):
    try:
        reply = urllib.request.urlopen(f"http://127.0.0.1:{server.port}{path}", timeout=60)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, reply.read().decode()


def problem_of(server, *flags):
    result = glideway("status", "--json", "--server", server.url, *flags, check=False)
    [problem] = json.loads(result.stdout)["problems"]
    assert result.returncode == 1
    assert problem["message"] in result.stderr
    return problem["code"]


def await_ready(server):
    eventually(lambda: get(server, "/ready")[0] == 200, timeout=60)


def test_one_waits_and_says_so_and_takes_over_with_all_state(postgres, start_server):
    flags = "--no-auth", "--database", postgres.new_url()
    one, two = start_server(*flags), start_server(*flags)
    one.send("cedar", report())
    glideway("drain", "cedar", "--server", two.url, "--server", one.url)

    assert problem_of(two) == "not_active"
    assert get(two, "/health") == (200, '{"role": "standby"}')
    for path in ("/ready", "/", "/site?name=cedar", "/metrics"):
        status, text = get(two, path)
        assert (status, "another holds" in text) == (503, True)
    for transport in ("websocket", "post"):
        large = ReportCall("cedar", report(notes=["x" * 200] * 100))
        with pytest.raises(RpcError, match="not active") as refusal:
            call(ClientSettings(server=two.url, transport=transport), "report", large, object)
        assert refusal.value.code == ErrorCode.UNAVAILABLE
    for server in (one, two):
        assert "no promotion" in glideway("promote", "--server", server.url, check=False).stderr

    assert one.stop() == 0
    await_ready(two)
    [site] = glideway_json("status", "--server", one.url, "--server", two.url)["sites"]
    assert (site["site"], len(site["downtimes"])) == ("cedar", 1)


def test_a_report_whose_commit_was_not_confirmed_is_known_after_all(postgres, start_server):
    url = postgres.new_url()
    with Relay(postgres.port) as relay:
        relayed = url.replace(f":{postgres.port}/", f":{relay.port}/")
        await_ready(server := start_server("--no-auth", "--database", relayed))
        # The notice comes with the reply to the commit of a report, and to no other.
        postgres.query(
            "CREATE FUNCTION tell() RETURNS trigger LANGUAGE plpgsql SET client_min_messages = log"
            " AS $$ BEGIN RAISE NOTICE 'committing'; RETURN NULL; END $$;"
            "CREATE CONSTRAINT TRIGGER tell AFTER INSERT ON reports INITIALLY DEFERRED"
            " FOR EACH ROW EXECUTE FUNCTION tell()",
            url,
        )
        relay.swallow_reply_with = b"committing"
        with pytest.raises(GlidewayError):
            server.send("cedar", sent := report())
        eventually(lambda: "did not confirm a write" in server.log, timeout=60)
        await_ready(server)
        server.send("cedar", sent)
        assert [site["site"] for site in server.status()["sites"]] == ["cedar"]


@pytest.mark.parametrize("commit", RELEASES)
def test_a_released_client_follows_the_active_server(
    postgres, start_server, daemons, tmp_path, commit
):
    release = install_release(commit, tmp_path / "release")
    flags = "--no-auth", "--database", postgres.new_url()
    one, two = start_server(*flags), start_server(*flags)
    site = ["client", "--site", "cedar", "--scheduler", "local", "--interval", "1"]
    site += ["--state-dir", tmp_path / "site", "--server", two.url, "--server", one.url]
    daemons.append(VersionDaemon(release, tmp_path / "client.log", site).start())
    assert "another holds" in release.run("status", "--server", two.url).stdout
    eventually(lambda: one.history("cedar"), timeout=60)
    one.stop()
    await_ready(two)
    before = len(two.history("cedar"))
    eventually(lambda: len(two.history("cedar")) > before, timeout=60)


def test_a_server_outlasts_its_database_from_the_start(start_server, tmp_path):
    with Postgres() as postgres:
        flags = "--database", postgres.url()
        added = glideway("token", "add", "ann", "--role", "reader", *flags)
        (tmp_path / "token").write_text(added.stdout)
        token = "--token-file", tmp_path / "token"
        postgres.stop()
        server = start_server(*flags)
        for _ in range(2):
            eventually(lambda: "cannot reach its database" in get(server, "/ready")[1], timeout=60)
            assert problem_of(server, *token) == "database"
            assert str(postgres.port) not in get(server, "/ready")[1]
            postgres.start()
            await_ready(server)
            assert server.status(*token)["problems"] == []
            postgres.stop()
        assert server.stop() == 0
        assert "check that PostgreSQL runs" in server.log


def test_an_older_release_leaves_the_lease_to_others(postgres, start_server):
    url = postgres.new_url()
    server = start_server("--no-auth", "--database", url)
    await_ready(server)
    server.stop()
    postgres.query("UPDATE glideway_format SET format = 99", url)
    assert problem_of(server.start()) == "database"
    assert "upgrade Glideway" in server.log
    eventually(lambda: postgres.query("SELECT 1 FROM glideway_lease WHERE expires < now()", url))


@pytest.mark.parametrize(
    ("setting", "words"),
    [('standby_for = "https://127.0.0.1:1"', "is for SQLite"), ('galaxy_job_conf = "no"', "/no")],
)
def test_a_wrong_setting_shows_before_the_server_is_needed(tmp_path, setting, words):
    (config := tmp_path / "server.toml").write_text(
        f'database = "postgresql://127.0.0.1:1/x"\nlisten = "127.0.0.1:0"\n{setting}'
    )
    assert words in glideway("server", "--config", config, check=False).stderr
