"""Seeded bad input for our parsers and methods. Only our own clear errors may come out."""

import asyncio
import contextlib
import http.client
import json
import os
import random
import resource
import socket
import sys

import msgspec
import psutil
import pytest

from glideway.cli.backtest.swf import read_trace
from glideway.client.migrate.convert import migrate
from glideway.client.migrate.render import as_toml
from glideway.client.monitoring.metrics import summarize
from glideway.client.settings import ClientSettings
from glideway.common.allocation.demand_file import read_needs
from glideway.common.config.loader import load
from glideway.common.config.pulsar import read_pulsar_config
from glideway.common.errors import GlidewayError, SchedulerError
from glideway.common.messages import calls, statistics, usage
from glideway.common.messages.calls import MAX_MESSAGE_BYTES, ErrorCode, ReportCall
from glideway.common.messages.glideins import AllocationCall
from glideway.common.messages.ranking import RankCall
from glideway.common.messages.why import DemandQuery, WhyQuery
from glideway.server.api.methods import pyglidein
from glideway.server.service import Service
from glideway.server.settings import ServerSettings
from glideway.server.sources.pulsar.galaxy import read_job_conf
from glideway.server.sources.pulsar.messages import read_message
from glideway.server.statistics import gxadmin
from tests.builders import NOW, report, request
from tests.cli.test_backtest import LOG
from tests.client.schedulers.standins import Cluster, remembered, stand_in
from tests.full_report import full_report
from tests.mutations import mutate, nearly
from tests.pulsar import producer_message
from tests.server.sources.test_amqp import JOB_CONF
from tests.server.statistics.test_gxadmin import HEADER, INTERVALS, QUEUE, table

SEED = int(os.environ.get("FUZZ_SEED", "1"))
CLIENT = """
server = "wss://example.org:11001/jsonrpc"
site = "cedar"
state_dir = "state"
interval = "60s"
tool_pattern = '^g(.{1,9})'
commands = { squeue = "ssh login squeue" }
[glideins]
start_script = "start.sh"
[glideins.partitions.main]
max_idle = 3
walltime = "20h"
cpus = 2
memory = "4 GB"
size_directives = ["-c {cpus}"]
environment = { A = 1 }
"""
SERVER = """
listen = "127.0.0.1:11001"
retention = "35d"
history_limit = 4096
carbon = "[::1]:2003"
router_addresses = ["192.0.2.0/24"]
influxdb = { url = "https://example.org:8086", database = "jobs" }
[destinations.rome]
latitude = 41.9
longitude = 12.5
"""
PYGLIDEIN = """
[Mode]
debug = True
[Glidein]
address = http://example.org:11001/jsonrpc
site = cedar
delay = 60
[Cluster]
scheduler = slurm
submit_command = sbatch --account=a
max_total_jobs = 100
limit_per_submit = 10
walltime_hrs = 14
mem_per_core = 2000
whole_node = True
whole_node_cpus = 8
whole_node_memory = 16000
whole_node_disk = 10000
prioritize_jobs = ["gpus", "memory"]
[SubmitFile]
custom_header = #SBATCH -p main
[CustomEnv]
A = 1
"""


def read_amqp(file):
    return read_message(file.read_bytes(), "cedar", "cedar", {})


def read_gxadmin(file):
    return gxadmin.read(file.read_bytes())


PARSERS = {
    "client settings": (CLIENT, lambda file: load(ClientSettings, file)),
    "server settings": (SERVER, lambda file: load(ServerSettings, file)),
    "pyglidein": (PYGLIDEIN, lambda file: as_toml(migrate(file)).encode()),
    "gxadmin times": (table(HEADER, INTERVALS, "a" + INTERVALS).decode(), read_gxadmin),
    "gxadmin queue": ("\n".join(QUEUE), read_gxadmin),
    "swf": (LOG, read_trace),
    "demand": ('[{"cpus": 1, "memory": 2e3, "gpus": "1", "os": "el9", "count": 10}]', read_needs),
    "job_conf": (JOB_CONF, read_job_conf),
    "app.yml": ("message_queue_url: pyamqp://u:p@mq:5671//pulsar/it02?ssl=1", read_pulsar_config),
    "amqp line": (json.dumps(producer_message("cedar", querytime=NOW)), read_amqp),
    "amqp report": (
        msgspec.json.encode(ReportCall("cedar", full_report(id="r", time=NOW))).decode(),
        read_amqp,
    ),
}


@pytest.mark.parametrize("name", PARSERS)
def test_a_damaged_file_is_read_or_refused_clearly(name, tmp_path):
    (sound, parse), file = PARSERS[name], tmp_path / "input"
    chance, refused = random.Random(SEED), 0
    (tmp_path / "start.sh").touch(0o755)
    file.write_text(sound)
    parse(file)
    for damaged in [b"[" * 600, *(mutate(chance, sound.encode()) for _ in range(199))]:
        file.write_bytes(damaged)
        try:
            parse(file)
        except GlidewayError:
            refused += 1
    assert 0 < refused < 200


