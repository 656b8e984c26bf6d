"""Kinds with a gateway: the real factory and the adapter's reading of ads, on a stand-in schedd.

The stand-in changes ads as HTCondor's gridmanager does. tests/system/test_gateway.py runs that.
"""

import base64
import json
import os
import sys
import time

import pytest

from glideway.client import schedulers
from glideway.client.glidein_settings import Kind
from glideway.client.glideins import stop
from glideway.client.glideins.gateways import bearer_token
from glideway.client.glideins.gateways.problems import describe_unconfirmed
from glideway.client.schedulers.htcondor.description import describe
from glideway.client.schedulers.htcondor.gateways.holds import PERIODIC_RELEASE
from glideway.client.schedulers.htcondor.messages import ReadRequest
from glideway.client.settings import ClientSettings
from glideway.common.config.loader import load
from glideway.common.errors import ConfigError
from glideway.common.messages.glideins import Shape
from glideway.common.runner import Runner
from tests.builders import snapshot
from tests.client.glideins.world import SMALL, Cluster, World
from tests.client.schedulers.launches import launch

if sys.platform != "linux":
    pytest.skip("the bindings exist only for Linux", allow_module_level=True)

import classad2

from glideway.client.schedulers.htcondor import ads

GATEWAY = "condor ce.example.org ce.example.org:9619"
IDLE, RUNNING, REMOVED, COMPLETED, HELD = 1, 2, 3, 4, 5
HOUR = 3600


class Schedd(Cluster):
    """While `answers`, the gateway takes new jobs, tells of all, and confirms removals."""

    shares_files = False

    def __init__(self, settings):
        super().__init__(settings)
        self.queue, self.history, self.answers = {}, {}, True

    def submit(self, launch):
        for _ in range(launch.count):
            self.submitted += 1
            self.queue[f"{self.submitted}.0"] = {
                "JobUniverse": 9,
                "GridResource": GATEWAY,
                "Owner": "us",
                "QDate": self.now,
                "GlidewayTag": launch.tag,
                "JobStatus": IDLE,
                "EnteredCurrentStatus": self.now,
                "RequestCpus": launch.shape.cpus,
                "RequestMemory": launch.memory_mb,
            }
        return launch.tag

    def set(self, status, names=None, **attributes):
        for name in names or list(self.queue):
            ad = self.queue[name]
            ad |= {"LastJobStatus": ad["JobStatus"], "JobStatus": status, **attributes}
            ad["EnteredCurrentStatus"] = self.now

    def _drop(self, jobs, unless):
        if names := [job.id for job in jobs if self.queue[job.id]["JobStatus"] != REMOVED]:
            self.set(REMOVED, names)

    def wait(self, seconds):
        self.now += seconds
        for name, ad in list(self.queue.items()):
            arrived = ad.get("LastRemoteStatusUpdate")
            if ad["JobStatus"] in (REMOVED, COMPLETED) and (self.answers or not arrived):
                self.history[name] = self.queue.pop(name) | {"JobFinishedHookDone": self.now}
            elif not self.answers:
                ad.setdefault("GridResourceUnavailableTime", self.now)
            elif ad["JobStatus"] != HELD:
                ad["LastRemoteStatusUpdate"] = self.now + 1  # the mark above may stay

    def read(self, ended_since):
        jobs, request = [], ReadRequest("queue", account="us")
        for name, attributes in (self.queue | self.history).items():
            jobs.append(ads.parse_job(ad := classad2.ClassAd(attributes), name, self.now, request))
            if name in self.history:
                ads.add_ending(jobs[-1], ad, None)
        return snapshot(*jobs, time=self.now)


class Grid(World):
    cluster_class = Schedd

    def records(self):
        return list(self.factory.ledger.outbox.values())


@pytest.fixture
def grid(tmp_path):
    """Three glideins wait at the gateway."""
    kind = Kind(max_total=4, max_idle=4, walltime=2 * HOUR, gateway=GATEWAY)
    world = Grid(tmp_path, {"main": kind})
    world.needs = {SMALL: 3}
    world.cycles(2)
    assert world.cluster.submitted == 3
    return world


def jwt(**claims):
    return f"eyJ0.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}.c2ln"


def settings_with(tmp_path, lines, scheduler="htcondor"):
    text = f'scheduler = "{scheduler}"\n[glideins]\ncollector = "a"\n[glideins.partitions.k]\n'
    (file := tmp_path / "site.toml").write_text(text + lines)
    return load(ClientSettings, file, {})


@pytest.mark.parametrize(
    "text",
    [
        *("", "ce.example.org", "condor ce", "condor a b c", "batch slurm", "condor $(x) b"),
        *("arc", "arc http://arc.example.org", "arc https://me:secret@arc.example.org"),
    ],
)
def test_a_bad_gateway_is_refused_with_an_example(tmp_path, text):
    with pytest.raises(ConfigError, match=r"gateway.*write it as") as error:
        settings_with(tmp_path, f'gateway = "{text}"')
    assert "secret" not in str(error.value)


