"""What glideins are charged, and what their records say, case by case."""

import dataclasses
import shutil

import pytest
from msgspec.structs import replace

from glideway.client.glidein_settings import Kind
from glideway.client.glideins import ledger, stop
from glideway.client.glideins.accounting.records import record_id
from glideway.client.schedulers.base import PartialHistoryError
from glideway.client.snapshot import Limits, State
from glideway.common.errors import SchedulerError
from glideway.common.messages.usage import Activity, Work
from tests.builders import node
from tests.client.glideins.truth import DAY, WALLTIME, TrueWorld
from tests.client.glideins.world import SMALL

WORKED = "glideway-ending outcome=worked code=0 seconds=1 busy=1"


@pytest.fixture
def forgetful(tmp_path):
    return TrueWorld(tmp_path)


@pytest.fixture
def listing(tmp_path):
    return TrueWorld(tmp_path, keeps=300)


def end(world, job, after, **how):
    world.cluster.wait(after)
    world.cluster.finish(job, **how)


def test_a_record_is_sent_at_the_start_and_at_the_end(listing):
    (job,) = listing.run()
    record = listing.only_record()
    assert (record.id, record.job, record.kind) == (f"{job.label}/{job.id}", job.id, "main")
    assert (record.started, record.ended, record.walltime) == (job.started_at, None, WALLTIME)
    listing.cycle()
    assert listing.saved().outbox == {} and listing.charged() == 120
    end(listing, job, 25, log=WORKED)
    listing.cycles(3)
    ended = replace(record, ended=job.started_at + 145, outcome="worked", node="n1")
    assert listing.only_record() == ended
    assert listing.charged() == 145 and listing.cluster.asked == []


def test_the_schedulers_cause_and_node_come_before_the_logs(listing):
    (job,) = listing.run()
    job.node = "real"
    end(listing, job, 5, cause="preempted", log=WORKED)
    listing.cycle()
    assert (listing.only_record().outcome, listing.only_record().node) == ("preempted", "real")


def test_the_charge_is_for_what_was_allocated_and_is_split_at_midnight(listing):
    cluster = listing.cluster
    cluster.now = 30_000 * DAY - 100
    (job,) = listing.submit()
    job.cpus, job.gpus = 2, 1
    cluster.start()
    listing.cycle()
    job.cpus = 1  # as Slurm shows a job that is completing
    end(listing, job, 10)
    listing.cycle()
    days = {29_999: ledger.Charge(80, 40), 30_000: ledger.Charge(60, 30)}
    assert listing.saved().charges == {"main": days}


@pytest.mark.parametrize("seen_running", [True, False])
def test_whole_nodes_are_charged_though_the_queue_shows_the_request(forgetful, seen_running):
    forgetful.cluster.facts = {
        "nodes": [node()],
        "limits": {"main": Limits(whole_nodes=True)},
        "default_partition": "main",
    }
    (job,) = forgetful.submit()
    job.cpus = 1
    forgetful.cycle()
    forgetful.cluster.start()
    if not seen_running:
        end(forgetful, job, 0)
    forgetful.cycle()
    assert (forgetful.only_record().cpus, forgetful.charged()) == (16, 16 * 60)


@pytest.mark.parametrize("seen", ["running", "waiting", "never"])
def test_a_log_changes_no_charge(tmp_path, seen):
    def charges(log):
        world = TrueWorld(tmp_path / str(len(log or "")))
        (job,) = world.run() if seen == "running" else world.submit()
        if seen == "waiting":
            world.cycle()
        world.cluster.start()
        end(world, job, 20, log=log)
        return [(world.cycle(wait=wait), world.charged())[1] for wait in (40, 500, 500, 500)]

    assert charges(WORKED) == charges(None) == charges("killed") != [0] * 4


def test_an_estimate_is_replaced_when_the_history_catches_up(tmp_path):
    world = TrueWorld(tmp_path, lag=200)
    (job,) = world.run()
    end(world, job, 10, log=WORKED)
    world.cycle(wait=50)
    assert world.only_record().estimate and world.charged() == 120
    shutil.rmtree(tmp_path / "glidein-logs")
    world.cycles(6)
    record = world.only_record()
    assert (record.estimate, record.outcome, world.charged()) == (False, "worked", 70)
    assert world.saved().bills == {}


@pytest.mark.parametrize("fault", [None, SchedulerError("down"), KeyError("a bug")])
def test_the_history_is_asked_for_a_bounded_while(tmp_path, fault):
    world = TrueWorld(tmp_path, lag=1e9)
    world.cluster.history_fault = fault
    for job in world.run(3):
        world.cluster.finish(job)
    world.cycle()
    assert len(world.cluster.asked) == 1
    world.cycles(20)
    assert 3 < len(world.cluster.asked) < 10 and bool(world.saved().bills) == bool(fault)
    for _ in range(5):
        world.cycle(wait=DAY / 5)
    world.cluster.asked = []
    world.cycle()
    assert (world.cluster.asked, world.saved().bills, world.charged()) == ([], {}, 3 * 120)


