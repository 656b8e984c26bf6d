"""The tables and the arithmetic of accounting, on an SQLite database in memory."""

import sqlite3
from collections import Counter, defaultdict
from datetime import UTC, datetime
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import asdict, replace

from glideway.common.errors import ConfigError
from glideway.common.messages.usage import Activity, RecordsQuery, UsageQuery, Work
from glideway.common.storage.usage import USAGE_TABLES, UsageTables
from glideway.common.usage import booking, queries
from glideway.server.usage.totals import Totals
from tests.usage import DAY, HOUR, MIDNIGHT, glidein, work

KEYS = ("site", "kind", "group", "user", "day", "month")
LATER = MIDNIGHT + 10 * DAY


class Book:
    def __init__(self):
        self.database = sqlite3.connect(":memory:")
        self.database.executescript(USAGE_TABLES)
        self.tables = UsageTables(self.database)

    def add(self, *records, site="cedar", now=LATER, offset=0):
        return booking.add_records(self.tables, site, records, now, offset)

    def prune(self, ended_before=1e10):
        while booking.prune(self.tables, ended_before, 0):
            pass

    def table(self, *by, now=LATER, silent=(), **query):
        return queries.usage_table(self.tables, UsageQuery(by=list(by), **query), now, silent)

    def charged(self, *by, **query):
        return [row.charged_core_hours for row in self.table(*by, **query).rows]

    def row(self, **query):
        (row,) = self.table(**query).rows
        return row

    def count(self, table):
        return self.database.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


@pytest.fixture
def book():
    return Book()


def flat(rows, by=()):
    """Each figure that is not 0, by its name and these keys of its row."""
    figures = Counter()
    for row in rows:
        for name, value in asdict(row).items():
            if name not in KEYS and value:
                figures[(*(getattr(row, key) for key in by), name)] += value
    return dict(figures)


def assert_close(found, expected, within=1e-6):
    for key in found.keys() | expected.keys():
        assert found.get(key, 0) == pytest.approx(expected.get(key, 0), abs=within), key


owners = st.sampled_from([("ice", "ann"), ("ice", "bo"), ("", "cy"), ("", "")])
fates = st.sampled_from(["completed", "killed", "outlasted"])
groupings = st.lists(st.sampled_from(KEYS), unique=True, min_size=1, max_size=3)
times = st.one_of(st.floats(0, 5 * DAY), st.integers(0, 10).map(lambda n: n * DAY / 2))


@st.composite
def honest(draw):
    """A glidein whose times are whole hours, and whose jobs each hold a core of their own."""
    start, hours = draw(st.integers(0, 50)), draw(st.integers(0, 40))
    cpus, joined = draw(st.integers(1, 3)), draw(st.integers(0, hours))
    jobs = []
    for _ in range(cpus):
        for first, last in pairwise(sorted(draw(st.sets(st.integers(joined, hours), max_size=3)))):
            group, user = draw(owners)
            jobs.append(work(first, last, 1, draw(fates), user, group, draw(st.integers(1, 3))))
    state = draw(st.sampled_from(["logged", "logged", "no log", "estimate", "running"]))
    return glidein(
        start=start,
        hours=None if state == "running" else hours,
        kind=draw(st.sampled_from(["cpu", "gpu"])),
        cpus=cpus,
        gpus=draw(st.integers(0, 2)),
        walltime=hours * HOUR,
        estimate=state == "estimate",
        activity=Activity(joined * HOUR, jobs) if state in ("logged", "estimate") else None,
    )


@st.composite
def forged(draw):
    """A glidein with any times, whose log claims anything."""
    cores = st.floats(0, 3) | st.floats(0, 1e9)
    claims = st.tuples(times, times, cores, fates, st.integers(0, 2**53), owners)
    jobs = [Work(*rest, *owner[::-1]) for *rest, owner in draw(st.lists(claims, max_size=5))]
    return replace(
        draw(honest()),
        started=(started := MIDNIGHT + draw(times) / 2),
        ended=started + draw(times) / 2,
        activity=Activity(draw(st.none() | times), jobs),
    )


@st.composite
def batches(draw, glideins):
    pairs = draw(st.lists(st.tuples(st.sampled_from(["cedar", "fir"]), glideins), max_size=5))
    return [(site, replace(record, id=str(n))) for n, (site, record) in enumerate(pairs)]


