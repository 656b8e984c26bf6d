"""The reasons that `why` gives, and the sites that `demand` lists."""

import io
import json
import time
from types import SimpleNamespace
from unittest import mock

import pytest
from msgspec.structs import replace
from rich.console import Console, Group

from glideway.cli.commands import demand as demand_command
from glideway.cli.commands.why import view
from glideway.client.glidein_settings import Kind
from glideway.common.allocation.demand_file import read_needs
from glideway.common.allocation.site_lists import SITE_LISTS
from glideway.common.errors import RpcError
from glideway.common.htcondor.expressions import all_of, asked_of_target
from glideway.common.messages.glideins import (
    Cohort,
    Counted,
    Downtime,
    Headroom,
    Need,
    Offer,
    Shape,
    Starting,
    Supply,
    WorkerProfile,
)
from glideway.common.messages.problems import Problem
from glideway.common.messages.why import SiteReason, Why
from glideway.server.matching.kind_ads import with_sizes
from glideway.server.matching.matcher import Matcher
from glideway.server.matching.matchmaker import Matchmaker
from glideway.server.matching.seen_workers import SeenKind, SeenWorkers, Variant
from glideway.server.matching.verdicts import Classes, KindAds
from glideway.server.sources.pool.job_search import JobId, _the_only
from glideway.server.sources.pool.messages import FoundJob, PoolState, Reading
from glideway.server.why.classes import served_classes
from glideway.server.why.explain import explain
from glideway.server.why.reasons import KindMatch, Situation, reason_for, summary
from glideway.server.why.sites import OpenSite, surveyor
from tests.builders import report, request

NOW = 1_000_000
SMALL = Shape(1, 256, 1024)
GLIDEIN = replace(SMALL, walltime=3600)
TYPO = {"requirements": "TARGET.HAS_CVMFS_typo"}
SEEN = SeenKind("p", [Variant("w", NOW, False, {"opsysandver": '"Alma9"'})], NOW, NOW)
ON_HOLD = Problem("on_hold", "they are on hold", "main")
SHORTENED = Problem("maintenance", "they are shortened", "main")


def offer(start="true", room=5, **settings):
    worker = WorkerProfile(
        id="p",
        attributes={"GLIDEIN_Site": "cedar"},
        start=all_of([*SITE_LISTS, start]),
        lifetime=3000,
        accepts_for=3000,
    )
    sizing = Kind(walltime=3600, **settings).sizing
    return Offer("main", sizing, room, 600, worker=worker, cap="max_idle")


def cut(setting, cause):
    return replace(offer(), cut_by={setting: cause})


def supply(kind, cohorts=()):
    return Supply(ledger="l", serial=1, room=Headroom(9, 9, 9), offers=[kind], cohorts=cohorts)


