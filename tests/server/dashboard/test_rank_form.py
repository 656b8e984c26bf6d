import pytest

from glideway.common.messages.ranking import JobQuery
from glideway.server.dashboard.rank.form import FIELDS, read_form
from glideway.server.ranking.fit import short_now, unchecked, why_impossible
from glideway.server.settings import Destination
from tests.builders import node, report
from tests.server.dashboard.scenes import send, words
from tests.server.test_ranking_limits import job, report_of


def test_a_bare_number_keeps_its_meaning_and_is_pointed_out():
    form = read_form({"memory": "128", "walltime": "2", "cpus": "4"})
    assert form.job() == JobQuery(cpus=4, memory_mb=128, walltime=2)
    assert [each.larger for each in form.bare] == ["128 GB", "2h"]
    assert read_form({"memory": "128 MB", "walltime": "7200", "data": "0"}).bare == []


def test_the_job_is_repeated_without_rounding():
    given = {"cpus": "0", "memory": "1500", "walltime": "1d 30m 5s", "data": "2 GB", "store": "s"}
    *parts, known = read_form(given).in_words(["s"])
    assert parts == ["1 CPU", "1,500 MB of memory", "no GPU", "walltime 1 day 30 minutes 5 seconds"]
    assert known == "2 GB of input from s"
    assert "unknown store" in list(read_form(given).in_words([]))[-1]


@pytest.mark.parametrize("name", sorted(FIELDS.keys() - {"tool"}))
def test_an_error_names_its_field(name):
    assert read_form({name: "-1"}).errors[name].startswith(f"{FIELDS[name].label}: '-1' is not")


@pytest.mark.parametrize(
    ("size", "lacking"),
    [
        ((65, 1000, 0), "65 CPUs (the most is 64)"),
        ((1, 64001, 3), "64001 MB of memory (the most is 64000) or 3 GPUs (the most is 2)"),
        ((32, 1000, 1), "32 CPUs and 1 GPU together"),
    ],
)
def test_a_job_that_never_fits_is_told_what_is_short(size, lacking):
    made = report_of(node((64, 64000, 0)), node((8, 32000, 2)))
    assert why_impossible(made, "", job(*size)) == f"the job can never fit: no node has {lacking}"


def test_what_is_not_known_is_not_checked():
    asked = job(4, 1000, walltime=60)
    assert unchecked(report_of(node()), "", asked) == []
    assert unchecked(report_of(node((16, 0, 0))), "main", asked) == ["memory"]
    assert unchecked(report(), "", asked) == ["CPUs", "memory", "walltime"]
    assert unchecked(report(), "", job(gpus=1)) == ["CPUs", "GPUs"]


def test_what_is_busy_is_short_now():
    made = report_of(node((16, 32000, 2), (8, 500, 0)))
    assert short_now(made, "", job(8, 1000, 1)) == ["memory (500 MB free)", "GPUs (0 free)"]
    assert short_now(report(), "", job()) == []


@pytest.mark.gen_test(timeout=60)
@pytest.mark.parametrize(
    "server_settings",
    [{"destinations": {"big": Destination(site="cedar"), "cloud": Destination()}}],
    indirect=True,
)
async def test_only_a_destination_with_a_page_is_a_link(fetch, peer, service):
    await send(service, "cedar")
    reply = await fetch("rank", **peer("operator", "reader").headers)
    assert b'href="site?name=cedar">big<' in reply.body
    assert "cloud" in words(reply) and b"name=cloud" not in reply.body
