from pathlib import Path
from xml.etree import ElementTree

import pytest

from glideway.client.schedulers.htcondor.description import describe
from glideway.common.errors import RejectedError
from glideway.common.messages.glideins import Shape
from tests.client.schedulers.launches import launch

GATEWAY = "arc https://arc.example.org"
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
