"""Caps, budgets, orders and records, while a client's sites come, go and break."""

import asyncio
import json
import shutil
import time
from collections import Counter

import pytest
from msgspec.structs import replace

from glideway.client.delivery.record_sender import RecordSender
from glideway.client.glideins.accounting import bookkeeper
from glideway.client.glideins.cancellations import GATEWAY_LAG
from glideway.client.glideins.cycle import AllocationSource
from glideway.client.glideins.factory import Factory
from glideway.client.glideins.ledger import Entry
from glideway.client.sites.split import load_sites
from glideway.client.snapshot import Job, Passage, State
from glideway.common.allocation.tags import tag_prefix
from glideway.common.errors import SchedulerError, StateError
from glideway.common.messages.glideins import Shape

BUDGET = "max_total = 2\nbudget = { core_hours = 1000 }"


def own(site):
    return f'site = "{site}"\ntoken_file = "tokens/{site}.token"'


@pytest.fixture
def factory(factory, monkeypatch):
    monkeypatch.setattr(bookkeeper, "LAG", 0)  # no log is waited for
    factory.add_tokens("old", "new")
    factory.set_demand(100)
    return factory


def run_two(factory, schedd, kinds, site="old", **settings):
    factory.write(kinds, **settings)
    factory.cycle_until(lambda: schedd.counts(site) == (2,))
    schedd.start(schedd.jobs)
    factory.cycle()


def codes(factory, site):
    return [each.code for each in factory.statuses()[site].problems]


def settle(factory, code=0):
    """Runs enough cycles for a site to get what the server would grant it."""
    for _ in range(3):
        factory.cycle(code)


def test_other_pilots_count_without_a_site_of_the_client_s_own(factory, schedd):
    for _ in range(2):
        schedd.add(label="pilot-1", own=True)
    factory.write({"k": "new"}, glideins='max_total = 3\nother_pilots = ["pilot-*"]')
    factory.cycle_until(lambda: schedd.of("new"))
    assert len(schedd.jobs) == 3


def test_a_site_counts_before_it_has_observed_the_queue(factory, schedd, monkeypatch):
    run_two(factory, schedd, {"o": "old"})
    shutil.rmtree(factory.folder / "state")
    factory.write({"o": "old", "n": "new"}, glideins="max_total = 3")
    observe = Factory.observe

    def fail_at_old(self, snapshot, **options):
        if snapshot.jobs and snapshot.jobs[0].label.startswith(tag_prefix("old")):
            raise StateError("the disk is full")
        observe(self, snapshot, **options)

    monkeypatch.setattr(Factory, "observe", fail_at_old)
    assert "2 of this" not in factory("client", "--dry-run", "--site=new")
    factory.cycle_until(lambda: schedd.of("new"))
    assert schedd.counts("old", "new") == (2, 1)


def test_the_glideins_of_a_renamed_own_site_count(factory, schedd):
    run_two(factory, schedd, {"o": None}, top=own("old"))
    factory.add_tokens("home")
    factory.write({"o": None, "n": "new"}, top=own("home"), glideins="max_total = 3")
    settle(factory, code=1)  # the spool is still that of `old`
    assert schedd.counts("old", "new") == (2, 1)


@pytest.mark.parametrize("is_damaged", [True, False], ids=["damaged", "lost"])
@pytest.mark.parametrize("each", ["max_total = 2", BUDGET], ids=["cap", "budget"])
def test_a_kind_that_leaves_a_site_without_a_ledger(factory, schedd, each, is_damaged):
    run_two(factory, schedd, {"k": "old"}, each=each)
    file = factory.folder / "state/sites/old/ledger.json"
    file.write_text("{") if is_damaged else file.unlink()
    factory.write({"k": "new"}, each=each)
    settle(factory, code=int(is_damaged))
    assert schedd.counts("old", "new") == (2, 0)
    assert ("budget_unknown" in codes(factory, "new")) == (each == BUDGET)


def test_a_failed_reading_changes_nothing(factory, schedd):
    run_two(factory, schedd, {"o": "old"})
    factory.write({"o": "old", "n": "new"}, glideins="max_total = 3")

    def fail(_):
        raise SchedulerError("the schedd is down")

    schedd.read = fail
    assert "2 of 2 sites failed" in factory.cycle(code=1)
    assert schedd.counts("old", "new") == (2, 0)
    del schedd.read
    factory.cycle_until(lambda: schedd.of("new"))
    assert schedd.counts("old", "new") == (2, 1)