@pytest.mark.parametrize(("lag", "charged"), [(None, 2 * WALLTIME), (0, 1060 + 1000)])
def test_a_client_that_was_down_for_days(tmp_path, lag, charged):
    world = TrueWorld(tmp_path, lag=lag)
    jobs = world.submit(2)
    world.cluster.start(1)
    world.cycle()
    world.cluster.start()
    world.cluster.wait(1000)
    for job in jobs:
        world.cluster.finish(job)
    world.restart()
    world.cycle(wait=3 * DAY)
    assert world.charged() == charged
    assert [record.estimate for record in world.records.values()] == [lag is None] * 2


def test_glideins_that_the_client_cancels_cost_nothing(forgetful):
    forgetful.needs = {SMALL: 2}
    forgetful.cycle()
    forgetful.needs = {}
    while forgetful.cluster.jobs:
        forgetful.cycle()
    forgetful.factory.observe(forgetful.cluster.read(None))  # and crashes
    forgetful.restart()
    forgetful.cycle(wait=DAY)
    assert forgetful.charged() == 0
    assert [(r.started, r.outcome) for r in forgetful.records.values()] == [(None, "cancelled")] * 2


def test_one_that_starts_as_it_is_cancelled_is_charged(tmp_path):
    world = TrueWorld(tmp_path, lag=0)
    (job,) = world.submit()
    world.cluster.before_cancel = world.cluster.start
    stop.retire_all(world.cluster)
    end(world, job, 30)
    world.cycle()
    assert (world.charged(), world.only_record().job) == (30, job.id)


@pytest.mark.parametrize(("command", "most"), [(stop.remove_all, 460), (stop.retire_all, WALLTIME)])
def test_a_command_counts_though_the_client_runs_only_days_later(forgetful, command, most):
    forgetful.submit(3)
    forgetful.cluster.start(1)
    forgetful.cycle()
    forgetful.cluster.wait(100)
    command(forgetful.cluster)
    forgetful.cycle(wait=3 * DAY)
    assert (forgetful.charged(), len(forgetful.records)) == (most, 3)


def test_a_suspended_glidein_may_outlast_its_walltime(forgetful):
    (job,) = forgetful.run()
    job.state = State.HELD
    forgetful.cycle(wait=2 * WALLTIME)
    end(forgetful, job, 500)
    forgetful.cycle(wait=100)
    assert forgetful.charged() == 60 + 2 * WALLTIME + 600


@pytest.mark.parametrize(("seen_waiting", "charged"), [(True, 120 + 100), (False, 420 + 100)])
def test_a_requeued_glidein_is_charged_for_both_runs(listing, seen_waiting, charged):
    (job,) = listing.run()
    job.state, job.started_at = State.IDLE, 0
    for _ in range(6):
        listing.cycle() if seen_waiting else listing.cluster.wait(60)
    listing.cluster.start()
    listing.cycle()
    end(listing, job, 40)
    listing.cycles(2)
    record = listing.only_record()
    assert (record.ended - record.started, record.estimate) == (charged, True)
    assert listing.charged() == charged


@pytest.mark.parametrize("move", [-30, 2, 30])
def test_a_start_that_the_scheduler_amends(listing, move):
    (job,) = listing.run()
    job.started_at += move
    listing.cycle()
    record = listing.only_record()
    assert (record.started, record.estimate) == (job.started_at, False)
    assert listing.charged() == 120 - move


def test_a_glidein_that_one_reading_misses(forgetful):
    (job,) = forgetful.run()
    forgetful.cluster.jobs = []
    forgetful.cycle()
    forgetful.cluster.jobs = [job]
    forgetful.cycle()
    record = forgetful.only_record()
    assert (record.ended, record.estimate, forgetful.charged()) == (None, False, 180)


def test_a_clock_that_leaps_ahead_and_returns(listing):
    listing.run()
    listing.cluster.now += 400 * DAY
    listing.factory.observe(listing.cluster.read(None))
    listing.cluster.now -= 400 * DAY
    listing.cycle()
    assert listing.charged() == 120 and len(listing.saved().charges["main"]) == 1


@pytest.mark.parametrize("keeps", [0, 300])
def test_a_clock_that_is_set_back_refunds_nothing(tmp_path, keeps):
    world = TrueWorld(tmp_path, keeps=keeps)
    (job,) = world.run()
    end(world, job, -3600)
    world.cycles(3)
    world.cycle(wait=DAY)
    assert (world.charged(), world.only_record().estimate) == (WALLTIME, True)
    assert world.saved().bills == {}


@pytest.mark.parametrize(("lag", "charged"), [(None, 60), (0, 0)])
def test_a_submission_that_never_arrives(tmp_path, lag, charged):
    world = TrueWorld(tmp_path, lag=lag)
    world.cluster.faults = ["timeout before"]
    world.submit()
    world.cycles(2)
    assert (world.charged(), world.records) == (60, {})
    world.cycles(30)
    assert (world.charged(), world.only_record().outcome) == (charged, "lost")
    assert world.saved().bills == {}


