"""The pool's demand on its way to the sinks. tests/system has the real services."""

import asyncio

import pytest
from msgspec.structs import astuple

from glideway.common.messages.glideins import FreeSlot, Need, Shape
from glideway.common.messages.status import DemandStatus
from glideway.server import service as wiring
from glideway.server.service import Service
from glideway.server.settings import ServerSettings
from glideway.server.sinks import Forwarder, forwarder
from glideway.server.sinks.base import Sink
from glideway.server.sinks.demand import DemandMetrics, demand_metrics
from glideway.server.sinks.graphite.series import demand_gauges, gauges
from glideway.server.sinks.influxdb.site_lines import demand_lines
from glideway.server.storage.store import Store
from tests.full_report import full_report
from tests.server.sinks.support import Listener, append, report
from tests.support import ROOT, eventually

NEEDS = [Need(Shape(cpus=4), 10, 30), Need(Shape(cpus=2, gpus=1), 3, 700)]
SLOTS = [FreeSlot(Shape(cpus=8, gpus=1), 2), FreeSlot(Shape())]
METRICS = demand_metrics(DemandStatus(1, False, NEEDS, unservable=5), SLOTS)


def test_the_totals():
    assert astuple(METRICS) == (13, 46, 3, 700, 5, 17, 2)


def test_empty_is_zero_and_unknown_is_not():
    assert astuple(demand_metrics(DemandStatus(1, False, []), [])) == (0,) * 7
    assert astuple(demand_metrics(DemandStatus(1, False, []), None))[-2:] == (None, None)
    assert demand_metrics(DemandStatus(900, True, NEEDS), SLOTS) is None


def test_no_sites_series_is_among_the_demands():
    theirs = dict(gauges("p", "_pool", full_report(["demand"])))
    assert all(path.startswith("p._pool.demand.") for path, _ in demand_gauges("p", METRICS))
    assert theirs and not any(path.startswith("p._pool.demand") for path in theirs)


def test_the_line_for_influxdb():
    (line,) = demand_lines(METRICS, 2)
    assert line.startswith("glideway_demand idle_jobs=13") and line.endswith(" 2000000000")


def test_the_manual_names_every_metric():
    manual = (ROOT / "docs/reference/metrics.md").read_text().partition("## The pool's demand")[2]
    assert [name for name in DemandMetrics.__struct_fields__ if f"`{name}`" not in manual] == []


class PlainSink(Sink):
    def __init__(self):
        self.standby, self.reports = False, []

    def send(self, reports):
        self.reports += reports


class DemandSink(PlainSink):
    demand = None

    def send_demand(self, demand, now):
        self.demand = demand


def test_a_sink_that_knows_only_reports_keeps_working(tmp_path, store, running):
    sink = PlainSink()
    feeder = Forwarder("plain", sink, Store(tmp_path))
    feeder.set_demand(METRICS)
    append(store, "cedar", report())
    running(feeder.start())
    eventually(lambda: sink.reports)
    feeder.stop()
    assert feeder.status().error is None


@pytest.mark.parametrize(
    ("standby", "demand", "sent"), [(False, METRICS, METRICS), (True, METRICS, None)]
)
def test_a_standby_sends_no_demand(tmp_path, standby, demand, sent):
    sink = DemandSink()
    feeder = Forwarder("demand", sink, Store(tmp_path))
    feeder.set_standby(standby)
    feeder.set_demand(demand)
    feeder.start().stop()  # it makes one last attempt as it stops
    assert sink.demand == sent


@pytest.mark.gen_test(timeout=60)
async def test_the_server_sends_its_demand_until_that_is_too_old(tmp_path, running, monkeypatch):
    monkeypatch.setattr(wiring, "_WATCH_SECONDS", 0.02)
    monkeypatch.setattr(forwarder, "_IDLE_SECONDS", 0.02)
    carbon = running(Listener().start())
    service = Service(ServerSettings(state_dir=tmp_path, carbon=carbon.address, prefix="our.own"))
    task = asyncio.create_task(service.run())
    try:
        service.coordinator.set_needs(NEEDS)
        line = "stats.gauges.our.own._pool.demand.idle_cpus 46 "
        await asyncio.to_thread(eventually, lambda: carbon.having(line))
        assert not carbon.having("free_cpus")
        service.coordinator.demand.time -= 3600
        await asyncio.to_thread(eventually, lambda: service.forwarders[0]._demand is None)
    finally:
        task.cancel()
        service.close()
