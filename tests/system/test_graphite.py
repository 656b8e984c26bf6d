"""Reports reach real statsd, Carbon and graphite-web, on the settings in deploy/."""

import contextlib
import signal
import subprocess
import time
from collections import defaultdict

import pytest

from glideway.client.delivery.rpc_client import call
from glideway.client.settings import ClientSettings
from glideway.common.config.units import parse_address
from glideway.common.messages.calls import DemandCall
from glideway.common.messages.glideins import Need, Shape
from glideway.common.messages.names import escape
from glideway.server.settings import ServerSettings
from glideway.server.sinks import start_forwarders
from glideway.server.sinks.graphite.series import gauges
from glideway.server.storage.store import Store
from tests.server.sinks.support import append, late_hour, report, section
from tests.support import eventually
from tests.system import graphite
from tests.system.graphite import deployed  # noqa: F401

STEP = 10  # of the finest archive
ARCHIVES = {"-5h": 10, "-24h": 60, "-30d": 600, "-1y": 7200}


@pytest.fixture
def stack(deployed):  # noqa: F811
    yield deployed
    for service in deployed.services:
        if service.process.poll() is not None:
            service.start()


@pytest.fixture
def forward(tmp_path):
    """Starts the Graphite sink alone, and returns its store: for reports of a chosen time."""
    with contextlib.ExitStack() as cleanup:

        def start(prefix="glideway", **addresses):
            parsed = {name: parse_address(address) for name, address in addresses.items()}
            settings = ServerSettings(state_dir=tmp_path, prefix=prefix, **parsed)
            (start.forwarder,) = start_forwarders(settings)
            cleanup.callback(start.forwarder.stop)
            return cleanup.enter_context(contextlib.closing(Store(tmp_path)))

        yield start


def series(site, metric, prefix="glideway"):
    return f"stats.gauges.{prefix}.{escape(site)}.total.jobs.{metric}"


def values(found):
    return [value for _, value in found]


def stored(server, site):
    with contextlib.closing(Store(server.state_dir)) as store:
        return [each.report for each in store.reports_after(0, 10_000) if each.site == site]


