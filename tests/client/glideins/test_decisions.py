import pytest

from glideway.client.glidein_settings import GlideinSettings, Kind
from glideway.client.glideins.caps import Caps
from glideway.common.allocation.wording import describe_decision
from glideway.common.messages.glideins import Decision, Shape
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
