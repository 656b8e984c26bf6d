"""Real Prometheus scrapes a server with the files in deploy/prometheus."""

import json
import shutil
import subprocess
import time
import urllib.parse
import urllib.request

import pytest

from glideway.client.delivery.rpc_client import call
from glideway.client.settings import ClientSettings
from glideway.common.messages.budgets import BudgetStatus
from glideway.common.messages.calls import DemandCall, Receipt, ReportCall
from glideway.common.messages.glideins import Need, Shape
from glideway.common.messages.problems import Problem
from glideway.common.messages.usage import RecordsCall, UsageQuery, UsageTable
from tests.full_report import ODD_NAMES, full_report
from tests.server.sinks.support import glidein
from tests.support import ROOT, Server, eventually, free_port, glideway
from tests.system.graphite import Service

DEPLOY = ROOT / "deploy" / "prometheus"
SITE = 'Zürich, "main" site'
KINDS = [None, *ODD_NAMES]  # None is the whole site


def promtool(*arguments, **options):
    done = subprocess.run(
        ["promtool", *map(str, arguments)], capture_output=True, timeout=120, **options
    )
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def add_token(server, name, role):
    file = server.state_dir / f"{role}.token"
    added = glideway("token", "add", name, "--role", role, "--state-dir", server.state_dir)
    file.write_text(added.stdout)
    return ClientSettings(server=server.url, token_file=file)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server"), "--carbon", f"127.0.0.1:{free_port()}")
    try:
        server.start()
        for name, age in ((SITE, 0), ("silent", 3600)):
            report = full_report(ODD_NAMES, time=time.time() - age)
            report.problems = [Problem("pool_token", "expired"), Problem("made up", "text")]
            report.problems += [Problem("budget_low", "nearly spent")] * (name == SITE)
            hours = {"total": 100, "spent": 90, "reserved": 8, "left": 2, "runs_out": 2e9}
            report.budgets = [BudgetStatus(kind=k, unit="gpu_hours", **hours) for k in KINDS]
            client = add_token(server, name, "site")
            call(client, "report", ReportCall(name, report), Receipt)
            records = [glidein(kind, time.time() - 86400, 3, kind=kind) for kind in ODD_NAMES]
            call(client, "add_records", RecordsCall(name, records), object)
        demand = DemandCall([Need(Shape(cpus=4, gpus=2), 12, age=90)])
        call(add_token(server, "root", "admin"), "set_demand", demand, object)
        server.token_file = add_token(server, "prometheus", "reader").token_file
        yield server
    finally:
        server.kill()


@pytest.fixture(scope="module")
def folder(server, tmp_path_factory):
    folder = shutil.copytree(DEPLOY, tmp_path_factory.mktemp("prometheus") / "etc")
    shutil.copy(server.token_file, folder / "glideway.token")
    return folder


@pytest.fixture(scope="module")
def query(server, folder):
    """query(expression, label) is {the label's value: the number}."""
    text = (folder / "prometheus.yml").read_text().replace("scheme: https", "scheme: http")
    text = text.replace("glideway.example.org:11001", f"127.0.0.1:{server.port}")
    text = text.replace(": 1m", ": 2s").replace(": 50s", ": 2s")
    (folder / "quick.yml").write_text(f"global: {{evaluation_interval: 1s}}\n{text}")
    port = free_port()
    flags = [f"--config.file={folder}/quick.yml", f"--storage.tsdb.path={folder}/data"]
    command = ["prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"]
    prometheus = Service(folder / "log", port, command)

    def query(expression, label="site"):
        form = urllib.parse.urlencode({"query": expression})
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/api/v1/query?{form}") as reply:
            found = json.load(reply)["data"]["result"]
        return {each["metric"].get(label): float(each["value"][1]) for each in found}

    try:
        prometheus.start()
        eventually(lambda: "ready to receive" in prometheus.log_file.read_text(), timeout=60)
        eventually(lambda: query("up", "job") == {"glideway": 1}, timeout=60)
        yield query
    finally:
        prometheus.kill()