@pytest.mark.parametrize(("lag", "charged"), [(0, 0), (None, 60)])
def test_a_waiting_glidein_that_a_whole_history_lacks_never_ran(tmp_path, lag, charged):
    world = TrueWorld(tmp_path, lag=lag)
    (job,) = world.submit()
    world.cycle()
    world.cluster.jobs.remove(job)  # as by qdel, which leaves no record of a waiting job
    world.cycles(20)
    assert (world.charged(), world.saved().bills) == (charged, {})
    assert (world.only_record().started is None) == (charged == 0)


@pytest.mark.parametrize(("keeps", "charged"), [(300, 0), (50, 2 * 60)])
def test_a_cancelled_array_that_shows_as_one_job_is_free_if_no_run_is_missed(
    tmp_path, keeps, charged
):
    def read(ended_since):
        return replace(usual(ended_since), ended_whole_since=cluster.now - keeps)

    world = TrueWorld(tmp_path, keeps=keeps)
    cluster, usual = world.cluster, world.cluster.read
    cluster.read = read
    world.submit(3)
    world.cycle()
    del cluster.jobs[1:]
    cluster.jobs[0].count = 1
    cluster.finish(cluster.jobs[0], "cancelled", cluster.now + 30)
    world.cycle()
    assert (world.charged(), len(world.records)) == (charged, 3)


def test_a_partial_history_gives_times_but_proves_no_absence(tmp_path):
    world = TrueWorld(tmp_path, arrays=False)
    world.cluster.faults = [None, "timeout before"]
    (job,) = world.submit(2)
    world.cluster.start()
    end(world, job, 10)
    world.cluster.history_fault = PartialHistoryError("rotated", world.cluster.past)
    world.cycle(wait=50)
    world.cycles(32)
    assert (world.charged(), world.saved().bills) == (10 + 60, {})


def test_a_submission_that_arrives_late_is_refunded(forgetful):
    forgetful.cluster.faults = ["late"]
    forgetful.submit()
    forgetful.cycles(11)
    assert (forgetful.charged(), forgetful.records) == (0, {})


def test_ids_outlive_the_ledger(listing):
    first, _ = listing.run(2)
    end(listing, first, 10, log=WORKED)
    listing.cycle()
    records, listing.records = listing.records, {}
    (listing.cluster.settings.state_dir / ledger.FILE_NAME).unlink()
    listing.restart()
    listing.cycle()
    assert listing.records == records


def test_a_renamed_kind_keeps_its_glideins_charges(listing):
    listing.run()
    glideins = dataclasses.replace(listing.cluster.settings.glideins, partitions={"other": Kind()})
    listing.restart(glideins=glideins)
    listing.cycle()
    assert list(listing.saved().charges) == ["main"] and listing.charged() == 120


def test_each_task_gets_its_own_log_even_after_a_crash(listing):
    first, second, third = listing.run(3)
    end(listing, third, 1, log=WORKED)
    end(listing, first, 1, log=WORKED.replace("worked", "unclaimed"))
    listing.factory.observe(listing.cluster.read(None))  # it moves the logs
    listing.restart()
    listing.cycle()
    outcomes = {record.job: record.outcome for record in listing.records.values()}
    assert outcomes == {first.id: "unclaimed", second.id: "", third.id: "worked"}


@pytest.mark.parametrize(("file", "says"), [("7.2", "remote.1"), ("task", "7[2]")])
def test_a_log_that_comes_late_is_found_by_its_name_or_its_first_line(listing, file, says):
    job, _ = listing.submit(2)
    job.id = "7[2]"
    listing.cluster.start()
    end(listing, job, 10)
    listing.cycles(2)
    log = listing.factory.logs.folder / f"{job.label}.{file}.log"
    log.write_text(f"glideway-began node=n1 job={says}\n{WORKED}\n")
    listing.cycle()
    assert listing.records[record_id(job.label, job.id)].outcome == "worked"


def test_a_killed_task_has_the_activity_of_its_unfinished_log(listing):
    job, other = listing.run(2)
    end(listing, job, 1, log="glideway-jobs all joined=5 completed,6,16,10,1,ada, end")
    listing.cycle()
    found = {record.job: record.activity for record in listing.records.values()}
    assert found == {job.id: Activity(5, [Work(6, 16, 1, "completed", 1, "ada")]), other.id: None}


def test_a_dry_run_changes_no_file(forgetful, tmp_path):
    job, _ = forgetful.submit(2)
    end(forgetful, job, 10, log=WORKED)
    stop.retire_all(forgetful.cluster)
    (tmp_path / "removals" / "damaged.json").write_text("{")

    def files():
        return {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}

    before = files()
    forgetful.factory.observe(forgetful.cluster.read(None), dry_run=True)
    assert files() == before


def test_a_long_job_id_makes_an_id_that_fits():
    ids = {record_id("glideway.a.b.c", "x" * 200 + last) for last in "12"}
    assert list(map(len, ids)) == [128, 128]
