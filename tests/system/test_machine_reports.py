"""Real HTCondor with a running glidein, to real OpenSearch and a stand-in for Logstash."""

import json
import time
from datetime import datetime

import pytest

from glideway.common.config.machine_reports import MachineReportSettings
from glideway.common.errors import SinkError
from glideway.common.messages.machine_report import GroupUsage, MachineReport
from glideway.server.sinks.machine_reports import kbase
from glideway.server.sinks.machine_reports.opensearch import OpenSearch
from tests.builders import report
from tests.server.sinks.support import Listener
from tests.support import eventually, glideway
from tests.system.htcondor import condor, condor_q, pool  # noqa: F401
from tests.system.opensearch import opensearch as opensearch
from tests.system.worker import SHAPE
from tests.system.worker import site as site

ODD_NAMES = ["big mem, long", 'say "hi"\\', "two\nlines", "Zürich 東京", "2026-01-01", "a.b*"]
KBASE = """
scheduler = "htcondor"
site = "Zürich, \\"west\\""
[htcondor]
partition_attribute = "kb_clientgroup"
machine_attribute = "clientgroup"
[machine_reports]
environment = "prod"
index = "kbase"
interval = "7d"
"""
WORKER = {
    "ClientGroup": '"njs"',
    "STARTD_ATTRS": "$(STARTD_ATTRS) ClientGroup",
    "START": 'TARGET.KB_CLIENTGROUP == "njs"',
    "UPDATE_INTERVAL": "2",
    "STARTER_INITIAL_UPDATE_INTERVAL": "1",
    "STARTER_UPDATE_INTERVAL": "2",
    "PROCD_MAX_SNAPSHOT_INTERVAL": "1",
}
# Holds 64 MB of memory and 32 MB of disk.
JOB = "head -c 32M /dev/urandom >data; exec perl -e '$x = q(x); $x x= 2**26; sleep 600'"


@pytest.fixture
def logstash():
    listener = Listener().start()
    yield listener
    listener.stop()


def busy_slot():
    """What HTCondor's own tool says, once it has measured the job."""
    names = ("Memory", "Disk", "ResidentSetSize", "DiskUsage")
    measured = "DynamicSlot && ResidentSetSize > 65536 && DiskUsage > 32768"
    values = condor("condor_status", "-constraint", measured, "-af", *names).split()
    return values and dict(zip(names, map(int, values), strict=True))


def test_every_kbase_key_reaches_both_services(site, opensearch, logstash, tmp_path, start_server):
    site.start(condor_config=WORKER, idle_exit=600)
    site.submit(JOB, '+KB_CLIENTGROUP = "njs"', "request_memory = 256", "request_disk = 1G")
    site.pool.submit('+KB_CLIENTGROUP = "njs"', "request_cpus = 9", count=2)
    site.pool.submit('+KB_CLIENTGROUP = "njs"', "hold = true")
    site.pool.submit('+KB_CLIENTGROUP = "bigmem"', count=3)
    slot = eventually(busy_slot, timeout=120, pause=1)
    (total_disk,) = condor(
        "condor_status", "-const", "PartitionableSlot", "-af", "TotalDisk"
    ).split()
    disk_mb, reserved_disk_mb = int(total_disk) / 1024, slot["Disk"] / 1024
    times = condor_q("QDate", "JobStartDate", constraint="JobStatus == 2")
    queued, started = map(int, times)
    idle_since = int(condor_q("QDate", constraint="RequestCpus == 9")[0])

    config = tmp_path / "kbase.toml"
    config.write_text(KBASE)
    targets = ("--logstash", logstash.address, "--opensearch", opensearch.url)
    before = int(time.time())
    assert glideway("report", "--config", config, *targets).stdout == ""
    after = time.time()

    (line,) = opensearch.search("kbase", queue="njs", type="schedulermetrics2")
    (waiting,) = opensearch.search("kbase", queue="bigmem", site='Zürich, "west"')
    assert list(map(json.loads, logstash.lines)) == [waiting, line]
    assert before <= datetime.fromisoformat(line.pop("timestamp")).timestamp() <= after
    run_time = line.pop("average_run_time_sec")
    assert before - started <= run_time <= after - started
    waits = started - queued + 2 * (started + run_time - idle_since)
    actual = line.pop("actual")
    assert actual["memory_mb"] == pytest.approx(slot["ResidentSetSize"] / 1024, abs=8)
    assert actual["disk_mb"] == pytest.approx(slot["DiskUsage"] / 1024, abs=2)
    assert (actual["memory_gb"], actual["disk_gb"]) == (0, 0)
    assert 0 <= actual["cpus"] < 2
    del line["@timestamp"], line["report_id"]
    assert line == {
        "type": "schedulermetrics2",
        "site": 'Zürich, "west"',
        "environment": "prod",
        "queue": "njs",
        "claimed": 1,
        "unclaimed": 0,
        "closed": 0,
        "total_in_queue": 2,
        "total_running": 1,
        "total_held": 1,
        "average_q_time_sec": waits // 3,
        "average_q_time_hr": 0,
        "average_run_time_hr": 0,
        "available": {
            "cpus": SHAPE.cpus,
            "memory_gb": 1,
            "memory_mb": SHAPE.memory_mb,
            "hosts": 0,
            "disk_gb": disk_mb // 1024,
            "disk_mb": int(disk_mb),
        },
        "reserved": {
            "cpus": 1,
            "memory_gb": 0,
            "memory_mb": 256,
            "hosts": 1,
            "disk_gb": 1,
            "disk_mb": int(reserved_disk_mb),
        },
        "utilization_hosts": None,
        "utilization_cpus": 0.5,
        "utilization_memory": 0.25,
        "utilization_disk": pytest.approx(reserved_disk_mb / disk_mb, rel=1e-4),
    }
    assert (waiting["total_in_queue"], waiting["available"]["cpus"]) == (3, 0)
    assert waiting["average_run_time_sec"] is None
    mapped = opensearch.call("GET", "/kbase/_mapping")["kbase"]["mappings"]["properties"]
    assert (
        mapped["actual"]["properties"]["cpus"] == mapped["utilization_cpus"] == {"type": "double"}
    )

    (tmp_path / "server.toml").write_text(f'machine_reports.opensearch = "{opensearch.url}"')
    server = start_server("--no-auth", "--config", tmp_path / "server.toml")
    state = ("--state-dir", tmp_path / "site")
    glideway("client", "--config", config, "--server", server.url, *state, "--once")
    (relayed,) = eventually(lambda: opensearch.search("glideway-machines", queue="njs"), 60)
    assert (relayed["available"], relayed["reserved"]) == (line["available"], line["reserved"])
    assert relayed["environment"] == relayed["site"] == line["site"]