def test_a_lowered_cap_of_the_client_cancels_at_gateways(factory, schedd, monkeypatch):
    """The surplus must stay with one site, or none of them waits out the gateway's lag."""
    kinds = {"o": "old", "n": "new"}
    factory.write(kinds)
    factory.cycle_until(lambda: len(schedd.jobs) == 4)
    factory.write(kinds, glideins="max_total = 3")
    obtain = AllocationSource.obtain

    def cycle(first, heard_at):
        decided = asyncio.Event()

        async def in_order(self, supply, **options):
            if self._site != first:
                await decided.wait()
            allocation = await obtain(self, supply, **options)
            decided.set()
            return allocation

        monkeypatch.setattr(AllocationSource, "obtain", in_order)
        for job in schedd.jobs:
            job.passage = Passage("ce", heard_at)
        factory.cycle()
        return schedd.counts("old", "new")

    assert cycle("old", time.time()) == cycle("new", time.time()) == (2, 2)
    assert cycle("new", time.time() + GATEWAY_LAG) == (1, 2)


def test_hours_must_be_entered_after_each_move(factory, schedd):
    for site in "old", "new", "old", "new":
        factory.write({"k": site}, each=BUDGET)
        if schedd.jobs:
            schedd.remove(schedd.jobs)
            settle(factory)
            assert not schedd.jobs
            assert "budget_unknown" in codes(factory, site)
        factory("budget", "--kind=k", "--spent-core-hours=3")
        factory.cycle_until(lambda site=site: schedd.counts(site) == (2,))
        schedd.start(schedd.jobs)
        factory.cycle()


def test_entered_hours_are_not_lost_by_renaming_a_site_that_ran_nothing(factory, schedd):
    def write(site):
        factory.write({"k": site}, glideins=f"sites.{site}.budget.core_hours = 1000")

    write("old")
    factory("budget", "--site=old", "--spent-core-hours=1000")
    factory.cycle()
    write("new")
    settle(factory)
    assert not schedd.jobs


def test_a_site_keeps_its_name_and_becomes_the_client_s_own(factory, schedd):
    run_two(factory, schedd, {"k": "old"}, each=BUDGET)
    factory.write({"k": None}, top=own("old"), each=BUDGET)
    schedd.remove(schedd.jobs[:1])
    settle(factory)
    assert factory.statuses()["old"].total.glideins.running == len(schedd.jobs) == 1


def test_the_client_s_own_site_becomes_a_gateway_site_and_is_removed(factory, schedd):
    run_two(factory, schedd, {"k": None}, top=own("old"))
    factory.write({"k": "old"})
    settle(factory)
    assert factory.statuses()["old"].total.glideins.running == len(schedd.jobs) == 2
    schedd.remove(schedd.jobs)
    factory.write({"k": "new"})
    factory.cycle_until(lambda: "old: " not in factory("doctor", "--json"))
    assert schedd.counts("old", "new") == (0, 2)


def test_a_removed_site_stays_until_the_server_has_its_records(factory, schedd, monkeypatch):
    def on_server():
        rows = json.loads(factory.admin("usage", "--json"))["rows"]
        return [row["site"] for row in rows]

    async def send_nothing(_):
        return False

    with monkeypatch.context() as patch:
        patch.setattr(RecordSender, "send_batch", send_nothing)
        run_two(factory, schedd, {"o": "old"})
        factory.write({"n": "new"})
        schedd.remove(schedd.of("old"))
        settle(factory)
        assert not on_server()
    factory.cycle()
    assert on_server() == ["old"]
    factory.cycle()
    assert "has left" in factory("doctor", "--json", "--site=old")
    assert "It has dropped old" in factory("resend")
    assert "has left" in factory("doctor", "--json", "--site=old")
    assert "SIGHUP" in factory("resend", "--site=old")
    assert "has yet to leave" in factory("doctor", "--json", "--site=old")
    factory.cycle()
    assert not (factory.folder / "state/sites/old/resend").exists()