def booked(batch, now=LATER):
    book = Book()
    for site, record in batch:
        book.add(record, site=site, now=now)
    return book


def counted_by_the_hour(batch, by, since, until, now):
    """The oracle: visits each hour of each glidein."""
    figures = defaultdict(float)
    for site, record in batch:
        end = min(now, record.started + record.walltime) if record.ended is None else record.ended
        guessed = record.estimate or (record.ended is None and now > end)
        jobs = record.activity.work if record.activity else []
        for hour in range(since, until, HOUR):
            age, date = hour - record.started, datetime.fromtimestamp(hour, UTC)
            found = [("", "", "glideins", age == 0)]
            for job in jobs:
                fate = "completed" if job.fate == "completed" else "killed"
                found.append((job.group, job.user, f"{fate}_jobs", job.jobs * (job.end == age)))
            running = [job for job in jobs if job.start <= age < job.end]
            for core in range(record.cpus if record.started <= hour < end else 0):
                job = running[core] if core < len(running) else None
                if job:
                    uses = ["busy", "completed" if job.fate == "completed" else "killed"]
                elif record.activity:
                    uses = ["starting" if age < record.activity.joined else "idle"]
                else:
                    uses = ["unknown"]
                owner = (job.group, job.user) if job else ("", "")
                uses += ["charged", *["estimated"] * guessed]
                found += [(*owner, f"{use}_core_hours", 1) for use in uses]
                found.append((*owner, "charged_gpu_hours", record.gpus / record.cpus))
            for group, user, name, amount in found:
                values = site, record.kind, group, user, f"{date:%Y-%m-%d}", f"{date:%Y-%m}"
                figures[(*(values[KEYS.index(key)] for key in by), name)] += amount
    return figures


@settings(max_examples=40)
@given(batches(honest()), groupings, st.lists(st.integers(0, 96), min_size=2, max_size=2))
def test_sums_equal_a_count_by_the_hour(batch, by, edges):
    since, until = (MIDNIGHT + hours * HOUR for hours in sorted(edges))
    now = MIDNIGHT + 67 * HOUR
    table = booked(batch, now).table(*by, since=since, until=until, now=now)
    assert_close(flat(table.rows, by), counted_by_the_hour(batch, by, since, until, now), 1e-5)
    assert table.notes == []


@settings(max_examples=40)
@given(batches(honest() | forged()), groupings, st.lists(times, max_size=3), times)
def test_any_split_and_any_grouping_sum_to_the_whole_also_after_pruning(batch, by, cuts, horizon):
    book = Book()
    for site, record in batch:  # each arrives when it ends, so that only some are pruned
        book.add(record, site=site, now=record.ended or record.started)
    whole = book.table(*by).rows
    assert_close(flat(whole), flat(book.table().rows))
    for _ in ("with all records", "without some"):
        edges = [0, *sorted(MIDNIGHT + cut for cut in cuts), LATER]
        parts = [row for a, b in pairwise(edges) for row in book.table(*by, since=a, until=b).rows]
        assert_close(flat(parts, by), flat(whole, by), 1e-5)
        book.prune(MIDNIGHT + horizon)


@settings(max_examples=40)
@given(forged(), times, times)
def test_a_forged_log_changes_no_charge_and_breaks_no_identity(record, since, length):
    period = {"since": MIDNIGHT + since / 2, "until": MIDNIGHT + since / 2 + length / 4}
    book, plain = booked([("a", record)]), booked([("a", replace(record, activity=None))])
    found, expected = flat(book.table(**period).rows), flat(plain.table(**period).rows)
    for name in ("glideins", "charged_core_hours", "charged_gpu_hours"):
        assert found.get((name,)) == expected.get((name,))
    for row in book.table("user", "day", **period).rows:
        parts = row.starting_core_hours + row.idle_core_hours + row.unknown_core_hours
        assert row.charged_core_hours == pytest.approx(parts + row.busy_core_hours, abs=1e-5)
        assert row.busy_core_hours == pytest.approx(
            row.completed_core_hours + row.killed_core_hours, abs=1e-5
        )


