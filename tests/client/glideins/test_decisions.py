import asyncio

import pytest

from glideway.client.glidein_settings import GlideinSettings, Kind
from glideway.client.glideins.cycle import GlideinCycle
from glideway.client.glideins.limits.caps import Caps
from glideway.common.allocation.wording import describe_decision
from glideway.common.messages.glideins import Allocation, Counted, Decision, Shape
from glideway.common.messages.report import Report
from tests.client.glideins.world import World

NONE_LEFT = "no idle job that fits this kind and the site's caps is left for this site"


@pytest.mark.parametrize(
    ("limit", "fields", "sentence"),
    [
        ("demand", {"granted": 1, "start": 1}, "starting 1 glidein, because the pool needs that"),
        ("demand", {}, f"starting no glideins, because {NONE_LEFT}"),
        ("demand", {"cancel": 3}, "cancelling 3 waiting glideins, because the pool needs fewer"),
        ("max_idle", {"granted": 9, "start": 2}, "starting 2 of 9 granted glideins, because max_"),
        ("max_total", {"cancel": 1}, "cancelling 1 waiting glidein, because max_total is exceeded"),
        ("paused", {"backing_off": True}, "starting no glideins, because earlier ones failed (p"),
        ("the demand is too old", {}, "starting no glideins, for this reason: the demand is too"),
    ],
)
def test_a_decision_says_what_happened_and_why(limit, fields, sentence):
    decision = Decision("main", Shape(1, 2048), limit, **fields)
    assert describe_decision(decision).startswith(f"main (1 CPU, 2048 MB): {sentence}")


def test_every_cap_is_described_as_a_cap(tmp_path):
    factory = World(tmp_path).factory
    caps = Caps(GlideinSettings(collector="pool", partitions={"main": Kind()}), factory.ledger)
    sentences = [
        describe_decision(Decision("main", None, name))
        for name in caps.limits("main", Shape(gpus=1))
    ]
    assert [each.endswith("allows no more") for each in sentences] == [True] * 7


def test_doing_nothing_is_logged_once_though_the_counts_move(tmp_path, caplog):
    cluster, counts = World(tmp_path).cluster, iter([5, 6, 7])

    class Server:
        def take_pushed(self):
            return None

        async def call(self, _method, call, _result):
            counted = {"main": Counted(idle=next(counts))}
            identity = {"ledger": call.supply.ledger, "serial": call.supply.serial}
            return Allocation(**identity, valid_for=60, counted=counted)

    cycle = GlideinCycle(cluster, Server(), lambda: None)
    reports = [Report(id=str(n), time=cluster.now) for n in range(3)]
    with caplog.at_level("INFO"):
        for report in reports:
            asyncio.run(cycle.cycle(cluster.read(None), report, may_call=True))
    assert [report.decisions[0].counted.idle for report in reports] == [5, 6, 7]
    assert caplog.text.count("starting no glideins") == 1
