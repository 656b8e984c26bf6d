"""A server writes to real InfluxDB, and the existing readers' queries find the numbers."""

import contextlib
import time

import pytest

from glideway.client.delivery.rpc_client import call
from glideway.client.settings import ClientSettings
from glideway.common.messages.calls import DemandCall
from glideway.common.messages.glideins import Need, Shape
from glideway.common.messages.report import Section
from glideway.common.messages.statistics import FinishedJob, JobsCall, JobsReceipt
from glideway.common.text import printable
from tests.full_report import CAPACITY, ODD_NAMES, full_report
from tests.support import Server, eventually, glideway, glideway_json
from tests.system.influxdb import InfluxDB, influxdb  # noqa: F401

SITE = 'Zürich, "main" site'
DESTINATIONS = """
[destinations]
pulsar_main = { site = "cedar", partition = "main" }
pulsar_gone = { site = "cedar", partition = "gone" }
pulsar_new = {}
"""
OLD_LINE = (
    "htcondor_cluster_usage,classad=machine total_detected_cpus=32,claimed_cpus=0,"
    "unclaimed_cpus=32,total_memory=64,claimed_memory=0,unclaimed_memory=64,total_gpu_slots=0,"
    'claimed_gpus=0,unclaimed_gpus=0,querytime=1,destination_id="cedar",'
    'destination_status="offline"'
)


@pytest.fixture
def database(influxdb):  # noqa: F811
    return influxdb


@pytest.fixture
def serve(tmp_path):
    with contextlib.ExitStack() as stack:

        def serve(settings):
            file = tmp_path / "server.toml"
            file.write_text(settings)
            server = Server(tmp_path / "server", "--no-auth", "--config", file)
            stack.callback(server.start().kill)
            return server

        yield serve


def error_of(server):
    return server.status()["sinks"][0]["error"]


def idle_counts(database):
    return [
        (row["time"], row["jobs_idle"]) for row in database.query("SELECT * FROM glideway_site")
    ]


def test_readers_find_our_points_beside_those_of_the_old_scripts(database, serve):
    database.write(f"{OLD_LINE} {int(time.time()) - 30}000000000")
    server = serve(database.settings + DESTINATIONS)
    server.send("cedar", full_report())
    server.send("bare", full_report([], total=Section(capacity=CAPACITY)))
    for name in ("cedar", "pulsar_main", "bare"):
        eventually(lambda name=name: database.last("destination_status", name) == "online")
        assert database.last("unclaimed_cpus", name) == 10
        assert database.last("unclaimed_memory", name) == 40_000
        assert database.last("claimed_gpus", name) == 3
    for name in ("pulsar_gone", "pulsar_new"):
        eventually(lambda name=name: database.last("destination_status", name) == "offline")
    queued = "SELECT last(count) FROM queue_by_destination WHERE state = 'queued' GROUP BY *"
    found = {row["destination_id"]: row["last"] for row in database.query(queued)}
    assert found == {"cedar": 25, "pulsar_main": 25}
    assert error_of(server) is None

    # A site that comes and goes between two looks of the sink is put right only after a minute.
    seen = "SELECT online FROM glideway_status WHERE site = 'cedar' AND online = 1"
    eventually(lambda: database.query(seen))
    server.send("cedar", full_report(interval=0.1))
    eventually(lambda: database.last("destination_status", "pulsar_main") == "offline", timeout=60)
    assert database.last("destination_status", "bare") == "online"


def test_the_demand_is_written(database, serve):
    server = serve(database.settings)
    call(ClientSettings(server=server.url), "set_demand", DemandCall([Need(Shape(4), 3)]), object)
    row, *_ = eventually(lambda: database.query("SELECT * FROM glideway_demand"), timeout=60)
    assert (row["idle_jobs"], row["idle_cpus"], row["idle_gpus"]) == (3, 12, 0)


def test_odd_names_come_back_from_the_sink_and_from_status(database, serve):
    def check():
        rows = database.query("SELECT * FROM glideway_partition")
        found = [(row["site"], row["partition"], row["capacity_cpus_free"]) for row in rows]
        assert sorted(found) == sorted((SITE, printable(name), 10) for name in ODD_NAMES)
        return database.last("unclaimed_cpus", SITE) == 10

    server = serve(database.settings)
    server.send(SITE, full_report(ODD_NAMES))
    jobs = [FinishedJob(n, SITE, 30, 600, tool) for n, tool in enumerate(ODD_NAMES)]
    call(ClientSettings(server=server.url), "add_jobs", JobsCall(jobs), JobsReceipt)
    eventually(check)
    lines = glideway("status", "--server", server.url, "--format", "influx").stdout

    server.stop()
    server.start()  # which writes the statistics at once
    tools = 'SELECT tool_id, max_run FROM "destination-queue-run-time" WHERE destination_id = $name'
    eventually(
        lambda: (
            {row["tool_id"]: row["max_run"] for row in database.query(tools, name=SITE)}
            == dict.fromkeys(map(printable, ODD_NAMES), 600)
        )
    )

    server.stop()
    database.query("DROP SERIES FROM /.*/")
    database.write(lines)
    assert check()


def test_an_outage_loses_nothing_and_each_report_keeps_its_time(database, serve):
    server = serve(database.settings)
    times = [int(time.time()) - 600 + n for n in range(4)]
    server.send("cedar", full_report(time=times[0]))
    eventually(lambda: idle_counts(database))
    database.kill()
    for at in times[1:]:
        server.send("cedar", full_report(time=at))
    eventually(lambda: "cannot reach InfluxDB" in (error_of(server) or ""))
    server.kill()
    server.start()
    database.start()
    eventually(lambda: idle_counts(database) == [(at * 1000, 25) for at in times], timeout=60)
    eventually(lambda: error_of(server) is None)


def test_a_point_of_the_wrong_type_is_counted_and_holds_up_no_other(database, serve):
    database.write("glideway_partition,site=x jobs_idle=1i")
    server = serve(database.settings)
    server.send("cedar", full_report(["a", "b"]))
    error = eventually(lambda: error_of(server))
    assert "left out: 2;" in error
    assert "field type conflict" in error
    assert len(idle_counts(database)) == 1
    assert server.status()["sinks"][0]["backlog"] == 0


def test_a_wrong_password_keeps_reports_waiting_until_it_is_fixed(tmp_path, serve):
    def finding():
        found = glideway_json("doctor", "--config", tmp_path / "server.toml", check=False)
        return next(each for each in found if each["check"] == "InfluxDB")

    database = InfluxDB(tmp_path / "influxdb", password="sécret: words")
    try:
        database.start()
        database.password_file.write_text("wrong-word")
        database.password_file.chmod(0o600)
        server = serve(f'state_dir = "{tmp_path}/server"\n{database.settings}')
        server.send("cedar", full_report())
        assert "check the user and password" in eventually(lambda: error_of(server))
        assert finding()["result"] == "failed"
        database.password_file.write_text(f"\ufeff{database.password}\r\n")
        eventually(lambda: idle_counts(database), timeout=60)
        assert finding()["result"] == "ok"
        assert "wrong-word" not in server.log
        database.query("DROP DATABASE galaxy")
        assert "create the database" in finding()["detail"]
    finally:
        database.kill()
