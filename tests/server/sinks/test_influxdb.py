"""Against a stand-in: the 2.x API, and faults. tests/system has the real InfluxDB."""

import contextlib
import re
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import trustme
from msgspec.structs import replace

from glideway.common.config import loader
from glideway.common.errors import ConfigError, SinkError
from glideway.common.messages.statistics import ImportedRow, QueueImport, QueueRow, Spread
from glideway.common.messages.status import SinkStatus, SiteStatus, Status
from glideway.server.auth import tokens
from glideway.server.settings import Destination, ServerSettings
from glideway.server.sinks.influxdb import sink as influxdb
from glideway.server.sinks.influxdb.sink import InfluxApi, InfluxSettings
from glideway.server.sinks.influxdb.site_lines import status_lines
from glideway.server.statistics.store import StatisticsStore
from glideway.server.storage.store import LoggedReport, Store
from tests.server.sinks.support import append, report, section, wide_reports


class StandIn(HTTPServer):
    """Keeps the lines of each write that `answer` gives a 204."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.lines = [], []
        self.answer = lambda lines: (204, "")

    def having(self, text):
        return [line for line in self.lines if text in line]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        lines = self.rfile.read(int(self.headers["Content-Length"])).decode().splitlines()
        self.server.requests.append((self.path, self.headers["Authorization"]))
        status, text = self.server.answer(lines)
        if status == 204:
            self.server.lines += lines
        self.send_response(status)
        self.send_header("Location", f"{self.server.url}/elsewhere")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def stand_in():
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def sink(stand_in, tmp_path):
    (tmp_path / "token").write_text("s3cret==\n")
    table = InfluxSettings(
        f"{stand_in.url}/below/", org="my org", bucket="a&b", token_file=tmp_path / "token"
    )
    settings = ServerSettings(state_dir=tmp_path, tables={"influxdb": table})
    with contextlib.closing(influxdb.InfluxSink(settings)) as sink:
        yield sink


def logged(*sites):
    return [LoggedReport(n, site, report()) for n, site in enumerate(sites, 1)]


def test_version_2_gets_its_token_in_a_header(sink, stand_in):
    sink.send(logged("cedar"))
    assert stand_in.requests == [("/below/api/v2/write?org=my+org&bucket=a%26b", "Token s3cret==")]
    assert stand_in.having("glideway_site,site=cedar jobs_running=0,jobs_idle=0 ")


def test_a_backlog_goes_in_requests_that_are_bounded_in_bytes(sink, stand_in):
    sizes = []
    stand_in.answer = lambda lines: sizes.append(len("\n".join(lines))) or (204, "")
    sink.send([LoggedReport(1, "wide", each) for each in wide_reports(10)])
    assert max(sizes) <= influxdb.BATCH_BYTES < sum(sizes)
    assert len(set(stand_in.lines)) == len(stand_in.lines) >= 10 * 146


def test_a_pyglidein_client_is_no_destination(sink, stand_in, store):
    append(store, "pyglidein:x", report())
    sink.send(logged("pyglidein:x"))
    sink.confirm(1)
    assert {line.split(",")[0] for line in stand_in.lines} == {"glideway_site", "glideway_status"}


@pytest.mark.parametrize("status", [200, 307, 400, 401, 403, 404, 429, 500, 503])
def test_an_answer_that_is_not_about_the_points_loses_none(sink, stand_in, status):
    stand_in.answer = lambda _: (status, "no\nway")
    with pytest.raises(SinkError, match=rf"answered {status} \(no\\nway\)") as caught:
        sink.send(logged("cedar"))
    assert "s3cret" not in str(caught.value)
    assert (len(stand_in.requests), sink.warning) == (1, None)


@pytest.mark.parametrize("refusal", [(400, "unable to parse 'x'"), (413, "")])
def test_one_bad_point_is_set_aside_and_shown_for_a_while(sink, stand_in, refusal, monkeypatch):
    stand_in.answer = lambda lines: refusal if "site=bad" in "".join(lines) else (204, "")
    sink.send(logged("a", "bad", "c"))
    assert "left out: 1;" in sink.warning
    assert len(stand_in.having("glideway_site,")) == 2
    later = time.monotonic() + influxdb.WARNING_SECONDS
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert sink.warning is None


def test_a_state_is_written_when_it_changes_and_again_after_a_fault(
    sink, stand_in, store, monkeypatch
):
    def states():
        stand_in.lines.clear()
        sink.confirm(0)
        return [line.split('"')[1] for line in stand_in.having("glideway_status")]

    monkeypatch.setattr(influxdb, "LOOK_SECONDS", 0)
    monkeypatch.setattr(influxdb, "_LOOK_SHARE", 1e9)
    tokens.add(store, "cedar", "site")
    assert (states(), states()) == (["offline"], [])
    append(store, "cedar", report())
    assert (states(), states()) == (["online"], [])
    sink.close()
    assert states() == ["online"]


def test_a_site_that_is_online_only_between_two_looks_is_offline_at_the_next(
    sink, stand_in, store, monkeypatch
):
    def statuses():
        lines = stand_in.having("destination_status")
        return [re.search(r'destination_status="(\w+)"', line)[1] for line in lines]

    monkeypatch.setattr(influxdb, "LOOK_SECONDS", 0)
    monkeypatch.setattr(influxdb, "_LOOK_SHARE", 1e9)
    tokens.add(store, "cedar", "site")
    sink.confirm(0)
    append(store, "cedar", replace(report(age=2), lifetime=1))
    sink.send(store.reports_after(0, 10))
    sink.confirm(1)
    assert statuses() == ["offline", "online", "offline"]
    sink.confirm(1)
    assert len(statuses()) == 3


def test_a_report_older_than_the_last_look_does_not_leave_its_site_offline(
    sink, stand_in, store, monkeypatch
):
    monkeypatch.setattr(influxdb, "LOOK_SECONDS", 0)
    monkeypatch.setattr(influxdb, "_LOOK_SHARE", 1e9)
    tokens.add(store, "cedar", "site")
    sink.confirm(0)
    append(store, "cedar", report(age=10))
    sink.send(store.reports_after(0, 10))
    sink.confirm(1)
    in_time_order = sorted(stand_in.having("destination_status"), key=lambda x: x.split()[-1])
    assert 'destination_status="online"' in in_time_order[-1]


def test_a_destinations_site_is_offline_before_its_first_report(store):
    destinations = {"pulsar_be": Destination(site="be"), "imported": Destination()}
    found = {key: state for key, state, _ in influxdb.current_states(store, destinations, 0)}
    assert {key: state for key, state in found.items() if key[0] == "site"} == {
        ("site", "be"): "offline"
    }


@pytest.mark.parametrize("page_rows", [1, 2, 3, 100])
def test_statistics_go_once_each_in_pages(sink, stand_in, store, monkeypatch, page_rows):
    monkeypatch.setattr(influxdb, "PAGE_ROWS", page_rows)
    spread, statistics = Spread(1, 1, 1, 1, 1, 1), StatisticsStore(sink.settings, store)
    rows = [ImportedRow(name, tool, 5, spread, spread) for name in "ab" for tool in "xy"]
    statistics.import_times(store, rows, time.time())
    statistics.import_queue(store, QueueImport([QueueRow("a", 7, 2)]), 1000)
    for _ in range(10):
        sink.confirm(0)
    assert sorted(line.split()[0] for line in stand_in.having("median_run=1")) == [
        *(
            f"destination-queue-run-time,destination_id={r.destination},tool_id={r.tool}"
            for r in rows
        ),
        *(f"destination_all_tools,destination_id={name}" for name in "ab"),
    ]
    assert stand_in.having("state=queued") == [
        "queue_by_destination,destination_id=a,state=queued count=7 1000000000000"
    ]


def test_a_certificate_must_be_trusted(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with StandIn() as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = server.url.replace("http", "https")
        try:
            with pytest.raises(SinkError, match="`ca_file`"):
                InfluxApi(InfluxSettings(url, database="d")).check()
            assert InfluxApi(InfluxSettings(url, tmp_path / "ca.pem", "d")).check()
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        ('database = "d"', "needs the setting `url`"),
        ('url = "host:8086"', "is not a URL"),
        ('url = "http://host:99999"', "is not a URL"),
        ('url = "http://me:s3cret@host"', "secrets go in a file"),
        ('url = "http://host"\nbucket = "b"', "needs either"),
        ('url = "http://host"\ndatabase = "d"\norg = "o"', "needs either"),
        ('url = "http://host"\ndatabase = "d"\nuser = "u"', "needs both"),
    ],
)
def test_bad_settings_are_refused(tmp_path, table, problem):
    (tmp_path / "server.toml").write_text(f"[influxdb]\n{table}\n")
    with pytest.raises(ConfigError, match=problem) as caught:
        loader.load(ServerSettings, tmp_path / "server.toml")
    assert "s3cret" not in str(caught.value)


def test_status_lines_give_a_silent_site_no_numbers():
    sites = [
        SiteStatus(site="a b", state="online", time=1, age=1, total=section(idle=4)),
        SiteStatus(site="old", state="stale", time=0, age=2, total=section(idle=9)),
    ]
    first, second = " 1000000000", " 2000000000"
    usage = r'htcondor_cluster_usage,destination_id=a\ b {}destination_id="a b",'
    assert list(status_lines(Status(2, sites, [SinkStatus("graphite", "down", 3)]))) == [
        r'glideway_status,site=a\ b state="online",online=1,age=1' + second,
        r"glideway_site,site=a\ b jobs_running=0,jobs_idle=4" + first,
        usage.format("querytime=1,") + 'destination_status="online"' + first,
        r"queue_by_destination,destination_id=a\ b,state=queued count=4" + first,
        r"queue_by_destination,destination_id=a\ b,state=running count=0" + first,
        usage.format("") + 'destination_status="online"' + second,
        'glideway_status,site=old state="stale",online=0,age=2' + second,
        'htcondor_cluster_usage,destination_id=old destination_id="old",'
        'destination_status="offline"' + second,
        "glideway_sink,sink=graphite healthy=0,backlog=3" + second,
    ]


def test_a_standby_writes_no_states_from_its_stale_store(sink, stand_in):
    with contextlib.closing(Store(sink.settings.state_dir)) as store:
        tokens.add(store, "cedar", "site")
    sink.standby = True
    sink.confirm(0)
    assert not stand_in.having("cedar")
    sink.standby = False
    sink.confirm(0)
    assert stand_in.having("cedar")
