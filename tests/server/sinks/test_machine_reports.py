"""Faults and timing, against stand-ins. tests/system has the real OpenSearch."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from glideway.common.config.machine_reports import MachineReportSettings
from glideway.common.errors import SinkError
from glideway.common.messages.machine_report import GroupUsage, MachineReport
from glideway.server.settings import ServerSettings
from glideway.server.sinks import start_forwarders
from glideway.server.sinks.machine_reports import kbase
from glideway.server.sinks.machine_reports.logstash import LogstashSink
from glideway.server.sinks.machine_reports.opensearch import OpenSearch
from tests.builders import NOW, report
from tests.server.sinks.support import Listener, append
from tests.support import eventually, free_port, glideway, glideway_json, write_command

ODD = 'Zürich, "big"\nmem\u2028'
STORED = {"status": 201}
UNFIT = {"status": 400, "error": {"type": "document_parsing_exception", "reason": "no\nnumber"}}
BUSY = {"status": 429, "error": {"type": "es_rejected_execution_exception"}}


def at(minute, ahead=0):
    time = NOW + 60 * minute
    return report(time=time, usage=MachineReport(time + ahead, {ODD: GroupUsage(idle=minute)}))


def server_settings(folder, listener):
    table = MachineReportSettings(logstash=listener.address, environment="prod")
    return ServerSettings(state_dir=folder, machine_reports=table)


def received(listener):
    return [(line["site"], line["total_in_queue"]) for line in map(json.loads, listener.lines)]


def test_each_hour_goes_once_across_an_outage_and_a_restart(tmp_path, store, running):
    listener = Listener()
    settings = server_settings(tmp_path, listener)
    append(store, "cedar", at(1), report(), at(59), at(60))
    append(store, "oak", at(2))
    (forwarder,) = map(running, start_forwarders(settings))
    assert "cannot reach Logstash" in eventually(lambda: forwarder.status().error)
    running(listener.start())
    eventually(lambda: not forwarder.status().backlog)
    forwarder.stop()

    store.save_cursor("logstash", 0)  # as if it had died before saving
    append(store, "cedar", at(61), at(120))
    (forwarder,) = map(running, start_forwarders(settings))
    eventually(lambda: store.cursor("logstash") == store.last_position())
    assert received(listener) == [("cedar", 1), ("cedar", 60), ("oak", 2), ("cedar", 120)]
    line = json.loads(listener.lines[1])
    assert (line["queue"], line["environment"]) == (ODD, "prod")
    assert line["@timestamp"] == line["timestamp"] == "2027-01-15T09:00:00.000+00:00"


def test_a_wrong_clock_loses_no_hour(tmp_path, store, running):
    listener = running(Listener().start())
    append(store, "cedar", at(0, ahead=90), at(59, ahead=90), at(120, ahead=10**8), at(180))
    LogstashSink(server_settings(tmp_path, listener)).send(store.reports_after(0, 10))
    assert [minute for _, minute in received(listener)] == [0, 59, 120, 180]


@pytest.fixture
def search():
    """A user who may only write, whose bulk requests get `search.reply`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(403, b"{}")

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            server.login = self.headers["Authorization"]
            self.answer(*server.reply)

        def answer(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def bulk(*results):
    return 200, json.dumps({"items": [{"index": result} for result in results]}).encode()


def send_two(search, **settings):
    table = MachineReportSettings(opensearch=search.url, **settings)
    usage = MachineReport(NOW, {"a": GroupUsage(), "b": GroupUsage()})
    return OpenSearch(table).send(kbase.lines("cedar", usage, NOW, table))


def test_a_large_report_goes_in_bounded_requests(search, monkeypatch):
    monkeypatch.setattr("glideway.server.sinks.machine_reports.opensearch.BATCH_BYTES", 100)
    search.reply = bulk(UNFIT)  # an answer for one line, so a request of two would fail
    assert [refusal.line["queue"] for refusal in send_two(search)] == ["a", "b"]


def test_only_an_unfit_line_is_set_aside(search, tmp_path):
    search.reply = bulk(STORED, UNFIT)
    (tmp_path / "password").write_text("pass word\r\n")
    (refusal,) = send_two(search, user="me", password_file=tmp_path / "password")
    assert (refusal.line["queue"], search.login) == ("b", "Basic bWU6cGFzcyB3b3Jk")
    assert r"no\nnumber" in refusal.cause


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (bulk(STORED, BUSY), "429.*1 of 2 lines failed"),
        (bulk(UNFIT, BUSY), "429.*2 of 2 lines failed"),
        (bulk(STORED), "answered 200"),
        ((200, b"<html>log in\xff"), "answered 200"),
        ((302, b""), "answered 302"),
        ((401, b""), "password_file"),
    ],
)
def test_any_other_fault_is_retried(search, reply, cause):
    search.reply = reply
    with pytest.raises(SinkError, match=cause):
        send_two(search)


@pytest.fixture
def cron(tmp_path):
    config = tmp_path / "cron.toml"

    def run(*flags, table=""):
        site = 'scheduler = "local"\nsite = "cedar"\ntransport = "none"'
        config.write_text(f"{site}\n[machine_reports]\n{table}")
        return glideway("report", "--config", config, *flags, check=False)

    run.config = config
    return run


def test_a_dry_run_prints_and_sends_nothing(cron, running):
    listener = running(Listener().start())
    table = f'logstash = "{listener.address}"'
    dry = cron("--dry-run", table=table)
    assert (dry.returncode, json.loads(dry.stdout)["site"], listener.lines) == (0, "cedar", [])
    real = cron(table=table)
    assert (real.returncode, real.stdout + real.stderr) == (0, "")
    assert received(listener) == [("cedar", 0)]
    checks = glideway_json("doctor", "--config", cron.config, check=False)
    assert [each["result"] for each in checks if each["check"] == "Logstash"] == ["ok"]


def test_one_dead_service_fails_the_run_but_not_the_other(cron, search):
    search.reply, search.login = bulk(STORED), "not asked"
    done = cron("--logstash", f"127.0.0.1:{free_port()}", "--opensearch", search.url)
    assert (done.returncode, search.login) == (1, None)
    assert "cannot reach Logstash" in done.stderr


def test_an_unreadable_queue_sends_nothing(cron, running, tmp_path, monkeypatch):
    listener = running(Listener().start())
    for name in "squeue", "sinfo", "scontrol":
        write_command(tmp_path / "bin", name, "exit 1")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    done = cron("--scheduler", "slurm", "--logstash", listener.address)
    assert (done.returncode, listener.lines) == (1, [])
    assert "unreadable" in done.stderr


@pytest.mark.parametrize(
    ("flags", "table", "cause"),
    [
        ((), "", "nowhere to send"),
        (("--logstash", "9000"), "", "HOST:PORT"),
        (("--opensearch", "http://me:hunter2@127.0.0.1:1"), "", "password_file"),
        (("--opensearch", "127.0.0.1:1"), "", "not a URL"),
        ((), 'index = "a/_bulk"', "no index name"),
    ],
)
def test_bad_settings_are_explained(cron, flags, table, cause):
    done = cron(*flags, table=table)
    assert done.returncode == 1
    assert cause in done.stderr
    assert "hunter2" not in done.stderr
