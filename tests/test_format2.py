"""Every release must open the files of format 2. Until it is released, run their make.py again."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from glideway.client.delivery.spool import Spool
from glideway.client.glideins import ledger
from glideway.client.monitoring.tally import Counter
from glideway.common.allocation.standing import Standing
from glideway.common.messages.glideins import Demand, Downtime, Need, Offer, Shape, Sizing
from glideway.common.messages.jobwatch import Request
from glideway.common.messages.statistics import FinishedJob, ImportedQueue, Summary
from glideway.common.messages.usage import UsageQuery
from glideway.common.storage.lock import FolderLock
from glideway.common.storage.usage import UsageTables
from glideway.common.usage import booking, queries
from glideway.server.allocation import downtimes
from glideway.server.auth import tokens
from glideway.server.history import cuts, demand, reader
from glideway.server.jobwatch.watched_jobs import WatchedJobs
from glideway.server.matching.seen_workers import SeenWorkers, Variant
from glideway.server.prediction.by_site import Predictors
from glideway.server.settings import ServerSettings
from glideway.server.statistics.store import StatisticsStore
from glideway.server.statistics.tables import Tables
from glideway.server.storage.store import Store
from glideway.server.storage.tables import allocation, rollups
from tests.support import ROOT
from tests.test_format1 import check_sections
from tests.usage import glidein, work

pytestmark = pytest.mark.sqlite
THEN = 1_800_000_000  # when the files were written
RECORD = glidein(work=[work()], origin=THEN - 7200)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "tests" / "fixtures" / "format2", tmp_path / "state")


@pytest.fixture
def store(folder):
    with closing(Store(folder)) as store:
        yield store


def test_it_opens_with_the_tables_of_a_new_database(store, tmp_path):
    def schema(file):
        with closing(sqlite3.connect(file)) as database:
            return sorted(database.execute("SELECT name, sql FROM sqlite_master"))

    with closing(Store(tmp_path / "new")) as new:
        assert schema(store.file) == schema(new.file)


def test_every_table_of_the_server_has_a_row(store):
    with closing(sqlite3.connect(store.file)) as database:
        tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        assert not [t for (t,) in tables if not database.execute(f"SELECT * FROM {t}").fetchall()]


def test_tokens_sites_and_downtimes(store):
    known = tokens.by_digest(store)
    for name, role in (("cedar", "site"), ("grafana", "reader"), ("operator", "admin")):
        token = known[tokens.digest(f"gw_fixture-{name}")]
        assert (token.name, token.role, token.created) == (name, role, THEN)
    ends = [known[tokens.digest(f"gw_fixture-{name}")].ends for name in ("cedar", "successor")]
    assert ends == [THEN + 3600, None]
    sites = {record.name: record for record in store.sites()}
    assert sites["Zürich"].latest.error == "squeue timed out"
    check_sections(sites["cedar"].latest)
    plan = Downtime(THEN + 3600, THEN + 7200, "new disks", True)
    assert downtimes.load(store) == {"cedar": [plan]}


def test_compressed_reports_and_a_sinks_place(store):
    logged = store.reports_after(0, 10)
    assert [each.report.id for each in logged] == ["r1", "r2", "r3", "r4"]
    check_sections(logged[0].report)
    assert (store.cursor("graphite"), store.count_stored()) == (2, 4)
    assert store.last_period("logstash", "cedar") == THEN - 3600


@pytest.mark.parametrize("days", [1, 30, 365])
def test_roll_ups(store, days):
    past = reader.read(store, "cedar", "main", THEN - days * 86400, THEN, 180)
    ((_, slot),) = past.slots
    jobs = slot.jobs
    assert (jobs.reports, jobs.covered, jobs.first, jobs.submitted) == (3, 360, THEN - 480, 15)
    assert (jobs.min_running, jobs.sum_running, jobs.max_idle, jobs.sum_idle) == (3, 9, 25, 75)
    assert (jobs.min_idle_time, jobs.avg_idle_time, jobs.max_idle_time) == (4, 9.5, 12)
    assert (slot.glideins.max_idle, slot.waits[0], past.begins) == (7, 2, THEN - 480)
    assert [decision.start for _, decision in past.actions] == [3, 3]


def test_the_history_of_the_demand(store):
    assert demand.read(store, 3600, THEN) == (20, {THEN: (40, 3, None, None)})


def test_the_clock_and_the_cuts(store):
    assert "reports of cedar" in cuts.describe(store, THEN)
    with store.transaction() as database:
        assert rollups.clock(database) == (THEN, None)


def test_statistics_predictors_and_watched_jobs(store):
    statistics = StatisticsStore(ServerSettings(), store).statistics
    assert statistics.summaries("bwa") == {"cedar": Summary(2, 30, 30, 600, 600)}
    median, p95 = Predictors(store, {}).by_place["cedar", ""].predict(1, 0, 3600, THEN)
    assert 0 < median < p95
    job, samples = WatchedJobs(86400).load(store, "cedar", "main", "42")
    assert (job.requested, len(samples)) == (Request(4, 2000), 2)


def test_the_predictor_of_the_routers_account(store):
    predictors = Predictors(store, {})
    for_account = predictors.predict(("cedar", ""), 2, 0, 3600, THEN)
    assert for_account != predictors.by_place["cedar", ""].predict(2, 0, 3600, THEN)


def test_added_jobs_their_notes_and_imported_queues(store):
    statistics = StatisticsStore(ServerSettings(), store)
    assert statistics.statistics.imported_queue("pulsar") == ImportedQueue(7, 3, THEN)
    with statistics.editing(store, THEN) as transaction:
        assert transaction.add_jobs([FinishedJob(0, "pulsar", 5, 50, "star")]).repeated == 1
    with store.transaction() as database:
        assert [destination for destination, _ in Tables(database).notes()] == ["pulsar"]


def test_the_demand_the_standings_and_seen_workers(store):
    with store.transaction() as database:
        need = Need(Shape(2, 4000, walltime=3600), 40, 90)
        assert allocation.load_demand(database) == Demand(THEN, [need])
        assert allocation.load_standings(database) == {"cedar": Standing(12, 64, 30)}
    seen = SeenWorkers(store.seen_workers()).of("cedar", Offer("cpu", Sizing(Shape(), Shape()), 1))
    assert seen.variants == [Variant("node1", THEN, False, {"arch": '"X86_64"'})]


def test_usage_does_not_count_a_pruned_record_again(store):
    with store.transaction() as database:
        tables = UsageTables(database)
        booking.add_records(tables, "cedar", [glidein(id="pruned", origin=THEN - 30 * 86400)], THEN)
        (row,) = queries.usage_table(tables, UsageQuery(), THEN).rows
    assert (row.site, row.glideins, row.charged_core_hours) == ("cedar", 2, 4)


def test_the_spool(folder):
    with FolderLock(folder) as lock, closing(Spool(folder, lock, 1 << 20)) as spool:
        ((_, report),), tally = spool.oldest(10), spool.tally()
        servers = ["a server", "a standby"]
        unsent = [spool.unsent_records(server, servers)[0] for server in servers]
    check_sections(report)
    assert (report.id, unsent) == ("r5", [[RECORD], []])
    assert tally.counters == {"": Counter(THEN, 90, 12)}


def test_the_ledger(folder):
    found, shape, tag = ledger.load(folder), Shape(2, 4000, walltime=3600), "glideway.a.b.1"
    assert found.entries == {tag: ledger.Entry("cpu", shape, THEN - 300, 2, True, job_ids=["5"])}
    assert found.bills[tag].runs == {"5": ledger.Run(THEN - 200, 2, node="node1")}
    assert found.charges == {"cpu": {THEN // 86400: ledger.Charge(400, 10)}}
    assert (found.outbox, found.budgets.kind_lists) == ({"g": RECORD}, [["cpu", "gpu"]])
    assert found.kills == {"cpu": {"12.0": ledger.Kills(2, THEN - 50, 3600, 3000, False)}}
    assert (found.serial, found.health[0].cause) == (7, "died early")
