import msgspec
import pytest

from glideway.client.delivery.size_limit import enforce_limits
from glideway.client.monitoring.account import summarize_account
from glideway.client.reader import Reader
from glideway.client.settings import ClientSettings
from glideway.common.messages.account import (
    MAX_ACCOUNT_EVENTS,
    AccountJobs,
    AccountStart,
    Arrival,
)
from tests.builders import NOW, job, report, snapshot


def ours(state="idle", **fields):
    return job(state, user="galaxy", **fields)


def reports_of(tmp_path, *readings, **settings):
    reader = Reader(ClientSettings(site="s", scheduler="local", state_dir=tmp_path, **settings))
    tally = None
    for reading in readings:
        reader.scheduler.read = lambda _, reading=reading: reading
        made, tally, _ = reader.next_report(tally)
        yield made


def test_only_the_accounts_jobs_count_and_each_in_its_partitions():
    old = ours(partitions="ab", cpus=2, count=3, submitted_at=NOW - 900, eligible_at=NOW - 500)
    new = ours("running", partitions="a", walltime=600, submitted_at=NOW - 40, started_at=NOW - 10)
    unlimited = ours("running", partitions="a", cpus=4, started_at=NOW - 999)
    held = ours("held", partitions="b")
    other = job("running", partitions="c", user="ann", started_at=NOW)
    arrived = {new.id, held.id, other.id}
    account = summarize_account(
        snapshot(old, new, unlimited, held, other), "galaxy", arrived, [new, other]
    )
    assert account.total == AccountJobs(
        idle=3,
        idle_cpus=6,
        max_idle_time=500,
        running=2,
        running_cpus=5,
        avg_time_left=590,
        arrivals=[Arrival(NOW - 40, 1, 0, 600, ago=40)],
        starts=[AccountStart("a", 1, 0, 600, wait=30, ago=10, submitted_at=NOW - 40)],
    )
    assert account.jobs_in("") == account.jobs_in("a") == account.total
    assert account.jobs_in("b") == AccountJobs(idle=3, idle_cpus=6, max_idle_time=500)
    assert account.jobs_in("c") == AccountJobs()


def test_many_and_absurd_jobs_make_a_valid_report_that_counts_them_all():
    jobs = [
        ours("running", cpus=10**30, walltime=10**30, submitted_at=NOW - age, started_at=NOW)
        for age in range(1000)
    ]
    made = report(account=summarize_account(snapshot(*jobs), "galaxy", {j.id for j in jobs}, jobs))
    enforce_limits(made)
    for events in made.account.total.arrivals, made.account.total.starts:
        assert (len(events), sum(each.count for each in events)) == (MAX_ACCOUNT_EVENTS, 1000)


def test_an_arrival_and_a_start_are_each_reported_once_and_without_a_name(tmp_path):
    waiting = ours(id="7", submitted_at=NOW + 30)
    running = ours("running", id="7", submitted_at=NOW + 30, started_at=NOW + 100)
    queues = [], [waiting], [running], [running]
    readings = (snapshot(*jobs, time=NOW + 60 * at) for at, jobs in enumerate(queues))
    _, *reports = reports_of(tmp_path, *readings, router_account="galaxy")
    totals = [each.account.total for each in reports]
    assert [(len(each.arrivals), len(each.starts)) for each in totals] == [(1, 0), (0, 1), (0, 0)]
    assert totals[0].arrivals[0].submitted_at == totals[1].starts[0].submitted_at
    assert b"galaxy" not in msgspec.json.encode(reports)


def test_without_the_setting_a_report_has_no_such_field(tmp_path):
    reports = list(reports_of(tmp_path, snapshot(ours()), snapshot(ours())))
    assert b"account" not in msgspec.json.encode(reports)


@pytest.mark.parametrize(
    ("seen", "settings", "cause"),
    [(ours(), {"own_jobs_only": True}, "are hidden"), (job(), {}, "whose the jobs are")],
)
def test_jobs_that_cannot_be_told_apart_are_unknown_and_not_zero(seen, settings, cause, tmp_path):
    readings = snapshot(seen), snapshot(seen)
    _, last = reports_of(tmp_path, *readings, router_account="galaxy", **settings)
    assert not last.account
    assert any(cause in note for note in last.notes)
