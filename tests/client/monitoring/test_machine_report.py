"""From a snapshot to KBase's keys."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from glideway.client.monitoring.machine_report import measure
from glideway.client.reader import Reader
from glideway.client.settings import ClientSettings
from glideway.common.config.machine_reports import MachineReportSettings
from glideway.common.errors import SchedulerError
from glideway.common.messages.machine_report import MAX_GROUPS, MachineReport
from glideway.server.sinks.machine_reports import kbase
from tests.builders import NOW, job, node, snapshot


def lines(reading):
    sent = msgspec.json.encode(MachineReport(NOW, measure(reading)))
    usage = msgspec.json.decode(sent, type=MachineReport)
    found = kbase.lines("cedar", usage, NOW, MachineReportSettings())
    return {line["queue"]: json.loads(kbase.encode(line)) for line in found}


def test_means_weigh_tasks_and_round_down():
    line = lines(
        snapshot(
            job("idle", count=2, submitted_at=NOW - 7000, eligible_at=NOW),
            job("running", submitted_at=NOW - 9000, started_at=NOW - 7199),
            job("running", submitted_at=NOW - 99),  # its start is not known
            job("held", count=4, submitted_at=1),
            job("ended", submitted_at=1, started_at=2),
        )
    )["main"]
    assert (line["total_in_queue"], line["total_running"], line["total_held"]) == (2, 2, 4)
    assert (line["average_q_time_sec"], line["average_q_time_hr"]) == ((14000 + 1801) // 3, 1)
    assert (line["average_run_time_sec"], line["average_run_time_hr"]) == (7199, 1)
    assert line["timestamp"] == "2027-01-15T08:00:00.000+00:00"


def test_machines_of_a_scheduler_that_tells_only_capacity():
    size = (8, 8000, 0)
    busy, draining = node(size, (2, 6000, 0)), node(size, (7, 7000, 0), usable=False)
    line = lines(snapshot(nodes=[busy, draining, node(size), node(size, usable=False)]))["main"]
    assert (line["claimed"], line["unclaimed"], line["closed"]) == (2, 1, 1)
    disk = {"disk_gb": None, "disk_mb": None}
    assert line["available"] == {"cpus": 24, "memory_gb": 23, "memory_mb": 24000, "hosts": 1} | disk
    assert line["reserved"] == {"cpus": 7, "memory_gb": 2, "memory_mb": 3000, "hosts": 2} | disk
    assert set(line["actual"].values()) == {None}
    shares = [line[f"utilization_{name}"] for name in ("hosts", "cpus", "memory", "disk")]
    assert shares == [2, 7 / 24, 1 / 8, None]


def test_a_full_draining_machine_is_claimed_though_its_jobs_ask_for_no_memory():
    full = node((8, 8000, 0), (0, 8000, 0), usable=False)
    line = lines(snapshot(nodes=[full]))["main"]
    assert (line["claimed"], line["closed"], line["reserved"]["cpus"]) == (1, 0, 8)


def test_unknown_is_null():
    blind = lines(snapshot(job(), nodes=None, all_users=False))["main"]
    values = [v for part in blind.values() if isinstance(part, dict) for v in part.values()]
    values += [part for part in blind.values() if not isinstance(part, dict | str)]
    assert set(values) == {None}
    assert lines(snapshot(nodes=[node((4, 0, 0))]))["main"]["reserved"]["memory_gb"] is None


def test_of_too_many_groups_those_with_machines_stay():
    jobs = [job(partitions=[f"a{number}"]) for number in range(MAX_GROUPS + 1)]
    found = lines(snapshot(*jobs, nodes=[node(partitions=["z"])]))
    assert len(found) == MAX_GROUPS
    assert "z" in found


@given(st.lists(st.tuples(st.text(min_size=1, max_size=128), st.integers(1, 10**6)), max_size=8))
def test_each_task_counts_under_its_own_name(tasks):
    found = lines(snapshot(*(job(partitions=[name], count=count) for name, count in tasks)))
    assert {name: line["total_in_queue"] for name, line in found.items()} == {
        name: sum(count for other, count in tasks if other == name) for name, _ in tasks
    }
    assert len({line["report_id"] for line in found.values()}) == len(found)


@pytest.mark.parametrize("table", [None, MachineReportSettings()])
def test_a_site_that_opts_in_reads_in_detail_once_an_hour(table, tmp_path, monkeypatch):
    settings = ClientSettings(
        site="s", scheduler="local", state_dir=tmp_path, machine_reports=table
    )
    tally, carried, reads = None, [], []

    def read_in_detail():
        reads.append(minute)
        if minute == 60:
            raise SchedulerError("busy")
        return snapshot(job())

    for minute in (30, 59, 60, 61, 119, 120):
        monkeypatch.setattr("time.time", lambda minute=minute: NOW + 60 * minute)
        reader = Reader(settings)  # as after a restart
        reader.scheduler.read_in_detail = read_in_detail
        report, tally, _ = reader.next_report(tally)
        assert any("postponed: " in note for note in report.notes) == bool(table and minute == 60)
        if b'"usage"' in msgspec.json.encode(report):
            carried.append(minute)
    assert (carried, reads) == (([30, 61, 120], [30, 60, 61, 120]) if table else ([], []))
