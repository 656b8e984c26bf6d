"""What LSF's queues allow our account. The listings are written, as no real LSF runs here."""

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from glideway.client.glidein_settings import Kind
from glideway.client.monitoring.metrics import summarize
from glideway.client.schedulers.lsf.queues import parse_queues
from glideway.client.snapshot import Limit, Limits
from glideway.common.runner import CommandError
from tests.client.schedulers.standins import Cluster
from tests.client.schedulers.standins.lsf import ME, QUEUE, Commands

BOUNDED = """
DEFAULT LIMITS:
 RUNLIMIT
 10.0 min

 MEMLIMIT
    500 M

MAXIMUM LIMITS:
 RUNLIMIT
 720.0 min

 TASKLIMIT
 2 4 16

 FILELIMIT CORELIMIT MEMLIMIT
     9 T       0 M      64 G
"""


def queue(name="main", more="", status="Open:Active", users="all", slots="-    -"):
    text = QUEUE.replace("main", name).replace("Open:Active       -    -", f"{status}  {slots}")
    return text.replace("\nUSERS: all", f"{more}\nUSERS: {users}")


def amounts(limits):
    bounds = limits.max_walltime, limits.min_cpus, limits.max_cpus, limits.max_memory_mb
    return tuple(limit and limit.amount for limit in bounds)


@pytest.fixture
def system():
    return Commands(Cluster())


@pytest.mark.parametrize(
    ("listing", "parameters", "expected"),
    [
        (queue(), {}, (None, None, None, None)),
        (queue(more=BOUNDED), {}, (43200, 2, 16, 65536)),
        (queue(more=BOUNDED), {"RESOURCE_RESERVE_PER_TASK": "Y"}, (43200, 2, 16, None)),
        (queue(more=BOUNDED.partition("MAXIMUM")[0]), {}, (None, None, None, None)),
        (queue(more=BOUNDED, slots="100  8"), {}, (43200, 2, 8, 65536)),
        (queue(more=" PROCLIMIT\n 48\n\n MEMLIMIT\n 3.9 G\n"), {}, (None, None, 48, 4096)),
        (queue(more=" RUNLIMIT\n 60.0 min of n1\n"), {}, (None, None, None, None)),
        (
            queue(more=" RUNLIMIT\n 60.0 min of n1\n"),
            {"ABS_RUNLIMIT": "Y"},
            (3600, None, None, None),
        ),
    ],
    ids=["none", "all", "per task", "defaults", "JL/U", "rounded", "scaled", "absolute"],
)
def test_limits(system, adapter, listing, parameters, expected):
    system.queues = listing
    system.parameters |= parameters
    assert amounts(adapter.read(None).limits["main"]) == expected


@seed(1)
@given(st.lists(st.sampled_from([*BOUNDED.splitlines(), " -", "QUEUE:", " 1 2 Open:"])))
def test_no_order_of_lines_makes_up_a_limit(lines):
    found, *_ = parse_queues(queue(more="\n".join(lines) + "\n"))
    walltime, _, _, memory = amounts(found.limits({}, None))
    assert walltime in (None, 600, 43200)
    assert memory in (None, 500, 65536)


@pytest.mark.parametrize(
    ("changes", "starts", "denied"),
    [
        ({"status": "Closed:Active"}, False, "the queue is closed"),
        ({"status": "Open:Inact_Win"}, False, ""),
        ({"more": "SCHEDULING POLICIES:  NO_INTERACTIVE\n"}, True, ""),
        (
            {"more": "SCHEDULING POLICIES:  ONLY_INTERACTIVE\n"},
            True,
            "the queue takes only interactive jobs",
        ),
    ],
)
def test_queues_that_start_nothing_of_ours(system, adapter, changes, starts, denied):
    system.queues = queue(**changes)
    snapshot = adapter.read(None)
    assert (snapshot.partitions["main"], snapshot.limits["main"].denied) == (starts, denied)
    assert bool(summarize(snapshot)[0].capacity.cpus.free) == (starts and not denied)


def test_lsf_is_asked_rarely_who_may_use_a_queue(system, adapter):
    system.queues = queue(users="physics/") + queue("theirs", users="chemistry/") + queue("new")
    adapter.read(None)
    limits = adapter.read(None).limits
    assert [name for name in limits if limits[name].denied] == ["theirs"]
    assert system.calls.count(["bqueues", "-w", "-u", ME]) == 1


def test_a_queue_is_ours_if_lsf_cannot_say(system, adapter):
    def fail(command):
        if command[0] == "bqueues" and "-u" in command:
            raise CommandError("bqueues", "failed", 255, "secret: Unknown user or user group")

    system.queues, system.before_call = queue(users="chemistry/"), fail
    snapshot = adapter.read(None)
    assert (snapshot.limits["main"].denied, len(snapshot.nodes)) == ("", 1)
    assert ["secret" in note for note in snapshot.notes] == [False]


def test_a_queue_that_cannot_be_read_spoils_only_itself(system, adapter):
    system.queues = queue("odd", status="?") + queue(more=BOUNDED)
    snapshot = adapter.read(None)
    assert snapshot.limits["main"].max_walltime == Limit(43200, "the queue's RUNLIMIT")
    assert (adapter.limits_for(Kind(), "odd", snapshot), len(snapshot.notes)) == (Limits(), 1)


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("", {}, (43200, 2, 16, 65536)),
        ("main free", {}, (None, None, None, None)),
        ("", {"directives": ['#BSUB -q "main free"']}, (None, None, None, None)),
        ("main", {"directives": ["#BSUB -q free"]}, (43200, 2, 16, 65536)),
        ("typo", {"submit_arguments": ["-q", "free"]}, (None, None, None, None)),
        ("main", {"directives": ["#BSUB -W 5 -M 9"]}, (None, 2, 16, None)),
        ("main", {"size_directives": ["#BSUB -W {walltime_minutes}"]}, (43200, None, None, None)),
    ],
)
def test_a_kinds_own_options_count(system, adapter, name, kind, expected):
    system.queues = queue(more=BOUNDED) + queue("free")
    system.parameters["DEFAULT_QUEUE"] = "main"
    limits = adapter.limits_for(Kind(**kind), name, adapter.read(None))
    assert (amounts(limits), limits.denied, limits.whole_nodes) == (expected, "", False)


def test_an_exclusive_kind_and_an_unknown_queue(adapter):
    snapshot = adapter.read(None)
    assert adapter.limits_for(Kind(directives=["#BSUB -x"]), "main", snapshot).whole_nodes
    assert "no such queue" in adapter.limits_for(Kind(), "typo", snapshot).denied