def assert_placed(stack, site, reports):
    """Every gauge of every report is within a step of its time, and no other point exists."""
    expected = defaultdict(list)
    for each in reports:
        for path, value in gauges("stats.gauges.glideway", site, each):
            expected[path].append((each.time // STEP * STEP, round(value, 3)))
    root = f"stats.gauges.glideway.{site}"
    found = stack.render(f"group({', '.join(root + '.*' * depth for depth in range(3, 8))})")
    assert found.keys() == expected.keys()
    for path, wanted in expected.items():
        for at, value in wanted:
            assert {(at, value), (at + STEP, value)} & set(found[path]), (path, at, found[path])
        for at, value in found[path]:
            assert {(at, value), (at - STEP, value)} & set(wanted), (path, at, wanted)
    return True


def test_no_report_is_lost_while_the_server_and_then_carbon_are_stopped(
    stack, start_server, start_daemon, tmp_path
):
    interval = STEP + 1  # a step holds one report
    server = start_server("--no-auth", *stack.flags)
    state = ["--state-dir", tmp_path / "site"]
    job = slurm("sbatch", "--parsable", "--partition=closed", "--output=/dev/null", "--wrap=true")
    try:
        flags = ["--site", "outage", "--scheduler", "slurm", "--interval", interval, *state]
        client = start_daemon("client", "--server", server.url, *flags)
        eventually(lambda: stored(server, "outage"), timeout=60)
        server.stop()
        stopped = time.time()
        time.sleep(10 * interval)  # the outage itself
        server.start()
        eventually(lambda: stored(server, "outage")[-1].time > stopped + 10 * interval, timeout=90)
        stack.carbon.stop()
    finally:
        slurm("scancel", job)
    before = len(stored(server, "outage"))
    eventually(lambda: len(stored(server, "outage")) >= before + 2, timeout=60)
    (sink,) = server.status()["sinks"]
    assert "Carbon" in sink["error"] and sink["backlog"] >= 2
    client.stop()
    stack.carbon.start()

    reports = stored(server, "outage")
    assert len(reports) >= 13
    assert len({each.total.jobs.max_idle_time for each in reports}) >= 11  # none passes as another
    eventually(lambda: assert_placed(stack, "outage", reports), timeout=60, pause=1)
    idle = values(stack.points(series("outage", "idle")))
    assert (idle[0], idle[-1]) == (1, 0)
    eventually(lambda: server.status()["sinks"][0] == {**sink, "error": None, "backlog": 0})


def slurm(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def test_a_silent_site_leaves_a_gap_and_an_emptied_queue_reads_zero(stack, forward):
    store = forward(statsd=stack.statsd.address)  # so nothing can have come by way of Carbon
    append(store, "silent", silent := report(idle=40))
    append(store, "emptied", report(idle=40))
    eventually(lambda: stack.points(series("emptied", "idle")), timeout=30)

    def emptied_until_two_steps_later():
        append(store, "emptied", report(idle=0))
        return stack.points(series("emptied", "idle"))[-1][0] > silent.time + 2 * STEP

    eventually(emptied_until_two_steps_later, timeout=60, pause=1)
    assert values(stack.points(series("emptied", "idle")))[-1] == 0
    assert values(stack.points(series("silent", "idle"))) == [40]


@pytest.mark.parametrize("service", ["statsd", "carbon"])
def test_what_a_killed_service_held_arrives_and_counts_once(stack, forward, service):
    site = f"killed-{service}"
    store = forward(statsd=stack.statsd.address, carbon=stack.carbon.address)
    append(store, site, sent := report(idle=5, submitted=3))
    eventually(lambda: stack.points(series(site, "submitted")))
    getattr(stack, service).kill()
    if service == "carbon":
        time.sleep(6)  # statsd flushes into the void
    getattr(stack, service).start()
    eventually(lambda: assert_placed(stack, site, [sent]), timeout=60, pause=0.5)
    assert values(stack.points(series(site, "submitted"))) == [3]


@pytest.mark.parametrize("service", ["statsd", "carbon"])
def test_a_frozen_service_shows_in_the_status_and_loses_nothing(stack, forward, service):
    site, process = f"frozen-{service}", getattr(stack, service).process
    store = forward(statsd=stack.statsd.address, carbon=stack.carbon.address)
    append(store, site, first := report(idle=1, submitted=1))
    eventually(lambda: stack.points(series(site, "submitted")))
    process.send_signal(signal.SIGSTOP)
    try:
        time.sleep(max(0, first.time // STEP * STEP + STEP - time.time()))
        append(store, site, second := report(idle=2, submitted=2))
        hangs = f"{service} at {getattr(stack, service).address} hangs"
        eventually(lambda: hangs in (forward.forwarder.status().error or "").lower(), timeout=60)
        if service == "statsd":
            eventually(lambda: assert_placed(stack, site, [first, second]), timeout=60, pause=0.5)
    finally:
        process.send_signal(signal.SIGCONT)
    eventually(lambda: not forward.forwarder.status().error, timeout=60)

    def has_both(metric):
        found = stack.points(series(site, metric))
        return {(first.time // STEP * STEP, 1), (second.time // STEP * STEP, 2)} <= set(found)

    eventually(lambda: has_both("idle") and has_both("submitted"), timeout=60, pause=0.5)
    assert process.poll() is None


@pytest.mark.parametrize(("days", "since"), [(10, "-30d"), (40, "-1y")])
def test_reports_that_share_a_coarse_step_keep_their_sums_and_peaks(stack, forward, days, since):
    site, store = f"late-{days}", forward(carbon=stack.carbon.address)
    reports = late_hour((time.time() - days * 86400) // 7200 * 7200)

    def read(metric, since=since):
        return values(stack.points(series(site, metric), since=since))

    append(store, site, *reports[:25])
    eventually(lambda: sum(read("submitted")) == 250, timeout=60, pause=0.5)
    append(store, site, *reports[25:])
    eventually(lambda: read("submitted", "-1y") == [600], timeout=60, pause=0.5)
    eventually(lambda: sum(read("submitted")) == 600 and set(read("idle")) == {4.5})
    eventually(lambda: (set(read("max_idle_time")), set(read("min_idle_time"))) == ({1000}, {0}))


@pytest.mark.parametrize("way", ["statsd", "carbon"])
def test_awkward_names_get_series_of_their_own(stack, forward, way):
    queues = {"gpu.big": 1, "gpu_big": 2, "gpu big": 3, "grün\n" + "x" * 120: 4}
    store = forward(f"names.{way}", **{way: getattr(stack, way).address})
    partitions = {name: section(idle=idle) for name, idle in queues.items()}
    append(store, "ce1:9619", report(idle=7, partitions=partitions))

    def idle(target):
        found = stack.render(f"stats.gauges.names.{way}.*.{target}.jobs.idle")
        return {path.split(".")[-3]: values(points) for path, points in found.items()}

    wanted = {escape(name): [count] for name, count in queues.items()}
    eventually(lambda: idle("partitions.*") == wanted and idle("total") == {"total": [7]}, 30)
    assert len(wanted) == 4 and "gpu_big" in wanted


@pytest.mark.parametrize(
    ("prefix", "site"), [("glideway", "rollup"), ("a.jobs.submitted", "max_idle_time")]
)
def test_a_day_of_sparse_reports_survives_in_every_archive(stack, forward, prefix, site):
    start = (time.time() - 23 * 3600) // 60 * 60
    reports = [
        report(
            idle=4 + 2 * (minute % 2),
            submitted=2,
            submitted_total=2 * minute,
            min_idle_time=1 if minute in (100, 1300) else 50,
            max_idle_time=1000 if minute in (100, 1300) else 100,
        )
        for minute in range(23 * 60 - 1)
    ]
    for minute, each in enumerate(reports):
        each.time = start + 60 * minute
    append(forward(prefix, carbon=stack.carbon.address), site, *reports)

    def check(since, step):
        def read(metric):
            return stack.points(series(site, metric, prefix), since=since)

        times = [at for at, _ in read("idle")]
        assert times
        kept = [each for each in reports if each.time >= times[0]]
        assert len(kept) >= (295 if step == STEP else len(reports))
        assert times == sorted({each.time // step * step for each in kept})
        assert all(4 <= idle <= 6 for idle in values(read("idle")))
        assert step <= 60 or 5 in values(read("idle"))
        spikes = 1 if step == STEP else 2
        assert values(read("max_idle_time")).count(1000) == spikes
        assert values(read("min_idle_time")).count(1) == spikes
        assert sum(values(read("submitted"))) == 2 * len(kept)
        totals = values(read("submitted_total"))
        assert totals == sorted(totals)
        return totals[-1:] == [reports[-1].total.jobs.submitted_total]

    for since, step in ARCHIVES.items():
        eventually(lambda: check(since, step), timeout=30, pause=0.5)  # noqa: B023
    peak = f"consolidateBy({series(site, 'max_idle_time', prefix)}, 'max')"
    assert max(values(stack.points(peak, since="-24h", max_points=10))) == 1000
    growth = f"nonNegativeDerivative(keepLastValue({series(site, 'submitted_total', prefix)}))"
    hourly = stack.points(f"summarize({growth}, '1h', 'sum')", since="-24h")
    assert set(values(hourly)[1:-2]) == {120}


def test_the_demand_comes_through_statsd_and_an_emptied_queue_reads_zero(stack, start_server):
    server = start_server("--no-auth", "--statsd", stack.statsd.address)
    path = "stats.gauges.glideway._pool.demand.idle_cpus"

    def check(count):
        demand = DemandCall([Need(Shape(cpus=4), count)])
        call(ClientSettings(server=server.url), "set_demand", demand, object)
        eventually(lambda: values(stack.points(path))[-1:] == [4 * count], timeout=60, pause=0.5)

    check(3)
    check(0)


def test_carbon_creates_a_thousand_series_at_once(stack, forward):
    partitions = {f"p{number}": section() for number in range(500)}
    append(forward(carbon=stack.carbon.address), "wide", report(partitions=partitions))
    folder = stack.folder / "whisper/stats/gauges/glideway/wide/partitions"
    eventually(lambda: len(list(folder.rglob("*.wsp"))) == 1000, timeout=60, pause=0.5)


def test_a_burst_reaches_a_stock_statsd_over_udp(forward):
    partitions = {f"p{number}": section(idle=1) for number in range(500)}
    append(forward("burst", statsd="127.0.0.1:8125"), "wide", report(partitions=partitions))
    target = "sumSeries(stats.gauges.burst.wide.partitions.*.jobs.idle)"
    try:
        eventually(lambda: 500 in values(graphite.points(target, since="-30s")), 60, pause=1)
    finally:
        graphite.forget_gauges("burst")