def reason(kind=None, shape=SMALL, ad=(), seen=None, cohorts=(), free_slots=0, **site):
    kind, seen = kind or offer(), seen or SeenKind("p")
    ad = with_sizes({"requirements": "true"} | dict(ad), shape)
    ads = KindAds.of("cedar", kind, seen, asked_of_target([ad]))
    job = Situation(shape, ad, Classes([Need(shape, 1)]), NOW, {"joined": 1}, free_slots)
    match = KindMatch(ads, Matcher().match([ad], ads.all()), seen)
    return reason_for(job, OpenSite("cedar", supply(kind, cohorts), **site), kind, match)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ({"shape": Shape(1, 20000)}, "at most 16384 MB of memory (`max_memory`)"),
        ({"shape": Shape(1, 9000), "kind": offer(memory_per_core=1000)}, "`memory_per_core`"),
        ({"shape": Shape(9), "kind": cut("max_cpus", "its MaxTRES")}, "8 CPUs (its MaxTRES)"),
        ({"shape": Shape(walltime=3500), "kind": cut("walltime", "repair")}, "repair leaves 50m"),
        ({"shape": Shape(4), "kind": offer(cpus=2, memory=99)}, "at most 2 CPUs (`cpus`)"),
        ({"shape": Shape(walltime=3500)}, "`walltime` of 1h 00m leaves 50m"),
        ({"kind": offer(min_cpus=4)}, "`min_cpus` is 4"),
        ({"kind": offer("(TARGET.RequestGPUs ?: 0) > 0", gpu_only=True)}, "(`gpu_only`)"),
        ({"ad": {"desired_sites": '"oak"'}}, 'DESIRED_Sites ("oak") does not name this site'),
        ({"ad": {"undesired_sites": '"cedar"'}}, 'UNDESIRED_Sites ("cedar") names this site'),
        ({"kind": offer("TARGET.Group == 1")}, "`TARGET.Group == 1`, but the job has no Group"),
        ({"ad": TYPO}, "not known yet"),
        ({"ad": TYPO, "cohorts": [Cohort("main", GLIDEIN, ((5, 1),))]}, "a probe waits"),
        ({"ad": TYPO, "kind": offer(room=0)}, "a probe is due, but max_idle allows no more"),
        ({"ad": TYPO, "seen": SEEN}, "the worker has no HAS_CVMFS_typo"),
        ({"ad": TYPO, "seen": SEEN}, "a probe is due in 4h"),
        ({"ad": {"requirements": 'OpSysAndVer == "x"'}, "seen": SEEN}, 'OpSysAndVer is "Alma9"'),
        ({"cohorts": [Cohort("main", GLIDEIN, allowed=0)]}, "back-off"),
        ({"closed": {"main": "downtime"}}, "run into the downtime"),
        ({"problems": [ON_HOLD], "kind": offer(room=0)}, "they are on hold"),
        ({"problems": [SHORTENED], "shape": Shape(walltime=3500)}, "for jobs; they are shortened"),
    ],
)
def test_what_keeps_a_job_away(case, words):
    row = reason(**case)
    assert words in row.reason and not row.can_run


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ({"kind": offer(room=0)}, "max_idle allows no more"),
        ({"kind": replace(offer(), budget_room=Headroom(1, 0, 0))}, "the budget leaves no room"),
        ({"problems": [Problem("budget_low", "", "main")]}, "no glidein"),
        ({"cohorts": [Cohort("main", GLIDEIN, ((120, 2),))]}, "should start in about 8m"),
        ({"cohorts": [Cohort("main", GLIDEIN, (), (Starting("t", 1, 1),))]}, "will join"),
        ({"cohorts": [Cohort("main", GLIDEIN, (), (Starting("joined", 1, 1),))]}, "no glidein"),
        ({"counted": {"main": Counted(1, 1, elsewhere=1)}}, "other sites' glideins cover"),
        ({"counted": {"main": Counted(1, 1, 1)}, "free_slots": 1}, "free slots cover"),
        ({"problems": [Problem("back_off", "main (4 CPUs) is paused", "main")]}, "no glidein"),
        ({"problems": [SHORTENED, ON_HOLD, Problem("not_in_queue", "", "main")]}, "no glidein"),
        ({"kind": replace(offer(room=0), cap="demand_file")}, "by its own `demand_file`"),
        (
            {"kind": replace(offer(), worker=None), "ad": TYPO, "seen": SeenKind("", [], 1)},
            "no glidein",
        ),
    ],
)
def test_what_a_job_waits_for(case, words):
    row = reason(**case)
    assert words in row.reason and row.can_run


def test_a_free_slot_points_to_the_negotiator():
    assert "2 free slots, but HTCondor's negotiator" in summary([], 2)


def test_job_ids():
    assert JobId.parse("a@b#12.0") == ("a@b", 12, 0) and JobId.parse("12") == (None, 12, None)
    for text in "", "12.", "#1", "1 || true", "-1", "9" * 99:
        with pytest.raises(RpcError, match="no job id"):
            JobId.parse(text)
    with pytest.raises(RpcError, match=r"2 schedds have a job 1.*a#1\.0, b#1\.0"):
        _the_only(JobId.parse("1"), [FoundJob("a#1.0", "u"), FoundJob("b#1.0", "u")], [])