def test_the_settings_of_a_gateway(tmp_path):
    glideins = settings_with(tmp_path, 'gateway = " ARC  https://a.org:443/arex "').glideins
    assert glideins.partitions["k"].gateway == "arc https://a.org:443/arex"
    assert glideins.queue_of("k") == ""
    with pytest.raises(ConfigError, match="needs `gateway`"):
        settings_with(tmp_path, 'gateway_token_file = "t"')
    with pytest.raises(ConfigError, match="not a token") as error:
        settings_with(tmp_path, f'gateway = "{GATEWAY}"\ngateway_token_file = "{jwt(exp=1)}"')
    assert "eyJ" not in str(error.value)
    on_slurm = settings_with(tmp_path, f'gateway = "{GATEWAY}"', "slurm")
    assert 'set scheduler = "htcondor"' in schedulers.glidein_problem(on_slurm)


def test_the_description_has_what_a_ce_reads_and_the_site_cannot_undo_it(tmp_path):
    shape, own = Shape(4, 1000, 10, 1, 601), ["universe = vanilla", "stream_output = true"]
    kind = {"gateway": GATEWAY, "gateway_token_file": tmp_path / "t", "memory_margin": 1}
    text = describe(launch(tmp_path, shape=shape, directives=own, **kind), "Group")
    lines = dict(line.split(" = ", 1) for line in text.splitlines()[:-1])
    expected = {
        "MY.xcount": "4",
        "MY.maxMemory": "1000",
        "MY.maxWallTime": "11",
        "request_gpus": "1",
        "universe": "grid",
        "stream_output": "false",
        "encrypt_input_files": "*",
        "scitokens_file": str(tmp_path / "t"),
        "batch_queue": "main",
        "MY.Requirements": "true",
    }
    assert expected.items() <= lines.items()
    assert not {"requirements", "MY.Group"} & lines.keys()


@pytest.mark.parametrize(
    ("life", "left", "code"),
    [
        *((1200, 400, None), (1200, 200, "gateway_token_expires"), (1200, 0, "gateway_token")),
        *((365 * 86400, 8 * 86400, None), (365 * 86400, 6 * 86400, "gateway_token_expires")),
    ],
)
@pytest.mark.parametrize("says_when_issued", [True, False])
def test_a_token_warns_late_in_its_life(tmp_path, life, left, code, says_when_issued):
    issued, now = 1_800_000_000, 1_800_000_000 + life - left
    claims = {"iat": issued} if says_when_issued else {}
    (file := tmp_path / "t").write_text(f"{jwt(exp=issued + life, **claims)}\r\n\r\n")
    os.utime(file, (0, now if says_when_issued else issued))
    found = bearer_token.find_problem("k", file, now)
    assert (found and found.code) == code


@pytest.mark.parametrize("content", [None, "", "secret", f"\ufeff{jwt()}", f"{jwt()}\n{jwt()}"])
def test_a_bad_token_withholds_only_its_kind_until_it_is_renewed(tmp_path, content):
    file = tmp_path / "t"
    if content is not None:
        file.write_text(content)
    kinds = {"bad": Kind(gateway=GATEWAY, gateway_token_file=file), "good": Kind(gateway=GATEWAY)}
    (world := Grid(tmp_path, kinds)).cycle()
    assert [offer.kind for offer in world.factory.supply().offers] == ["good"]
    [found] = world.factory.problems()
    assert (found.code, found.kind) == ("gateway_token", "bad")
    assert str(file) in found.message
    assert "secret" not in found.message
    assert "eyJ" not in found.message
    file.write_text(jwt(exp=time.time() + HOUR))
    world.cycle()
    assert (len(world.factory.supply().offers), world.problems()) == (2, {})


def test_glideins_outlast_an_outage_and_count_against_the_caps(grid):
    grid.cluster.answers, grid.needs = False, {SMALL: 50}
    grid.cycles(60)
    assert "ce.example.org has not answered" in grid.problems().pop("gateway_down")
    assert grid.cluster.submitted == len(grid.cluster.queue) == 3
    assert sum(cohort.waiting_count for cohort in grid.factory.supply().cohorts) == 0
    grid.cluster.answers = True
    grid.cycles(3)
    assert (len(grid.cluster.queue), grid.problems(), grid.failures) == (4, {}, [])


def test_a_gateway_that_merely_falls_silent_is_down_too(grid):
    grid.cluster.now += 1000
    grid.cycle(wait=0)
    assert not grid.problems()
    grid.cluster.now += 1000
    grid.factory.observe(grid.cluster.read(None))
    assert list(grid.problems()) == ["gateway_down"]


