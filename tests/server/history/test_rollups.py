"""Roll-ups must say what the reports said, in whatever order and batches these came."""

import random
import time

import pytest

from glideway.common.errors import StateError
from glideway.common.messages.glideins import Decision
from glideway.common.messages.job_events import Start
from glideway.common.messages.report import QueueMetrics, Report, Section
from glideway.server.dashboard import history
from glideway.server.history import reader
from glideway.server.history.blocks import DAY, TIERS
from glideway.server.history.rolling import roll_some
from glideway.server.storage.tables import reports, rollups
from tests.builders import NOW, report
from tests.server.history.support import add, expire_all, roll_all, tidy

SPANS = [DAY, 30 * DAY, 365 * DAY]


def varied(chance, number):
    def queue():
        wait = chance.choice([None, chance.randrange(9000) / 4])
        return QueueMetrics(
            submitted=chance.choice([None, chance.randrange(50)]),
            running=chance.randrange(1000),
            idle=chance.choice([chance.randrange(1000), 2**53]),
            min_idle_time=wait,
            avg_idle_time=wait and wait + 1,
            max_idle_time=wait and wait + 2,
        )

    return Report(
        id=str(number),
        time=NOW - chance.uniform(0, chance.choice(SPANS)),
        total=Section(queue(), queue()),
        partitions={name: Section(queue(), queue()) for name in chance.sample("ab\0", 2)},
        starts=[Start(chance.choice("ab"), 1, 0, 0, 400, 0, 3)],
    )


def known(rows, name):
    return [value for row in rows if (value := getattr(row, name)) is not None]


@pytest.mark.parametrize("seed", range(3))
def test_each_step_agrees_with_its_reports(store, seed):
    chance = random.Random(seed)
    sent = [varied(chance, number) for number in range(240)]
    for start in range(0, 240, 40):  # the last batch stays in the log alone
        roll_all(store)
        add(store, "cedar", sent[start : start + 40] + chance.sample(sent[: start + 1], 1))
    for span, step in zip(SPANS, (600, 4 * 3600, 2 * 86400), strict=True):
        since = (NOW - span) // step * step
        for partition, scope in ("", "jobs"), ("a", "glideins"), ("\0", "jobs"):
            past = reader.read(store, "cedar", partition, NOW - span, NOW, 180)
            steps = {}
            for each in sent:
                section = each.partitions.get(partition) if partition else each.total
                if section and each.time >= since:
                    rows = steps.setdefault(each.time // past.step * past.step, [])
                    rows.append(getattr(section, scope))
            assert [start for start, _ in past.slots] == sorted(steps) != []
            assert past.begins == min(each.time for each in sent)
            for start, slot in past.slots:
                point, rows = getattr(slot, scope), steps[start]
                assert (point.reports, point.covered) == (len(rows), 60 * len(rows))
                for name in "running", "idle":
                    for how in min, max, sum:
                        assert getattr(point, f"{how.__name__}_{name}") == how(known(rows, name))
                counts = known(rows, "submitted")
                assert point.submitted == (sum(counts) if counts else None)
                for name in "min_idle_time", "avg_idle_time", "max_idle_time":
                    assert getattr(point, name) == max(known(rows, name), default=None)
                assert partition or slot.waits == [0, 0, 3 * len(rows), 0, 0, 0, 0]


def chart(store, span, site="cedar"):
    return history.read(store, site, "", "jobs", NOW - span, NOW)


def count(store, span=DAY):
    past = reader.read(store, "cedar", "", NOW - span, NOW, 180)
    return sum(slot.jobs.reports for _, slot in past.slots)


def test_a_gap_outlives_the_reports_and_late_ones_close_it(store):
    def minutes(numbers):
        return [report(time=NOW - 60 * minute) for minute in numbers]

    add(store, "cedar", minutes([*range(1, 60), *range(100, 160)]))
    expire_all(store)
    assert store.history("cedar", 0, 10) == []
    assert len(chart(store, DAY).series["idle"]) == 2
    add(store, "cedar", minutes(range(60, 100)))
    assert len(chart(store, DAY).series["idle"]) == 1
    roll_all(store)
    assert len(chart(store, DAY).series["idle"]) == 1


def test_a_repeat_counts_once_even_after_the_log_has_lost_the_first(store):
    last = report(time=NOW - 5)
    add(store, "cedar", [report(time=NOW - 65), last])
    expire_all(store)
    add(store, "cedar", [last])
    assert count(store) == 2
    roll_all(store)
    assert count(store) == 2


def test_a_failure_in_the_middle_of_rolling_up_counts_nothing_twice(store, monkeypatch):
    add(store, "cedar", [report(time=NOW - n) for n in range(1, 30)])

    def fail(*_):
        raise StateError("the power failed")

    with monkeypatch.context() as patch, pytest.raises(StateError), store.transaction() as database:
        patch.setattr(reports, "set_rolled", fail)
        roll_some(database, "cedar", NOW)
    assert count(store) == 29
    roll_all(store)
    assert count(store) == 29


def test_a_chart_takes_coarser_steps_where_the_finer_are_gone(store):
    starts, actions = [Start("main", 1, 0, 0, 5, 0)], [Decision("cpu", None, "demand", start=3)]
    times = range(NOW - 3000, NOW, 60)
    add(store, "cedar", [report(time=at, starts=starts, decisions=actions) for at in times])
    assert [chart(store, span).step for span in (3600, *SPANS)] == [20, 600, 14400, 2 * DAY]
    expire_all(store)
    hour = chart(store, 3600)
    assert (hour.step, hour.begins, hour.waits[0]) == (600, NOW - 3000, 50)
    assert [at for at, _ in hour.actions] == list(times[:-7:-1])
    with store.transaction() as database:
        rollups.delete(database, "cedar", rollups.starting_before(database, 600, 1e11, 100))
    assert (chart(store, DAY).step, chart(store, DAY).waits[0]) == (7200, 50)


def test_each_tier_is_kept_for_its_own_time(store):
    now = time.time()
    add(store, "cedar", [report(time=now - days * DAY) for days in (1, 30, 40, 365, 440)])
    roll_all(store)
    tidy(store)
    with store.transaction() as database:
        kept = [rollups.of_partition(database, "cedar", "", tier.step, 0) for tier in TIERS]
        oldest = min(start for start, _ in kept[2])
    assert (len(kept[0]), len(kept[1])) == (2, 4)
    assert now - 430 * DAY < oldest <= now - 365 * DAY


def test_forget_ends_the_roll_ups_and_leaves_the_sinks_their_reports(store):
    for site in "cedar", "fir":
        add(store, site, [report(time=NOW - 100)])
    roll_all(store)
    add(store, "cedar", [report(time=NOW - 50)])
    store.forget("cedar")
    roll_all(store)
    assert (count(store), len(store.reports_after(0, 10))) == (0, 3)
    assert chart(store, DAY, "fir").series["idle"]
    add(store, "cedar", [report(time=NOW - 10)])
    expire_all(store)
    assert count(store) == 1


def test_a_damaged_report_does_not_hold_up_the_others(store, caplog):
    add(store, "cedar", [report(time=NOW - n) for n in (3, 2, 1)])
    with store.transaction() as database:
        database.execute("UPDATE reports SET body = ? WHERE position = 2", (b"garbled",))
    roll_all(store)
    assert (count(store), "a report of cedar is damaged" in caplog.text) == (2, True)