def test_values_and_odd_names_come_back_right(query):
    def latest(series, label="site"):  # one scrape may time out on a loaded machine
        return query(f"last_over_time({series}[5m])", label)

    assert latest('glideway_site_jobs{state="idle"}') == {SITE: 25}
    assert latest("glideway_site_free_memory_bytes") == {SITE: 40_000 * 2**20}
    assert latest("glideway_partition_free_cpus", "partition") == dict.fromkeys(ODD_NAMES, 10)
    assert latest('glideway_site_state{state="offline"}') == {SITE: 0, "silent": 1}
    assert latest("glideway_site_report_age_seconds")["silent"] >= 3600
    assert latest("glideway_site_glideins_backing_off", "kind") == {"cpu": 0, "gpu": 1}
    assert latest("glideway_reports_stored_total") == {None: 2}
    assert latest("glideway_demand_idle_jobs") == {None: 12}
    assert latest("glideway_demand_idle_cpus") == {None: 48}
    assert latest("glideway_demand_idle_gpus") == {None: 24}
    assert latest("glideway_demand_max_idle_seconds") == {None: 90}
    assert latest('glideway_site_problem{site="silent"}', "code") == dict.fromkeys(
        ["offline", "pool_token", "other"], 1
    )
    assert latest("glideway_sink_backlog_reports", "sink") == {"graphite": 2}


def test_usage_and_budgets_are_what_the_commands_show(query, server):
    def hours(series, label="site"):
        return query(f"last_over_time({series}[5m]) / 3600", label)

    reader = ClientSettings(server=server.url, token_file=server.token_file)
    rows = call(reader, "usage", UsageQuery(), UsageTable).rows
    assert len(rows) == 2
    for part in ("charged", "busy", "completed", "killed", "starting", "idle"):
        shown = {row.site: getattr(row, f"{part}_core_hours") for row in rows}
        assert hours(f"glideway_site_{part}_core_seconds") == pytest.approx(shown)
    assert hours("glideway_kind_charged_gpu_seconds", "kind") == dict.fromkeys(ODD_NAMES, 3)
    assert hours('glideway_site_budget_left_seconds{resource="gpu"}') == {SITE: 2, "silent": 2}
    assert hours("glideway_kind_budget_spent_seconds", "kind") == dict.fromkeys(ODD_NAMES, 90)
    flags = ["--server", server.url, "--token-file", server.token_file, "--site", "silent"]
    (silent,) = json.loads(glideway("status", "--json", *flags).stdout)["sites"]
    assert [(each["kind"], each["left"]) for each in silent["budgets"]] == [(k, 2) for k in KINDS]
    assert "silent (last known)" in glideway("status", *flags).stdout


def test_the_alerts_conditions_match_what_the_server_exports(query):
    def pending(alert, label="site"):
        return set(query(f'ALERTS{{alertname="{alert}"}}', label))

    eventually(lambda: pending("GlidewaySiteSilent") == {"silent"}, timeout=60)
    eventually(lambda: pending("GlidewayGlideinsFailing") == {SITE})
    eventually(lambda: pending("GlidewaySiteProblem") == {SITE})
    eventually(lambda: pending("GlidewayBudgetLow") == {SITE})
    eventually(lambda: pending("GlidewaySinkBehind", "sink") == {"graphite"})


def test_promtool_passes_the_metrics(server):
    headers = {"Authorization": f"Bearer {server.token_file.read_text().strip()}"}
    request = urllib.request.Request(f"http://127.0.0.1:{server.port}/metrics", headers=headers)
    with urllib.request.urlopen(request, timeout=30) as reply:
        text = reply.read()
    assert b"glideway_partition_glideins_useful_ratio{" in text
    promtool("check", "metrics", input=text)


@pytest.mark.parametrize(
    "arguments",
    ["check config prometheus.yml", "check rules alerts.yml", "test rules alerts_test.yml"],
)
def test_promtool_passes_the_deployed_files(folder, arguments):
    promtool(*arguments.split(), cwd=folder)