def test_a_removal_counts_until_the_gateway_confirms_it(grid):
    grid.cluster.set(RUNNING, ["1.0"], JobCurrentStartDate=(began := grid.cluster.now))
    grid.cluster.answers = False
    grid.cycle()
    stop.remove_all(grid.cluster, tags := set())
    [said] = describe_unconfirmed(stop.unconfirmed(grid.cluster, tags))
    assert "ce.example.org has not confirmed the end of 3 glideins" in said
    grid.needs = {}
    grid.cycles(30)
    assert sum(entry.size for entry in grid.factory.ledger.entries.values()) == 3
    grid.cluster.answers = True
    grid.cycle(wait=5 * HOUR)
    assert (grid.factory.ledger.entries, grid.failures) == ({}, [])
    charged = [
        (r.estimate, round(r.started - began, -1), r.ended - r.started) for r in grid.records()
    ]
    assert charged == [(True, 0, 2 * HOUR)] * 3


def test_a_surplus_glidein_is_spared_until_its_start_would_have_shown(grid):
    grid.needs = {}
    assert not any(decision.cancel for _ in range(4) for decision in grid.cycle())
    grid.cluster.set(RUNNING, ["3.0"], JobCurrentStartDate=grid.cluster.now - 240)
    grid.cycles(4)
    assert (list(grid.cluster.queue), grid.failures) == (["3.0"], [])
    assert [(r.outcome, r.started) for r in grid.records() if r.ended] == [("cancelled", None)] * 2


@pytest.mark.parametrize("seen_running", [True, False])
@pytest.mark.parametrize(("seconds", "fails"), [(1500, False), (5, True)])
def test_without_a_log_the_gateways_times_tell_failure_from_success(
    grid, seen_running, seconds, fails
):
    began = grid.cluster.now
    if seen_running:
        grid.cluster.set(RUNNING, JobCurrentStartDate=began)
    grid.cycle(wait=800)
    grid.needs = {SMALL: 0 if seen_running else 3}
    grid.cycle(wait=800)
    times = {"RemoteWallClockTime": seconds, "CompletionDate": began + seconds}
    grid.cluster.set(COMPLETED, ["1.0", "2.0", "3.0"], JobCurrentStartDate=began, **times)
    grid.cycle()
    assert ("died early" in grid.problems().get("back_off", "")) == bool(grid.failures) == fails
    charged = [(r.started, r.ended, r.estimate) for r in grid.records()]
    assert charged == [(began, began + seconds, False)] * 3


def test_glideins_that_the_gateway_never_saw_run_back_off_and_are_estimates(grid):
    grid.cycles(30)
    grid.cluster.set(COMPLETED, CompletionDate=grid.cluster.now)
    grid.cycle()
    assert "died early" in grid.problems()["back_off"]
    assert [(r.ended - r.started, r.estimate) for r in grid.records()] == [(900, True)] * 3


def test_a_hold_at_the_gateway_is_removed_and_its_reason_reported(grid):
    grid.cluster.set(HELD, HoldReason=f"no such\npartition {jwt(a=1)}", NumSystemHolds=1)
    grid.cycle()
    assert grid.problems()["on_hold"].endswith("no such partition (a token)")
    grid.cycle()
    assert {"1.0", "2.0", "3.0"} <= grid.cluster.history.keys()
    assert "on hold at its gateway (no such partition" in grid.problems()["back_off"]
    assert not any(record.started for record in grid.records())


@pytest.mark.parametrize(
    ("attributes", "released", "removed"),
    [
        ({}, True, False),
        ({"NumSystemHolds": 3}, True, False),
        ({"NumSystemHolds": 3, "EnteredCurrentStatus": 10**10}, False, False),
        ({"NumSystemHolds": 4}, False, True),
        ({"LastRemoteStatusUpdate": 5}, False, True),
        ({"LastRemoteStatusUpdate": 0}, False, True),  # the gateway has lost it
        ({"HoldReasonCode": 1}, False, False),
        ({"HoldReasonCode": 1, "JobStatusOnRelease": REMOVED}, False, True),
    ],
)
def test_a_hold_is_released_or_removed_but_never_both(attributes, released, removed):
    usual = {"JobUniverse": 9, "Owner": "us", "GlidewayTag": "t", "JobStatus": HELD}
    usual |= {"HoldReasonCode": 0, "NumSystemHolds": 1, "EnteredCurrentStatus": 1000}
    ad = classad2.ClassAd(usual | attributes)
    job = ads.parse_job(ad, "1.0", 2000, ReadRequest("queue", account="us"))
    assert classad2.ExprTree(PERIODIC_RELEASE).eval(ad) is released
    assert job.passage.beyond_retry is removed


def test_glideins_behind_a_gateway_do_not_listen_for_a_request_to_retire(tmp_path):
    adapter = schedulers.create(ClientSettings(scheduler="htcondor"), Runner(1))
    assert adapter.retire_test("tag", Kind(), tmp_path)
    assert adapter.retire_test("tag", Kind(gateway=GATEWAY), tmp_path) is None