@settings(max_examples=40)
@given(batches(honest()), st.randoms(use_true_random=False))
def test_order_and_repetition_do_not_matter(batch, seeded):
    versions = list(batch)
    for site, record in batch:
        if record.ended is not None:
            versions.append((site, replace(record, ended=None, activity=None)))
            versions.append((site, replace(record, activity=None)))
            if not record.estimate:
                versions.append((site, replace(record, ended=record.ended + DAY, estimate=True)))
    versions += seeded.choices(versions, k=len(versions))
    seeded.shuffle(versions)
    now, book = MIDNIGHT + 67 * HOUR, Book()
    totals = Totals(book.tables)
    for site, record in versions:
        totals.update(book.add(record, site=site, now=now))
    totals.update(booking.close_overdue(book.tables, now + 10 * HOUR))
    assert book.table(*KEYS) == booked(batch, now).table(*KEYS)
    for kept in (totals, Totals(book.tables)):
        rows = [row for site in kept.sites() for row in kept.of_site(site, LATER)]
        assert_close(flat(rows, KEYS[:2]), flat(book.table("kind").rows, KEYS[:2]))


def test_averages_that_overlap_lose_no_hours(book):
    # Ann's jobs ran in the first and the last hour, and the log gives their average.
    book.add(glidein(hours=10, cpus=1, work=[work(0, 10, 0.2), work(1, 9, 1, user="bo")]))
    assert [(r.user, r.busy_core_hours) for r in book.table("user").rows] == [
        ("", 0),
        ("ann", 2),
        ("bo", 8),
    ]
    middle = book.row(since=MIDNIGHT + 4 * HOUR, until=MIDNIGHT + 6 * HOUR)
    assert middle.busy_core_hours == pytest.approx(2)


def test_a_running_glidein_counts_up_to_now_and_never_past_its_walltime(book):
    book.add(glidein(hours=None, walltime=10 * HOUR), now=MIDNIGHT)

    def seen(hours, **more):
        row = book.row(now=MIDNIGHT + hours * HOUR, **more)
        return row.charged_core_hours, row.estimated_core_hours

    assert (seen(3), seen(3, until=LATER), seen(3, silent={"cedar"})) == ((6, 0), (6, 0), (6, 6))
    assert seen(99) == (20, 20)
    booking.close_overdue(book.tables, LATER)
    book.prune(LATER + 100 * DAY)
    assert seen(99) == (20, 20)
    book.add(glidein(hours=4), now=LATER + 100 * DAY)  # the site is back, long after `retention`
    assert seen(99) == (8, 0)


def test_a_correction_replaces_the_hours_and_keeps_what_it_does_not_know(book):
    book.add(glidein(hours=30, work=[work()], node="n1"))
    book.add(glidein(hours=3, cpus=4, kind="big"))
    (row,) = book.table("kind", "day").rows
    assert (row.kind, row.glideins, row.charged_core_hours, row.busy_core_hours) == (
        "big",
        1,
        12,
        2,
    )
    assert queries.records_page(book.tables, RecordsQuery(), LATER).records[0].record.node == "n1"


def test_a_record_that_is_later_than_retention_counts_once_for_ever(book):
    for year in range(1, 4):
        book.add(glidein(work=[work()]), glidein(hours=None), now=LATER + year * 365 * DAY)
        book.prune()
        assert (book.count("usage_records"), book.charged("user")) == (0, [0, 2])
    book.add(glidein(), site="fir")
    assert book.charged() == [2, 2]


def test_an_edge_inside_a_pruned_day_is_shared_out_with_a_note(book):
    book.add(glidein(hours=6), glidein("next day", start=25), now=MIDNIGHT + DAY)
    book.prune()
    book.add(glidein("late", start=20, hours=2))
    table = book.table(until=MIDNIGHT + 21 * HOUR)
    assert table.rows[0].charged_core_hours == 12 * 21 / 24 + 2
    assert len(table.notes) == 1
    assert "2027-01-31" in table.notes[0]
    assert book.table(until=MIDNIGHT + DAY).notes == book.table().notes == []


