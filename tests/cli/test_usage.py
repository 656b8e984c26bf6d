import csv
import io
import json
import time
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner

from glideway.cli.main import glideway
from glideway.client.delivery.rpc_client import call
from glideway.client.glideins import ledger
from glideway.client.settings import ClientSettings
from glideway.common.messages.usage import Activity, GlideinRecord, RecordsCall, Work
from tests.client.test_spool import opened

HOUR = 3600
MIDNIGHT = (time.time() // 86400 - 3) * 86400
BEFORE, AFTER = (f"{datetime.fromtimestamp(MIDNIGHT + gap, UTC):%F}" for gap in (-1, 0))
WORK = [
    Work(HOUR, 2 * HOUR, 4, "completed", 2, "=cmd()", "[red]ice"),
    Work(2 * HOUR, 3 * HOUR, 2, "killed", 1, "bo", ""),
]


def record(name, start, end, **fields):
    times = {"submitted": MIDNIGHT - 9 * HOUR, "walltime": 100 * HOUR}
    times["started"], times["ended"] = (t and MIDNIGHT + t * HOUR for t in (start, end))
    return GlideinRecord(id=name, kind="main", **{"cpus": 4} | times | fields)


RECORDS = [
    record("a/1", -1, 3, gpus=1, memory_mb=8000, job="17", activity=Activity(HOUR / 2, WORK)),
    record("b", 5, 6, estimate=True),
    record("never ran", None, 7),
]


def run(*arguments, code=0):
    result = CliRunner().invoke(glideway, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.fixture
def own(tmp_path):
    """The flags of a site that has RECORDS, and no server."""
    with opened(tmp_path / "state") as spool:
        spool.claim("cedar")
        spool.add_records("cedar", RECORDS, must_deliver=False)
    (config := tmp_path / "site.toml").write_text(
        'site = "cedar"\nstate_dir = "state"\ntransport = "none"\n'
        '[glideins]\nstart_script = "/bin/true"\n[glideins.partitions.main]\n'
    )
    return ["--config", config]


def rows(*arguments):
    return json.loads(run("usage", "--json", *arguments).stdout)["rows"]


def test_a_period_splits_the_hours(own):
    (row,) = rows(*own, "--from", AFTER, "--until", f"{AFTER}T02:30+02:00")
    assert (row["site"], row["glideins"]) == ("cedar", 0)
    assert (row["charged_core_hours"], row["charged_gpu_hours"]) == (2, 0.5)
    assert row["busy_core_hours"] == row["completed_core_hours"] == 2


def test_a_note_says_that_the_first_release_kept_no_records(own, tmp_path):
    (tmp_path / "state" / ledger.FILE_NAME).write_text(json.dumps({"format": 1, "time": MIDNIGHT}))
    ledger.save(ledger.load(tmp_path / "state"), tmp_path / "state")
    assert "are left out" in run("usage", *own, "--from", BEFORE).stderr
    assert not run("usage", *own, "--from", AFTER).stderr


def test_the_table_has_totals_and_says_what_is_estimated(own):
    text = run("usage", *own, "--by", "Kind,day", "--from", BEFORE).stdout
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert lines[0] == "Site cedar, by its own records"
    assert lines[1].startswith(f"From {BEFORE} 00:00 until ")
    assert f"main {BEFORE} 1 4.0 1.0 0.0 0%" in lines
    assert {"Total 2 20.0 4.0 6.0 25%", "Total 4.0 2.0 2.0 8.0 4.0"} <= set(lines)
    assert "4.0 of the charged core-hours are estimates" in text
    assert "2 completed, 1 killed" in text
    assert max(map(len, text.splitlines())) <= 80
    assert "[red]ice" in run("usage", *own, "--by", "group").stdout
    assert "No glidein" in run("usage", *own, "--from", "yesterday").stdout


def test_csv_can_be_summed_and_holds_no_formula(own):
    text = run("usage", *own, "--by", "user", "--by", "site", "--format", "csv").stdout
    found = [(r["user"], r["charged_core_hours"]) for r in csv.DictReader(io.StringIO(text))]
    assert found == [("", "14"), ("'=cmd()", "4"), ("bo", "2")]


def test_auditor_gets_each_glidein_in_the_period_of_its_end(own):
    def exported(*period):
        return json.loads(run("usage", *own, "--format", "auditor", *period).stdout)

    assert exported("--until", AFTER) == []
    first, second = exported("--from", AFTER)
    assert first == {
        "record_id": "cedar:a%2F1",
        "start_time": f"{BEFORE}T23:00:00Z",
        "stop_time": f"{AFTER}T03:00:00Z",
        "meta": {
            "site_id": ["cedar"],
            "user_id": ["=cmd%28%29", "bo"],
            "group_id": ["[red]ice"],
            "kind": ["main"],
            "job_id": ["17"],
            "estimate": ["false"],
        },
        "components": [
            {"name": name, "amount": amount, "scores": []}
            for name, amount in [("Cores", 4), ("Memory", 8000), ("GPUs", 1)]
        ],
    }
    assert second["meta"]["estimate"] == ["true"]


def test_the_outbox_counts_once_and_nothing_is_changed(own, tmp_path):
    outbox = {"b": RECORDS[1], "c": record("c", 1, 2)}
    ledger.save(ledger.Ledger(outbox=outbox), state := tmp_path / "state")
    before = {file: file.read_bytes() for file in state.glob("*.*")}
    assert rows("--state-dir", state)[0]["charged_core_hours"] == 24
    assert {file: file.read_bytes() for file in state.glob("*.*")} == before


def test_a_server_gives_the_same_as_the_site_over_several_pages(own, start_server):
    server = start_server("--no-auth")
    remote, many = ["--server", server.url], [record(str(n), 1, 2) for n in range(1000)]
    batches = [("cedar", RECORDS), *(("fir", many[n : n + 200]) for n in range(0, 1000, 200))]
    for site, batch in batches:
        call(ClientSettings(server=server.url), "add_records", RecordsCall(site, batch), object)
    assert [row["site"] for row in rows(*remote)] == ["cedar", "fir"]
    assert rows(*remote, "--site", "cedar", "--by", "user,day") == rows(*own, "--by", "user,day")
    exported = json.loads(run("usage", *remote, "--format", "auditor").stdout)
    assert len(exported) == len({each["record_id"] for each in exported}) == 1002


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("usage --by users", "did you mean `user`"),
        ("usage --from 31.1.2027", "is not a time"),
        ("usage --from 2026-01 --until 2026-01", "is empty; it ends where --until begins"),
        ("usage --from +1d", "in the future"),
        ("usage --format auditor --by day", "leave out --by"),
        ("usage --local --server ws://127.0.0.1:1", "leave out --server"),
        ("usage --local --site fir", "the records here are of `cedar`"),
        ("usage --state-dir nowhere", "holds no site's records"),
        ("resend", "no records are sent"),
    ],
)
def test_a_mistake_is_explained(own, arguments, message):
    result = CliRunner().invoke(glideway, [*arguments.split(), *map(str, own)])
    assert result.exit_code and message in result.stderr


def test_a_damaged_spool_is_named(own, tmp_path):
    (file := tmp_path / "state/client.db").write_bytes(b"x" * 5000)
    assert f"{file} is damaged" in run("usage", *own, code=1).stderr
