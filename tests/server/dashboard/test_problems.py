import msgspec
import pytest

from glideway.common.messages.glideins import Decision
from glideway.common.messages.status import SiteStatus
from glideway.server.dashboard.problems import Problem, of_site

PAUSED = "back-off, paused: a glidein died early"


def problems(decision):
    return of_site(SiteStatus(site="cedar", state="online", decisions=[decision]), now=0)


@pytest.mark.parametrize("limit", [PAUSED, "any other words"])
@pytest.mark.parametrize("backing_off", [True, False])
def test_a_back_off_is_known_by_its_field_and_not_by_its_words(limit, backing_off):
    sent = msgspec.json.encode(Decision("main", None, limit, backing_off=backing_off))
    expected = [Problem("warn", limit)] if backing_off else []
    assert problems(msgspec.json.decode(sent, type=Decision)) == expected


@pytest.mark.parametrize("codec", [msgspec.json, msgspec.msgpack])
@pytest.mark.parametrize(
    ("limit", "expected"), [(PAUSED, [Problem("warn", PAUSED)]), ("demand", [])]
)
def test_a_decision_in_the_released_format_still_shows_its_back_off(codec, limit, expected):
    old = {"kind": "main", "shape": None, "limit": limit, "granted": 0, "start": 0, "cancel": 0}
    assert problems(codec.decode(codec.encode(old), type=Decision)) == expected