def lines_of(settings, groups):
    return kbase.lines("cedar", MachineReport(1_800_000_000, groups), 1_800_000_000, settings)


def test_odd_names_are_found_exactly_and_a_repeat_counts_once(opensearch):
    settings = MachineReportSettings(opensearch=opensearch.url, index="odd")
    lines = lines_of(settings, {name: GroupUsage(idle=1) for name in ODD_NAMES})
    assert "will add the index template" in OpenSearch(settings).check()
    for _ in range(2):
        assert OpenSearch(settings).send(lines) == []
    assert "has the index template" in OpenSearch(settings).check()
    for line in lines:
        assert opensearch.search("odd", queue=line["queue"]) == [line]
    assert len(opensearch.search("odd")) == len(ODD_NAMES)


def test_a_blocked_index_is_retried_not_set_aside(opensearch):
    settings = MachineReportSettings(opensearch=opensearch.url, index="blocked")
    lines = lines_of(settings, {"main": GroupUsage(idle=1)})
    opensearch.call("PUT", "/blocked", {"settings": {"index.blocks.write": True}})
    with pytest.raises(SinkError, match=r"cluster_block_exception.*1 of 1 lines failed"):
        OpenSearch(settings).send(lines)
    opensearch.call("PUT", "/blocked/_settings", {"index.blocks.write": False})
    assert OpenSearch(settings).send(lines) == []
    assert opensearch.search("blocked") == lines


def test_a_partly_failed_bulk_is_noticed(opensearch, pool, tmp_path, start_server):  # noqa: F811
    numbers_only = {"mappings": {"properties": {"queue": {"type": "long"}}}}
    opensearch.call("PUT", "/picky", numbers_only)
    table = f'[machine_reports]\nopensearch = "{opensearch.url}"\nindex = "picky"\n'

    (tmp_path / "site.toml").write_text(f'htcondor.partition_attribute = "Group"\n{table}')
    pool.submit('+Group = "7"')
    pool.submit('+Group = "njs"')
    cron = ("report", "--scheduler", "htcondor", "--config", tmp_path / "site.toml")
    done = glideway(*cron, check=False)
    assert done.returncode == 1
    assert "1 of 2 lines are not stored ('njs')" in done.stderr
    assert [line["queue"] for line in opensearch.search("picky")] == ["7"]

    (tmp_path / "server.toml").write_text(table)
    server = start_server("--no-auth", "--config", tmp_path / "server.toml")
    server.send(
        "cedar", report(usage=MachineReport(time.time(), {"8": GroupUsage(), "njs": GroupUsage()}))
    )
    (sink,) = eventually(lambda: [s for s in server.status()["sinks"] if s["error"]], 60)
    assert "set aside in the log: 1" in sink["error"]
    assert "mapper_parsing_exception" in sink["error"]
    assert '"queue": "njs"' in server.log
    assert len(opensearch.search("picky", queue=8)) == 1
