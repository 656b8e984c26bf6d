from pathlib import Path
from xml.etree import ElementTree

import pytest
from classad2 import ClassAd

from glideway.client.schedulers.htcondor import ads
from glideway.client.schedulers.htcondor.description import describe
from glideway.client.schedulers.htcondor.messages import ReadRequest
from glideway.client.snapshot import State
from glideway.common.errors import RejectedError
from glideway.common.messages.glideins import Shape
from tests.client.schedulers.launches import launch

GATEWAY = "arc https://arc.example.org"
NOW = 1_800_000_000
SHAPE = Shape(4, 6001, 10, 0, 1800)


def described(**kind):
    """The last value of each key in the submit description."""
    text = describe(launch(Path("/logs"), shape=SHAPE, gateway=GATEWAY, **kind), None)
    return dict(line.split(" = ", 1) for line in text.splitlines()[:-1])


def resources(**kind):
    root = ElementTree.fromstring(f"<a>{described(**kind)['arc_resources']}</a>")
    return [(element.tag, element.text) for element in root]


def test_memory_is_asked_for_each_cpu_and_rounded_up():
    found = dict(resources(cpus=4, memory=6001))
    assert found == {"IndividualPhysicalMemory": str(1501 * 2**20), "WallTime": "1800"}


def test_a_sites_resources_add_to_the_sizes_and_replace_their_like():
    own = ["ARC_Resources = <NodeAccess>outbound</NodeAccess>"]
    found = resources(directives=[*own, "arc_resources = <WallTime>60</WallTime>"])
    assert found[0][0] == "IndividualPhysicalMemory"
    assert found[1:] == [("NodeAccess", "outbound"), ("WallTime", "60")]


def test_queues_and_runtime_environments_stay_text():
    found = described(queue="<a&$(b)>", directives=["arc_rte = A x<y", "arc_rte = B"])
    assert found["batch_queue"] == "&lt;a&amp;$(DOLLAR)(b)&gt;"
    assert found["arc_rte"] == "A x&lt;y,B"
    assert "batch_queue" not in described(queue="")


@pytest.mark.parametrize(
    "line", ["arc_resources = <A>", "arc_resources = (count=4)", '+ArcResources = "<A/>"']
)
def test_resources_that_would_spoil_the_sizes_are_refused(line):
    with pytest.raises(RejectedError, match="`arc_resources`"):
        described(directives=[line])


def glidein(status, now=NOW, ended=False, **attributes):
    """The job of an ad. Its attributes are as HTCondor 23.9 sets them for ARC 7."""
    ad = {"JobUniverse": 9, "GridResource": GATEWAY, "Owner": "us", "GlidewayTag": "glideway.a"}
    ad |= {"JobStatus": status, "RequestCpus": 2, "QDate": NOW - 5000, "EnteredCurrentStatus": NOW}
    ad = ClassAd({**ad, "LastRemoteStatusUpdate": NOW, **attributes})
    job = ads.parse_job(ad, "1.0", now, ReadRequest("queue", None, None, None, "us"))
    if ended:
        ads.add_ending(job, ad, None)
    return job


@pytest.mark.parametrize("state", ["ACCEPTED", "PREPARING", "SUBMITTING", "QUEUING", "unheard of"])
def test_a_glidein_on_its_way_counts_as_waiting(state):
    assert glidein(1, GridJobStatus=state).state is State.IDLE


@pytest.mark.parametrize("watched", [0, 950, 4000])  # an outage hides the start, or the end
def test_the_time_is_arcs_however_long_htcondor_saw_the_glidein_run(watched):
    times = {"JobCurrentStartDate": NOW - watched, "RemoteWallClockTime": 2 * 1000 + watched}
    job = glidein(4, ended=True, **times)
    assert (job.ended_at - job.started_at, job.passage.estimate) == (1000, False)
    assert job.submitted_at <= job.started_at < job.ended_at <= NOW


@pytest.mark.parametrize("wall_clock", [950, 60 * 2000 + 950])
def test_an_impossible_time_gives_way_to_an_estimate(wall_clock):
    job = glidein(4, ended=True, JobCurrentStartDate=NOW - 950, RemoteWallClockTime=wall_clock)
    assert job.passage.estimate
    assert 950 < job.ended_at - job.started_at < 1200


def test_a_glidein_that_the_batch_system_refused_never_ran():
    start = {"JobCurrentStartDate": NOW - 1, "GridJobStatus": "FAILED"}
    reason = "ARC job failed: Job submission to LRMS failed"
    held = glidein(5, **start, HoldReason=reason, LastRemoteStatusUpdate=0)
    removed = glidein(3, ended=True, **start, LastHoldReason=reason, LastJobStatus=5)
    assert [job.started_at for job in (glidein(2, **start), held, removed)] == [0, 0, 0]
    assert held.passage.beyond_retry
    assert glidein(2, **start | {"JobCurrentStartDate": NOW - 60}).state is State.RUNNING


@pytest.mark.parametrize(
    ("words", "cause"),
    [("Job timeout", "timed_out"), ("job killed: vmem", "out_of_memory"), ("else", "cancelled")],
)
def test_arcs_reason_names_the_end(words, cause):
    hold = {"LastHoldReason": f"ARC job failed: LRMS error: (271) {words}", "LastJobStatus": 5}
    job = glidein(3, ended=True, JobCurrentStartDate=NOW - 900, **hold)
    assert (job.end_cause, job.started_at) == (cause, NOW - 900)


def test_a_glidein_that_arc_forgot_is_on_hold_unless_arc_is_down():
    assert not glidein(1, now=NOW + 600).passage.hold_reason
    assert not glidein(1, now=NOW + 9000, GridResourceUnavailableTime=NOW + 60).passage.hold_reason
    forgotten = glidein(1, now=NOW + 1000)
    assert (forgotten.state, forgotten.passage.beyond_retry) == (State.HELD, False)
    assert "does not list" in forgotten.passage.hold_reason
