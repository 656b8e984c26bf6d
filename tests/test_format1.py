"""Every release must open the files of format 1. If this fails, add a migration."""

import shutil
import sqlite3
from contextlib import closing

import msgspec
import pytest

from glideway.client.delivery.spool import Spool
from glideway.client.glideins import ledger
from glideway.client.monitoring.tally import Counter, Tally
from glideway.client.schedulers.local.table import open_table
from glideway.common.errors import ConfigError
from glideway.common.messages.glideins import Downtime, Shape
from glideway.common.messages.job_events import Finished
from glideway.common.messages.jobwatch import Request, Sample
from glideway.common.messages.report import Report, Resources
from glideway.common.messages.statistics import ImportedQueue, Summary
from glideway.common.messages.usage import UsageQuery
from glideway.common.storage.lock import FolderLock
from glideway.common.storage.usage import UsageTables
from glideway.common.usage import booking, queries
from glideway.server.allocation import downtimes
from glideway.server.auth import tokens
from glideway.server.jobwatch.watched_jobs import WatchedJobs
from glideway.server.prediction.by_site import Predictors
from glideway.server.settings import ServerSettings
from glideway.server.statistics.store import StatisticsStore
from glideway.server.statistics.tables import Tables
from glideway.server.storage.store import Store
from tests.builders import job
from tests.client.glideins.world import World
from tests.support import ROOT, free_port, glideway, glideway_json
from tests.usage import glidein

THEN = 1_790_000_000  # when the files were written; nothing here prunes by today's date


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "tests" / "fixtures" / "format1", tmp_path / "state")


@pytest.fixture
def store(folder):
    with closing(Store(folder)) as store:
        yield store


def check_sections(report):
    for section in (report.total, report.partitions["main"]):
        jobs = section.jobs
        assert (jobs.running, jobs.idle, jobs.held, jobs.submitted_total) == (3, 25, 2, 90)
        assert (jobs.avg_idle_time, jobs.requested.running) == (9.5, Resources(6, 24_000, 3))
        assert (section.glideins.useful_share, section.capacity.cpus.free) == (0.75, 10)


def test_tokens_sites_and_downtimes(store):
    known = tokens.by_digest(store)
    for name, role in (("cedar", "site"), ("grafana", "reader"), ("operator", "admin")):
        assert known[tokens.digest(f"gw_fixture-{name}")] == tokens.Token(name, role, THEN)
    sites = {record.name: record for record in store.sites()}
    assert sites["Zürich"].latest.error == "squeue timed out"
    cedar = sites["cedar"]
    check_sections(cedar.latest)
    assert (cedar.latest.id, cedar.partitions_seen) == ("r3", {"main": THEN})
    assert [offer.kind for offer in cedar.latest.supply.offers] == ["cpu", "gpu"]
    assert [failure.kind for failure in cedar.failures] == ["gpu"] * 3
    assert downtimes.load(store) == {"cedar": [Downtime(THEN + 3600, THEN + 7200, "new disks")]}


def test_history_and_a_sinks_backlog(store):
    history = [msgspec.json.decode(raw, type=Report) for raw in store.history("cedar", 0, 10)]
    assert [(r.id, THEN - r.time) for r in history] == [("r1", 480), ("r2", 360), ("r3", 240)]
    check_sections(history[0])
    assert (history[0].finished, history[0].starts[0].wait) == ([Finished(30, 600, "bwa")], 30)
    backlog = store.reports_after(store.cursor("graphite"), 10)
    assert [(each.site, each.report.id) for each in backlog] == [("cedar", "r3"), ("Zürich", "r4")]


