import json
import random

import pytest

from tests.builders import NOW, report, request
from tests.server.history.support import add


def pages(store, limit):
    """Pages as docs/reference/protocol.md says: by the last time, until a page is empty."""
    since = -1
    while page := [json.loads(bytes(raw)) for raw in store.history("cedar", since, limit)]:
        yield page
        since = page[-1]["time"]


@pytest.mark.parametrize("limit", [1, 2, 3, 7, 1000])
def test_reports_of_equal_time_come_once_each(store, limit):
    chance = random.Random(limit)
    sent = [report(time=chance.choice([0, NOW, NOW + 0.001, NOW + n])) for n in range(40)]
    add(store, "cedar", sent)
    add(store, "fir", [report(time=NOW)])
    got, expected = list(pages(store, limit)), sorted(sent, key=lambda each: each.time)
    assert max(map(len, got)) <= limit
    found = [each for page in got for each in page]
    assert [each["id"] for each in found] == [each.id for each in expected]
    assert all(0 <= a["time"] - b.time < 1e-4 for a, b in zip(found, expected, strict=True))


def test_large_reports_of_one_time_come_in_bounded_pages(store):
    sent = [report(time=NOW, partitions=list(map(str, range(100)))) for _ in range(30)]
    add(store, "cedar", sent)
    got = list(pages(store, 1000))
    assert len(got) > 1
    assert [each["id"] for page in got for each in page] == [each.id for each in sent]


def test_a_page_ends_between_two_times_if_it_can(store):
    add(store, "cedar", [report(time=NOW + n) for n in (0, 1, 1)])
    assert [[each["time"] for each in page] for page in pages(store, 2)] == [[NOW], [NOW + 1] * 2]


@pytest.mark.gen_test(timeout=30)
async def test_the_method_pages_over_equal_times(store, peer):
    sent, cedar, found = [report(time=NOW) for _ in range(5)], peer("cedar"), []
    add(store, "cedar", sent)
    while len(found) <= len(sent):
        since = found[-1]["time"] if found else 0
        answer = await cedar.ask(request("history", {"site": "cedar", "since": since, "limit": 2}))
        if not answer["result"]:
            break
        found += answer["result"]
    assert [each["id"] for each in found] == [each.id for each in sent]