def test_a_wrong_clock_is_corrected_once(book):
    book.add(glidein(start=25, hours=None), offset=2 * HOUR, now=MIDNIGHT + DAY)
    for jitter in (1, 2):
        book.add(glidein(start=25, hours=2), offset=2 * HOUR + jitter)
    assert book.charged("day") == [2, 2]


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"cpus": 2**53}, "CPUs"),
        ({"gpus": 2**53}, "GPUs"),
        ({"started": 0}, "ten years old"),
        ({"ended": 1e11}, "in the future"),
        ({"started": 1e11, "ended": None}, "in the future"),
        ({"started": MIDNIGHT - 200 * DAY}, "100 days"),
        ({"ended": 1e11, "estimate": True}, "100 days"),
    ],
)
def test_an_absurd_record_is_refused_alone(book, fields, why):
    (note,) = book.add(glidein("odd", **fields), glidein()).notes
    assert why in note
    assert (book.charged(), book.count("usage_days")) == ([2], 1)


def test_an_endless_walltime_or_log_takes_bounded_rows(book):
    long = glidein(
        "long", start=-2400, hours=2400, work=[work(0, 2400, user=f"u{n}") for n in range(99)]
    )
    assert "more work" in book.add(long, glidein(hours=None, walltime=2**53)).notes[0]
    booking.close_overdue(book.tables, 1e10)
    assert (book.count("usage_days"), book.count("usage_users")) == (200, 0)
    assert book.charged(until=1e11) == [2 * 4800]


def test_names_past_the_limits_are_counted_together(book, monkeypatch):
    monkeypatch.setattr(booking, "MAX_DAILY_KINDS", 2)
    monkeypatch.setattr(booking, "MAX_DAILY_SHARES", 2)
    sent = [glidein(n, kind=f"k{n}", work=[work(user=f"u{n}")]) for n in "1234"]
    for _ in range(2):
        book.add(*sent)
        assert [(r.kind, r.user, r.busy_core_hours) for r in book.table("kind", "user").rows] == [
            ("(other)", "", 0),
            ("(other)", "(other)", 4),
            *[("k1", "", 0), ("k1", "u1", 2), ("k2", "", 0), ("k2", "u2", 2)],
        ]
    book.add(replace(sent[3], ended=MIDNIGHT))
    assert book.charged("kind") == [2, 2, 2]


def test_running_glideins_past_the_limit_count_when_they_end(book, monkeypatch):
    monkeypatch.setattr(booking, "MAX_RUNNING", 1)
    (note,) = book.add(glidein("a", hours=None), glidein("b", hours=None), now=MIDNIGHT).notes
    assert "'b' counts only once it ends" in note
    book.add(glidein("b"), now=MIDNIGHT + HOUR)
    assert book.row().glideins == 2


def test_a_row_names_its_site_whenever_it_has_only_one(book):
    book.add(glidein(start=23, hours=2))
    assert [(r.site, r.month) for r in book.table("month").rows] == [
        ("cedar", "2027-01"),
        ("cedar", "2027-02"),
    ]
    book.add(glidein(), site="arc")
    assert [row.site for row in book.table("month").rows] == [None, None]
    assert [row.site for row in book.table("month", site="arc").rows] == ["arc"]
    assert [row.site for row in book.table("kind").rows] == ["arc", "cedar"]


def test_pages_of_records_hold_each_ended_glidein_once(book, monkeypatch):
    monkeypatch.setattr(queries, "_PAGE_RECORDS", 2)
    book.add(*(glidein(str(n), hours=n // 3) for n in range(12)))
    book.add(
        glidein("runs", hours=None, walltime=20 * DAY), glidein("lapsed", hours=None, walltime=HOUR)
    )
    query, found = RecordsQuery(MIDNIGHT + HOUR, MIDNIGHT + 3 * HOUR), []
    while True:
        page = queries.records_page(book.tables, query, LATER)
        found += [each.record for each in page.records]
        assert page.notes == []
        if not (query := replace(query, after=page.next)).after:
            break
    assert sorted(each.id for each in found) == [*"345678", "lapsed"]
    assert [(each.id, each.ended) for each in found if each.estimate] == [
        ("lapsed", MIDNIGHT + HOUR)
    ]
    book.prune()
    assert "may be missing" in queries.records_page(book.tables, query, LATER).notes[0]


def test_a_bad_query_says_what_to_do(book, monkeypatch):
    with pytest.raises(ConfigError, match="ends before it starts"):
        book.table(since=2, until=1)
    monkeypatch.setattr(queries, "MAX_ROWS", 2)
    book.add(glidein(hours=70))
    with pytest.raises(ConfigError, match="shorter period"):
        book.table("day")