def test_statistics(store):
    statistics = StatisticsStore(ServerSettings(), store).statistics
    assert statistics.summaries("bwa") == {"cedar": Summary(2, 30, 30, 600, 600)}
    assert statistics.summaries("star") == {"rome": Summary(7, 20, 28, 20, 28)}
    assert statistics.queues == {"rome": ImportedQueue(5, 6, THEN)}
    with store.transaction() as database:
        tables = Tables(database)
        assert (tables.notes(), tables.is_new_job(1234)) == ([("rome", "a note")], False)
        assert ("cedar", "bwa") in tables.keys_before(THEN // 86400 + 1, 10)
        tables.drop_before(("cedar", "bwa"), 0)  # sums its days anew
        assert tables.all_tools("cedar").run_time.max == 600
        assert tables.summary(("cedar", "bwa")).count == 2


def test_the_database_takes_records_of_glideins(store):
    with store.lasting_transaction() as database:
        running = glidein(hours=None, origin=THEN)
        booking.add_records(UsageTables(database), "cedar", [running], THEN)
        (row,) = queries.usage_table(UsageTables(database), UsageQuery(), THEN + 3600).rows
    assert (row.site, row.glideins, row.charged_core_hours) == ("cedar", 1, 2)


def test_a_predictor(store):
    median, p95 = Predictors(store, {}).by_place["cedar", ""].predict(1, 0, 3600, THEN)
    assert 0 < median < p95


def test_a_watched_job(store):
    job, samples = WatchedJobs(86400).load(store, "cedar", "main", "42")
    assert (job.nodes, job.requested, job.last) == (1, Request(4, 2000), THEN - 240)
    assert samples == [Sample(THEN - 300, 60, 1.5, 900), Sample(THEN - 240, 60, 2, 1000)]


def test_the_spool(folder):
    with FolderLock(folder) as lock, closing(Spool(folder, lock, 1 << 20)) as spool:
        with pytest.raises(ConfigError, match="site `cedar`"):
            spool.claim("fir")
        tally, reports = spool.tally(), [report for _, report in spool.oldest(10)]
    assert [(each.id, each.time) for each in reports] == [("r4", THEN - 120), ("r5", THEN)]
    check_sections(reports[0])
    assert reports[1].finished == [Finished(30, 600, "bwa")]
    counters = {"": Counter(THEN, 90, 12), "main": Counter(THEN, 80, 11)}
    gone = {"100": THEN - 60}
    assert tally == Tally(THEN, {"101"}, gone, counters, "slurm", {"start 100"}, THEN - 800)


def test_the_ledger(folder):
    found, shape = ledger.load(folder), Shape(2, 4000, walltime=3600)
    assert found.entries == {
        "glideway.a.b.1": ledger.Entry("cpu", shape, THEN - 300, 2, True, started=[THEN - 200]),
        "glideway.a.b.2": ledger.Entry("cpu", shape, THEN, 4),
    }
    assert found.health == [
        ledger.BackoffState("gpu", shape, THEN - 900, "died early", failures=3, resume_at=THEN + 60)
    ]
    assert found.refusals == {"gpu": (THEN + 600, "over quota")}
    assert found.start_delays == {"cpu": [(THEN - 200, 100)]}
    assert (found.serial, found.busy_seconds, found.spent_seconds) == (7, 300, 400)


@pytest.mark.parametrize("still_runs", [True, False])
def test_the_ledgers_running_glidein_is_charged(folder, still_runs):
    world, ours = World(folder), {"own": True, "cpus": 2, "label": "glideway.a.b.1"}
    running = job("running", id="5", started_at=THEN - 200, **ours)
    waiting = [job(count=2, **ours), job(count=4, **ours | {"label": "glideway.a.b.2"})]
    world.cluster.now, world.cluster.jobs = THEN, waiting + [running] * still_runs
    world.cycle()
    found = ledger.load(folder)
    assert found.charges == {"cpu": {THEN // 86400: ledger.Charge(2 * 260)}}
    (record,) = found.outbox.values()
    assert (record.kind, record.started, record.estimate) == ("cpu", THEN - 200, not still_runs)


def test_the_local_queue(folder):
    with open_table(folder) as table:
        node, jobs = table.node(), table.jobs(ended_since=0)
        spec = table.spec(table.first_in_line())
    assert node == Resources(4, 8000, 1)
    assert [job.state for job in jobs] == ["ended", "running", "idle", "held"]
    assert (jobs[0].outcome, jobs[0].exit_code, jobs[0].ended_at) == ("exited", 3, THEN + 61)
    assert (list(spec.command), spec.name, spec.walltime) == (["sleep", "60"], "nap", 90)
    assert spec.resources == Resources(1, 500)


def test_what_was_kept_among_the_cursors_moves_to_its_own_table(folder):
    rows = [("/ready", 5), ("logstash/cedar", 3600), ("opensearch/a/b", 7200)]
    with closing(sqlite3.connect(folder / "server.db")) as database, database:
        cursors = database.execute("SELECT * FROM cursors").fetchall()
        database.executemany("INSERT INTO cursors VALUES (?, ?)", rows)
    with closing(Store(folder)) as store, store.transaction() as database:
        assert database.execute("SELECT * FROM cursors").fetchall() == cursors != []
        assert store.last_period("logstash", "cedar") == 3600
        assert store.last_period("opensearch", "a/b") == 7200
        assert store.last_period("opensearch", "cedar") == 0


def test_commands_leave_the_format_for_a_server_that_may_still_be_the_old_one(folder):
    def stored_format():
        with closing(sqlite3.connect(folder / "server.db")) as database:
            return database.execute("PRAGMA user_version").fetchone()[0]

    flags = ["--state-dir", folder]
    glideway("token", "add", "oak", *flags)
    glideway("token", "revoke", "grafana", *flags)
    listed = glideway_json("token", "list", *flags)
    assert [token["name"] for token in listed] == ["cedar", "oak", "operator"]
    findings = glideway_json("doctor", "server", "--listen", f"127.0.0.1:{free_port()}", *flags)
    assert {"check": "database", "result": "ok", "detail": "2 sites, 3 tokens"} in findings
    glideway("backup", folder / "backup.db", *flags)
    assert stored_format() == 1
    Store(folder).close()
    assert stored_format() == 2