def test_an_added_site_is_stopped_even_if_a_command_has_made_its_folder(factory, schedd):
    factory.write({"o": "old"})
    factory("stop")
    factory.add_tokens("resumed")
    factory.write({"o": "old", "n": "new", "r": "resumed"}, each=BUDGET)
    factory("budget", "--kind=n", "--spent-core-hours=3")
    factory("resume", "--site=resumed")
    factory.cycle_until(lambda: schedd.jobs)
    assert "stopped" in codes(factory, "new")
    assert schedd.counts("old", "new", "resumed") == (0, 0, 2)


def test_a_site_that_comes_back_has_no_other_count_its_jobs_again(factory, schedd, monkeypatch):
    factory.write({"o": "old"}, top=own("new"))
    now, read = time.time(), schedd.read
    with monkeypatch.context() as patch:
        patch.setattr(schedd, "read", lambda since: replace(read(since), time=now - 3000))
        factory.cycle()
    (file := factory.folder / "state/sites/old/ledger.json").write_text("{")
    factory.cycle(code=1)
    file.unlink()
    ended = Job(id="0", state=State.ENDED, partitions=(), submitted_at=now - 2000)
    ended.ended_at = now - 1500
    schedd.read = lambda since: replace(read(since), jobs=[ended] * ((since or now) < now - 1500))
    factory.cycle()
    assert not factory.statuses()["new"].total.jobs.submitted_total


def test_stop_names_a_gateway_that_the_settings_no_longer_have(factory, schedd):
    run_two(factory, schedd, {"k": "old"})
    for job in schedd.jobs:
        job.passage = Passage("ce", silent_since=1)
    schedd.remove = lambda jobs: None
    factory.config.write_text(factory.config.read_text().partition("[glideins]")[0])
    assert "the gateway ce has not confirmed the end of 2" in factory("stop", "--site=old")


def test_commands_on_a_site_that_is_leaving_or_broken(factory, schedd, monkeypatch):
    run_two(factory, schedd, {"o": "old"})
    factory.add_tokens("broken")
    factory.write({"n": "new", "b": "broken"}, each=BUDGET)
    found = {each["check"]: each for each in json.loads(factory("doctor", "--json"))}
    assert "old: kind o" not in found  # its gateway's token is no longer known
    assert "keep its token" in found["old: site"]["detail"]
    assert "takes no --site" in factory("client", "--once", "--site=typo", code=1)
    refusal = factory("budget", "--site=new", "--spent-core-hours=1", code=1)
    assert "[glideins.sites.new.budget]" in refusal
    factory.cycle()
    (factory.folder / "state/sites/broken/ledger.json").write_text("{")
    for command, of_others in (
        (["budget"], "new:\nthe budget of n"),
        (["budget", "--json"], '"site": "new"'),
        (["client", "--dry-run"], "# ======== new"),
        (["doctor", "--json"], "new: budget"),
    ):
        output = factory(*command, code=1)
        assert of_others in output
        assert "ledger.json is damaged" in output
    for command in "retire", "stop", "resume", "resend", "snapshot":
        factory(command)
        factory(command, "--site=broken")
        assert "no site named 'typo'" in factory(command, "--site=typo", code=1)
    assert not schedd.jobs


def test_a_dry_run_says_that_a_site_has_no_kinds(factory):
    factory.write({"o": "old"}, top=own("new"))
    assert "new has no kinds" in factory("client", "--dry-run", "--site=new", code=1)


def test_a_site_that_never_had_a_token_can_be_removed(factory):
    factory.write({"o": "old", "t": "typo"})
    factory.cycle(code=1)
    factory.write({"o": "old"})
    factory.cycle(code=1)  # its last report
    factory.cycle()


def test_other_sites_do_not_look_at_each_glidein_of_a_renamed_site(factory):
    factory.write({"k": "new"})
    shared, shape = load_sites(factory.config, {})[0].shared, Shape(1, 2000)
    entries = {str(n): Entry("k", shape, 0, waiting=1, started=[1, 1]) for n in range(100)}
    shared.note("old", Counter(), entries, observed=True)
    ((kinds, batch),) = shared.neighbours("new").moved
    assert (kinds, batch.shape, batch.total, batch.idle) == (["k"], shape, 300, 100)
