import re

from hypothesis import given
from hypothesis import strategies as st

from glideway.client.monitoring.tally import advance
from glideway.common.messages.names import escape
from glideway.common.text import printable
from glideway.server.sinks.graphite.series import gauges
from glideway.server.sites.state import SERIES_PER_SECTION
from tests.builders import job, report, snapshot


@given(st.text(max_size=400))
def test_any_name_is_one_level_that_statsd_leaves_alone(name):
    assert re.fullmatch(r"[A-Za-z0-9_-]{1,128}", escape(name))


@given(st.from_regex(r"[A-Za-z0-9_-]{1,17}", fullmatch=True))
def test_plain_names_stay(name):
    assert escape(name) == name


@given(st.text("a._ :\né", max_size=4))
def test_different_names_never_share_a_series(name):
    lookalikes = {name, escape(name), name.replace(".", "_"), name.replace(" ", "_"), name + "."}
    assert len({escape(each) for each in lookalikes}) == len(lookalikes)


def test_the_series_of_a_report_are_the_documented_ones():
    _, total, partitions = advance(None, snapshot(job()), "cedar")
    paths = [path for path, _ in gauges("glideway", "cedar", report(total=total))]
    resources = ["cpus", "memory_mb", "gpus"]
    metrics = ["submitted", "submitted_total", "running", "idle", "held"]
    metrics += [f"{kind}_idle_time" for kind in ("min", "avg", "max")]
    metrics += [f"requested.{state}.{r}" for state in ("running", "idle") for r in resources]
    expected = [f"{scope}.{metric}" for scope in ("jobs", "glideins") for metric in metrics]
    expected += [f"capacity.{r}.{part}" for r in resources for part in ("total", "free")]
    assert paths[:SERIES_PER_SECTION] == [f"glideway.cedar.total.{name}" for name in expected]
    assert "glideway.cedar.partitions.main.jobs.idle" in paths
    assert list(partitions) == ["main"]


def test_an_unreadable_queue_has_no_gauges():
    assert not list(gauges("glideway", "cedar", report(total=None, partitions=(), error="down")))


def test_terminal_codes_become_text():
    assert printable("é\x1b[2J\n") == "é\\x1b[2J\\n"
