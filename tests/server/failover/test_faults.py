import contextlib
import random
import sys

import pytest

from tests.faults import failover
from tests.faults.evidence import acknowledged, await_reports, settle
from tests.faults.world import wait_for

pytestmark = [
    pytest.mark.postgres,
    pytest.mark.skipif(sys.platform != "linux", reason="the faults are made for Linux"),
]
_NO_FENCE = """
from glideway.server.storage.dialects.term import Term
from glideway.server.storage.lease import Lease

Term.holds = Lease.renew = lambda *_: True
Term.fence = Term.confirm = lambda *_: None
Term.seconds_left = lambda _: 60
Lease.take = lambda lease, take=Lease.take: take(lease) or Term()
"""


@pytest.fixture
def make_pair(tmp_path):
    with contextlib.ExitStack() as stack:
        made = []
        yield lambda plant="": made.append(failover.Pair(tmp_path, stack, plant)) or made[0]
        for part in (part for pair in made for part in pair.parts):
            print(f"--- {part.folder.name}\n{''.join(part.log[-60:])}")


def test_a_round_of_faults_does_no_harm(make_pair):
    seen, harm = failover.run(make_pair(), random.Random(1), rounds=1)
    del harm[failover.LATE]  # that depends on the machine; `scripts/faults` measures it
    assert not +harm
    assert seen["terms of the lease"] > len(failover.FAULTS)
    assert seen["glideins submitted"]


def test_the_counts_find_a_server_without_a_fence_and_a_lost_report(make_pair):
    def harm():
        return failover.count(pair)[1]

    pair = make_pair(_NO_FENCE)
    pair.set_demand(100)
    await_reports(*pair.sites)
    pair.sql("UPDATE glideway_lease SET expires = '-infinity'")
    wait_for("the other server", pair.other.is_ready)
    wait_for("the harm", lambda: pair.set_demand(100) or harm()[failover.AT_ONCE])
    settle(pair)
    assert not harm()["acknowledged reports lost"]
    pair.sql(f"DELETE FROM reports WHERE id = '{acknowledged(pair.sites[0])[0].report['id']}'")
    assert harm()["acknowledged reports lost"] == 1
