"""`history_limit` takes from the largest site first, and says that it did."""

import asyncio
import base64
import random
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glideway.common.messages.job_events import Finished
from glideway.server import doctor
from glideway.server.history import cuts, shares
from glideway.server.sinks.forwarder import Forwarder
from glideway.server.storage.tables import reports
from tests.builders import report, request
from tests.full_report import full_report
from tests.server.history.support import add, expire_all, roll_all, tidy
from tests.server.sinks.test_forwarder import ListSink


def bulky(chance, jobs=2000):
    """A report of up to 870 kB that hardly compresses, and adds nothing to the statistics."""

    def text(length):
        return base64.b64encode(chance.randbytes(length))[:length].decode()

    return report(finished=[Finished(1, 1, text(255), text(128), count=0) for _ in range(jobs)])


def sizes(store):
    with store.transaction() as database:
        return reports.sizes(database)


@given(st.dictionaries(st.text(max_size=1), st.integers(0, 1000)), st.integers(1, 3000))
def test_no_site_loses_anything_while_another_keeps_more(before, excess):
    lost = dict(shares.cuts(before, excess))
    after = {site: size - lost.get(site, 0) for site, size in before.items()}
    assert min(excess, sum(before.values())) <= sum(lost.values()) < excess + len(before) + 1
    assert all(0 <= after[site] == max(after.values()) for site in lost)


def test_a_site_of_huge_reports_loses_only_its_own(store):
    chance, honest = random.Random(1), [full_report() for _ in range(100)]
    add(store, "cedar", honest)
    for _ in range(50):
        add(store, "bulky", [bulky(chance)])
    tidy(store, history_limit=20)
    assert 18 << 20 < store.limited_bytes() <= 20 << 20
    assert [each.report.id for each in store.reports_after(0, 100)] == [r.id for r in honest]
    assert "reports of bulky that were only" in cuts.describe(store, time.time())
    assert "lower `retention`" in cuts.describe(store, time.time())
    assert cuts.describe(store, time.time() + cuts.SHOWN_SECONDS) is None


def test_a_site_of_ever_new_partitions_and_times_loses_only_its_own(store):
    add(store, "cedar", [full_report(time=time.time() - 600 * n) for n in range(100)])
    roll_all(store)
    before = sizes(store)["cedar"]
    for n in range(40):
        names = [f"{n}.{number}" for number in range(146)]
        add(store, "many", [full_report(names, time=time.time() - 86400 * n)])
    roll_all(store)
    tidy(store, history_limit=2)
    assert (sizes(store)["cedar"], store.limited_bytes() <= 2 << 20) == (before, True)
    assert "roll-ups of many" in cuts.describe(store, time.time())


def test_the_sizes_come_back_to_nothing(store):
    for site in "Zürich", "a\0b":
        for _ in range(2):
            add(store, site, [full_report(["東京"], time=1000 * n) for n in range(30)])
            roll_all(store)
    expire_all(store)
    tidy(store)
    assert set(sizes(store).values()) == {(0, 0)}


@pytest.mark.parametrize("server_settings", [{"history_limit": 1}], indirect=True)
@pytest.mark.gen_test(timeout=60)
async def test_status_and_doctor_say_that_the_limit_cuts(service, server_settings, store, peer):
    async def problems(caller):
        return (await caller.ask(request("status")))["result"].get("problems", [])

    def finding():
        return next(each for each in doctor.findings(server_settings) if each.check == "history")

    reader = peer("grafana", "reader")
    assert (await problems(reader), finding().result) == ([], "ok")
    add(store, "bulky", [bulky(random.Random(n)) for n in range(3)])
    while not (found := await problems(reader)):
        await asyncio.sleep(0.1)
    assert (found[0]["code"], "of bulky" in found[0]["message"]) == ("history_cut", True)
    assert finding().result != "ok"
    assert "`history_limit` has deleted" in finding().detail
    assert await problems(peer("cedar")) == []


def test_a_forwarder_counts_each_gap(store, caplog):
    """The latest report of the bulky site all but fills the limit, and cedar loses nothing."""
    for n in range(3):
        add(store, "cedar", [report()])
        add(store, "bulky", [bulky(random.Random(n))])
    add(store, "cedar", [report()])
    tidy(store, history_limit=1)
    assert [each.position for each in store.reports_after(0, 10)] == [1, 3, 5, 7]
    Forwarder("list", ListSink(), store)._send_batch()
    assert "3 reports were pruned before list took them" in caplog.text