@pytest.mark.parametrize("name", ["slurm", "pbs", "torque", "lsf", "gridengine"])
def test_damaged_output_gives_a_valid_report_or_a_clear_error(name, tmp_path, monkeypatch):
    # Slurm's columns end in a random token, which would change the damage from run to run.
    monkeypatch.setattr("secrets.token_urlsafe", lambda _: "D8KptaqM")
    system, chance, refused = stand_in(name, Cluster(now=NOW)), random.Random(SEED), 0
    for state in ("idle", "running", "held", "done", "failed"):
        system.cluster.add(state, gpus=1, own=True)
        system.cluster.add(state, tasks=2)
    answer = remembered(system.answer)

    def answer_or_fail(command, *rest):
        try:
            return answer(command, *rest)
        except LookupError:  # damage made up a job, resource or release
            raise SchedulerError(f"{command[0]} knows no such thing") from None

    def damage(output):
        if chance.random() < 0.5:
            return output
        return mutate(chance, output.encode()).decode(errors="replace")

    system.answer, system.edit_output = answer_or_fail, damage
    for _ in range(200):
        try:
            snapshot = system.adapter(tmp_path, tool_attribute="name").read(NOW - 60)
        except SchedulerError:
            refused += 1
        else:
            msgspec.json.encode(summarize(snapshot, "cedar"))
    assert 0 < refused < 200


METHODS = {
    "hello": calls.Hello,
    "report": ReportCall,
    "status": calls.StatusQuery,
    "history": calls.HistoryQuery,
    "rank": RankCall,
    "forget": calls.SiteCall,
    "demand": DemandQuery,
    "why": WhyQuery,
    "allocation": AllocationCall,
    "set_demand": calls.DemandCall,
    "drain": calls.DrainCall,
    "undrain": calls.SiteCall,
    "stats": statistics.StatsQuery,
    "add_jobs": statistics.JobsCall,
    "import_times": statistics.TimesImport,
    "import_queue": statistics.QueueImport,
    "add_records": usage.RecordsCall,
    "usage": usage.UsageQuery,
    "records": usage.RecordsQuery,
    "purge_usage": calls.PurgeCall,
    "promote": calls.NoParameters,
    "get_state": calls.NoParameters,
    "monitoring": pyglidein.Monitoring,
}


def fetch(server, path, body=None, **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, 60)) as link:
        link.request("GET" if body is None else "POST", path, body, headers)
        response = link.getresponse()
        return response.status, response.read()


def test_every_method_is_fuzzed(tmp_path):
    async def names():
        with contextlib.closing(Service(ServerSettings(state_dir=tmp_path))) as service:
            return service.methods.keys()

    assert asyncio.run(names()) == METHODS.keys()


def test_no_call_makes_a_method_fail(start_server, tmp_path):
    (tmp_path / "server.toml").write_text("max_calls_per_second = 1e6")
    server = start_server("--no-auth", "--config", tmp_path / "server.toml")
    chance, answered = random.Random(SEED), set()
    kinds = {name: msgspec.inspect.type_info(kind) for name, kind in METHODS.items()}
    for name in chance.choices([*METHODS, *["report"] * 5], k=700):
        call = {**request(name), "params": nearly(chance, kinds[name])}
        reply = json.loads(fetch(server, "/jsonrpc", json.dumps(call))[1])
        if "result" in reply:
            answered.add(name)
        else:
            assert reply["error"]["code"] != ErrorCode.INTERNAL_ERROR, call
    # These need a standby, a pool, and a site with hours.
    assert answered >= METHODS.keys() - {"promote", "why", "purge_usage"}
    assert [fetch(server, path)[0] for path in ("/", "/metrics")] == [200, 200]
    server.stop()
    assert server.start().status()["sites"]  # what it took, it can read back


def assert_cut_short(server, head, piece):
    """Offers 1 GB, which is four times what the server has room for."""
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as peer:
        peer.sendall(head)
        with pytest.raises(ConnectionError):
            for _ in range(2**30 // len(piece)):
                peer.sendall(piece)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has prlimit")
def test_input_past_a_limit_is_refused_under_a_memory_cap(start_server):
    server = start_server("--no-auth")
    server.send("cedar", report())
    process = psutil.Process(server.process.pid)
    process.rlimit(resource.RLIMIT_AS, (process.memory_info().vms + 2**28,) * 2)

    post, block = b"POST /jsonrpc HTTP/1.1\r\nHost: 127.0.0.1\r\n", b"x" * 2**16
    upgrade = (
        b"GET /jsonrpc HTTP/1.1\r\nHost: 127.0.0.1\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: a2V5\r\n\r\n"
    )

    def frame(kind, length):
        return bytes([kind, 255]) + length.to_bytes(8) + bytes(4)

    assert_cut_short(server, post + b"X-Long: ", block)
    assert_cut_short(server, post + b"Content-Length: 1073741824\r\n\r\n", block)
    assert_cut_short(
        server, post + b"Transfer-Encoding: chunked\r\n\r\n", b"10000\r\n%b\r\n" % block
    )
    assert_cut_short(server, upgrade + frame(0x81, 2**30), block)
    assert_cut_short(server, upgrade + frame(0x01, 0), frame(0x00, len(block)) + block)

    size = MAX_MESSAGE_BYTES - 200
    needs = {"needs": [{"shape": {}, "count": 1}] * 30_000}
    for body in ["[" * size, f"[{'{},' * (size // 3)}1]", json.dumps(request("set_demand", needs))]:
        error = json.loads(fetch(server, "/jsonrpc", body)[1])["error"]
        assert error["code"] in (ErrorCode.INVALID_REQUEST, ErrorCode.INVALID_PARAMS)
    server.send("cedar", report())
    assert "MemoryError" not in server.log