def test_the_table_of_500_sites_is_short_and_harmless():
    rows = [SiteReason(f"s{n}", "main", n > 497, f"[red]\x1b[2J{n % 100}") for n in range(500)]
    answer, out = Why(job="a#1.0", user="\x1b[2J", summary="", sites=rows), io.StringIO()
    Console(file=out, width=200).print(Group(*view(answer, every=False)))
    text = out.getvalue()
    assert text.count("\n") < 30 and "\x1b" not in text and "[red]" in text
    assert text.index("s499/main") < text.index("s0/main") and "423 more" in text


def test_1000_classes_at_500_sites_can_be_read_back(capsys, tmp_path):
    needs = [Need(Shape(1 + n % 9, n), 1) for n in range(1000)]
    sites = [OpenSite(f"site-{n}", supply(offer())) for n in range(500)]
    demand_command._print_classes(served_classes(needs, sites, None))
    printed = capsys.readouterr()
    assert [len(row["sites"]) for row in json.loads(printed.out)[:9]] == [500] * 8 + [0]
    assert "--by-shape" in printed.err
    (tmp_path / "demand").write_text(printed.out)
    assert read_needs(tmp_path / "demand") == needs


@pytest.mark.gen_test(timeout=60)
async def test_without_a_pool_sites_go_by_size_and_only_readers_see_them(peer, service):
    for name, problems in ("cedar", []), ("oak", [Problem("pool_token", "expired")]), ("elm", []):
        sent = report(supply=supply(offer()), problems=problems, time=time.time())
        site = peer(name)
        assert "result" in await site.ask(request("report", {"site": name, "report": sent}))
    service.coordinator.set_downtimes("elm", [Downtime()])
    service.coordinator.set_needs([Need(SMALL, 3), Need(Shape(64), 1)])
    reader, by_class = peer("ann", "reader"), request("demand", {"by_class": True})
    classes = (await reader.ask(by_class))["result"]["classes"]
    assert [each["sites"] for each in classes] == [["cedar"], []]
    assert "classes" not in (await site.ask(by_class))["result"]
    assert "classes" not in (await reader.ask(request("status")))["result"]["demand"]
    why = request("why", {"job": "1.0"})
    assert "needs a pool" in (await reader.ask(why))["error"]["data"]
    assert "reader's token" in (await site.ask(why))["error"]["data"]


@pytest.mark.gen_test(timeout=60)
async def test_a_kind_that_its_site_withholds_has_a_row_with_the_cause(peer, service):
    problems = [Problem("never_starts", "there is no partition `gpu`", "gpu")]
    for name, offers in ("cedar", [offer()]), ("oak", []):
        sent = report(
            supply=replace(supply(offer()), offers=offers), problems=problems, time=time.time()
        )
        assert "result" in await peer(name).ask(request("report", {"site": name, "report": sent}))
    matchmaker = Matchmaker(mock.Mock(), mock.Mock(), SeenWorkers({}))
    job = FoundJob("a#1.0", "ann", shape=Shape(gpus=1), ad={"requirements": "true"})
    survey = surveyor(service.sites, service.coordinator, service.problems, time.time())
    try:
        matched = await matchmaker.match(Reading(time.time(), PoolState(), [], set(), []))
        answer = await explain(job, matched, matchmaker.process, survey, None)
    finally:
        await matchmaker.process.close()
    rows = [(row.site, row.kind, row.reason == problems[0].message) for row in answer.sites]
    assert rows == [("cedar", "gpu", True), ("cedar", "main", False), ("oak", "gpu", True)]


@pytest.mark.gen_test(timeout=60)
async def test_a_site_is_not_told_the_pools_error(peer, service, monkeypatch):
    monkeypatch.setattr(service._status, "pool", SimpleNamespace(problem="cm.internal refused"))
    monkeypatch.setattr(service.coordinator, "matchmaker", SimpleNamespace(problem=None))
    for role in "site", "reader":
        [note] = (await peer(role, role).ask(request("demand")))["result"]["notes"]
        assert ("cm.internal" in note) == (role == "reader")
