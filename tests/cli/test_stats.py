import csv
import json

from msgspec import to_builtins

from glideway.client.delivery.rpc_client import call
from glideway.client.settings import ClientSettings
from glideway.common.messages.calls import MAX_MESSAGE_BYTES, ReportCall
from glideway.common.messages.job_events import Finished
from glideway.common.messages.statistics import ImportedRow, Spread, split_import
from tests.builders import report
from tests.server.statistics.test_gxadmin import HEADER, QUEUE, SECONDS, table
from tests.support import glideway, glideway_json


def test_reported_jobs_count_once_across_a_crash_and_stay_text(start_server):
    server = start_server("--no-auth")
    finished = [Finished(10, 100, "=cmd|x;@a\n[b]", count=2)]
    sent = ReportCall("cedar", report(idle=7, finished=finished))
    call(ClientSettings(server=server.url), "report", sent, object)
    server.kill()
    server.start()
    assert call(ClientSettings(server=server.url), "report", sent, dict)["duplicate"]

    def printed(form):
        return glideway("stats", "--server", server.url, "--format", form).stdout

    (row,) = csv.DictReader(printed("csv").splitlines())
    assert (row["tool_id"], row["count"], row["queued"]) == (r"'=cmd|x;'@a\n[b]", "2", "7")
    assert r"=cmd|x;@a\n[b]" in printed("table")
    lines = printed("influx").splitlines()
    series = r"destination-queue-run-time,destination_id=cedar,tool_id=\=cmd|x;@a\n[b]"
    assert lines[0].startswith(f"{series} count=2,avg_queue=10.0,")
    assert lines[1].startswith("queue_by_destination,destination_id=cedar,state=queued count=7 ")


def test_imports_arrive_whole_or_not_at_all(start_server, tmp_path):
    at, file = ("--server", start_server("--no-auth").url), tmp_path / "times.txt"
    rows = [SECONDS.replace("Show beginning1", f"tool{number}") for number in range(2500)]
    file.write_bytes(table(HEADER, *rows))
    assert "Imported 2500 rows" in glideway("import", "gxadmin", file, *at).stdout
    glideway("import", "gxadmin", "-", *at, input="\n".join(QUEUE[1:]))
    file.write_text("\n".join([*rows[:2000], "condor,cut off,3"]))
    refused = glideway("import", "gxadmin", file, *at, check=False)
    assert refused.returncode == 1
    assert f"nothing was imported from {file}: line 2001" in refused.stderr

    found = glideway_json("stats", *at)
    assert len({row["tool"] for row in found["tools"]}) == len(found["tools"]) == 2500
    assert [(d["queued"], d["running"]) for d in found["destinations"]] == [(7, 1234)]
    assert len(glideway_json("stats", *at, "--tool", "tool7")["tools"]) == 1


def test_each_part_of_an_import_fits_in_a_message():
    rows = [ImportedRow("é" * 128, "é" * 255, 1, Spread(*[1] * 6), Spread(*[1] * 6))] * 1500
    sent = list(split_import(rows))
    assert [row for part in sent for row in part.rows] == rows
    assert max(len(json.dumps(to_builtins(part))) for part in sent) < MAX_MESSAGE_BYTES
