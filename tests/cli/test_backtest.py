import contextlib
import csv
import gzip
import json
import math
import os
import pty
import random
import subprocess
import sys

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from glideway.cli.backtest import swf
from glideway.cli.backtest.command import backtest
from glideway.cli.backtest.replay import EPOCH, replay
from glideway.cli.backtest.scores import DAY, baseline
from glideway.cli.backtest.swf import LoggedJob, TraceError, WorkloadLog, parse, read_trace
from glideway.client.reader import Reader
from glideway.client.settings import ClientSettings
from glideway.common.errors import GlidewayError
from glideway.server.prediction.account_features import Sent
from glideway.server.prediction.by_site import Predictors
from glideway.server.storage.store import Store
from tests.builders import job, node, snapshot
from tests.support import GLIDEWAY, glideway, shared_data

REST = "-1 1 1 1 -1 -1 -1 -1 -1"
LOG = f"""; Note: a small log
; MaxProcs: 16
1 0 10 100 4 -1 -1 4 600 {REST}
2 30 200 50 8 49.5 -1 16 60 {REST}
7 400 0 20 2 -1 -1 -1 -1 {REST}
"""


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log.swf").write_text(LOG)
    return tmp_path / "log.swf"


def random_jobs(seed, count=80):
    chance, now, jobs = random.Random(seed), 0, []
    for number in range(count):
        now += chance.choice([0, 1, 30, 60, 900])
        wait, run = (chance.choice([0, 5, 60, 600, 4000]) for _ in range(2))
        shape = chance.choice([1, 3, 8]), chance.choice([0, 600, 7200])
        jobs.append(LoggedJob(number, now, wait, run, *shape, chance.choice(["", "a", "b", "b"])))
    return jobs


@pytest.mark.parametrize(
    ("name", "stated", "goal"),
    [("KTH-SP2", 2.01, 0.55), ("HPC2N-head", 1.95, 0.59), ("CEA-Curie-27days", 1.11, 0.83)],
)
def test_real_logs_are_predicted_well(name, stated, goal, tmp_path):
    trace, out = shared_data(f"traces/{name}.swf.gz"), tmp_path / "out.csv"
    result = CliRunner().invoke(backtest, [str(trace), "--predictions", str(out), "--json"])
    printed = json.loads(result.stdout)

    with gzip.open(trace, "rt") as lines, out.open() as file:
        waits = {f[0]: float(f[2]) for f in map(str.split, lines) if f and f[0][0] != ";"}
        rows = list(csv.DictReader(file))
    assert [row["job"] for row in rows] == list(waits)
    rows = [(waits[r["job"]], float(r["wait_p50"]), float(r["wait_p95"])) for r in rows]
    rows = rows[len(rows) // 5 :]
    score = sum(abs(math.log((60 + p50) / (60 + wait))) for wait, p50, _ in rows) / len(rows)
    coverage = sum(wait <= p95 for wait, _, p95 in rows) / len(rows)

    assert printed["glideway"] == pytest.approx({"score": score, "p95_coverage": coverage})
    for minutes in 1, 10, 60:
        share = sum(abs(p50 - wait) <= 60 * minutes for wait, p50, _ in rows) / len(rows)
        assert printed["within_minutes"]["glideway"][str(minutes)] == pytest.approx(share)
    assert round(printed["baseline"]["score"], 2) == stated
    assert score <= goal * printed["baseline"]["score"]
    assert 0.92 <= coverage <= 0.98


@settings(max_examples=25, deadline=None)
@given(st.integers(0, 999), st.integers(10, 78), st.sampled_from([None, 32]))
def test_changing_the_future_changes_no_prediction(seed, last, cpus):
    jobs, chance = random_jobs(seed), random.Random(seed)
    now = jobs[last].submit

    def other_fate(old):
        if old.submit + old.wait >= now:
            return replace(old, wait=now - old.submit + chance.randrange(999), run=77)
        if old.submit + old.wait + old.run >= now:
            return replace(old, run=now - old.submit - old.wait + chance.randrange(999))
        return old

    later = [replace(new, submit=now + new.submit, cpus=99) for new in random_jobs(seed + 1, 9)]
    changed = [*map(other_fate, jobs[: last + 1]), *later]
    for predict in baseline, lambda jobs: list(replay(WorkloadLog(jobs, cpus))):
        assert predict(changed)[: last + 1] == predict(jobs)[: last + 1]


def test_changing_the_past_changes_predictions():
    jobs = random_jobs(1)
    changed = [replace(jobs[0], wait=jobs[0].wait + 300), *jobs[1:]]
    assert list(replay(WorkloadLog(changed, 32)))[-1] != list(replay(WorkloadLog(jobs, 32)))[-1]


def as_read_at(logged, now):
    submitted = EPOCH + logged.submit
    started, ended = submitted + logged.wait, submitted + logged.wait + logged.run
    return job(
        "ended" if ended <= now else "running" if started <= now else "idle",
        id=str(logged.number),
        cpus=logged.cpus,
        walltime=logged.walltime,
        submitted_at=submitted,
        user=logged.user,
        started_at=started * (started <= now),
        ended_at=ended * (ended <= now),
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("user", ["", "a", "b"])
def test_the_replay_equals_a_client_and_a_server_set_to_one_user(seed, user, tmp_path):
    jobs, expected, tally = random_jobs(seed), [], None
    reader = Reader(
        ClientSettings(site="s", scheduler="local", state_dir=tmp_path, router_account=user)
    )
    with contextlib.closing(Store(tmp_path)) as store:
        predictors = Predictors(store, {})
    for now in range(EPOCH - 120, EPOCH + jobs[-1].submit, 60):
        seen = [as_read_at(each, now) for each in jobs if EPOCH + each.submit <= now]
        free = max(0, 32 - sum(each.cpus for each in seen if each.state == "running"))
        reading = snapshot(*seen, time=now, nodes=[node((32, 0, 0), (free, 0, 0))])
        reader.scheduler.read = lambda _, reading=reading: reading
        report, tally, _ = reader.next_report(tally)
        predictors.observe("s", replace(report, time=now))
        sent = Sent()
        for each in jobs:
            if each.user == user and now < EPOCH + each.submit <= now + 60:
                question = each.cpus, 0, each.walltime, EPOCH + each.submit
                expected.append(predictors.predict(("s", ""), *question, sent))
                sent = sent.plus(1, each.cpus)
    replayed = zip(jobs, replay(WorkloadLog(jobs, 32)), strict=True)
    assert [prediction for each, prediction in replayed if each.user == user] == expected


def test_the_baseline_is_renewed_daily_from_90_days():
    days_and_waits = [(0, 10), (0.5, 30), (1, 500), (91, 0)]
    jobs = [LoggedJob(1, day * DAY, wait, 1, 1, 0) for day, wait in days_and_waits]
    assert baseline(jobs) == [(0, 0), (0, 0), (20, 30), (500, 500)]


def test_unknown_fields_fall_back_on_others():
    lines = ["1 5 -1 -1 -1 -1 -1 -1 -1", "2 6 1.5 -1 2 9.5 -1 -1 60", "3 -1 0 1 1 1 1 1 1"]
    assert parse(lines) == WorkloadLog(
        [LoggedJob(1, 5, None, 0, 1, 0), LoggedJob(2, 6, 1.5, 9.5, 2, 60)], undated=1
    )


def test_a_job_has_a_user_only_if_the_log_gives_one():
    lines = [f"1 0 0 1 1 1 1 1 1 -1 1 {user}" for user in ("0", "-1", "")]
    assert [each.user for each in parse(lines).jobs] == ["0", "", ""]


@pytest.mark.parametrize(
    "saved",
    [
        gzip.compress(LOG.encode()),
        LOG.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        LOG.replace("\n", "\r").encode("utf-16"),
        LOG.replace(" ", "\t").lower().replace("small", "sm\xe5").encode("latin-1"),
        "\n".join(reversed(LOG.splitlines())).encode(),
    ],
    ids=["gzip", "windows", "utf-16", "tabs", "unsorted"],
)
def test_a_log_reads_the_same_however_it_was_saved(log, saved):
    clean = read_trace(log)
    assert (clean.cpus, [each.cpus for each in clean.jobs]) == (16, [4, 16, 2])
    log.write_bytes(saved)
    assert read_trace(log) == clean


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\r\n"), ("utf-16", "\r")])
def test_a_fault_far_into_a_log_gets_its_line_number(log, encoding, end):
    log.write_bytes((f"; \xe5{end}" * 100_000 + "1 2 3").encode(encoding))
    with pytest.raises(TraceError, match="line 100001 has 3 of"):
        read_trace(log)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"; MaxProcs: 4\n", "holds no job"),
        (b"1,0,10,100\n", "line 1 has 1 of the 18 fields"),
        (LOG.replace("200", "nan").encode(), "line 4, field 3: 'nan' is not a number"),
        (LOG.replace("400", "1e99").encode(), "line 5, field 2"),
        (gzip.compress(LOG.encode())[:-9], "damaged or cut off"),
        (gzip.compress(b"0" * 10**6), "over 10,000 characters"),
        (LOG.encode() * 2, "more than 5 jobs"),
        (b"\n" * 10**4, "larger than"),
    ],
    ids=range(8),
)
def test_a_bad_log_gets_its_cause(log, content, cause, monkeypatch):
    monkeypatch.setattr(swf, "MAX_JOBS", 5)
    monkeypatch.setattr(swf, "MAX_CHARACTERS", 10**5)
    log.write_bytes(content)
    with pytest.raises(TraceError, match=cause):
        read_trace(log)


_FIELDS = st.sampled_from(["-1", "0", "1", "0.5", "61", "4000", "9999999999"])


@settings(deadline=None)
@given(st.lists(st.lists(_FIELDS, min_size=9, max_size=9).map(" ".join), max_size=8))
def test_every_job_of_any_log_gets_a_prediction(lines):
    trace = parse([*lines, "1 0 0 1 1 1 1 1 1"])
    predictions = list(replay(trace))
    assert len(predictions) + trace.undated == len(lines) + 1
    assert all(0 <= p50 < p95 < math.inf for p50, p95 in predictions)


def test_the_command_prints_writes_and_plots(log, tmp_path):
    out, plot = tmp_path / "out.csv", tmp_path / "plot.png"
    result = glideway("backtest", log, "--predictions", out, "--plot", plot)
    assert all(text in result.stdout for text in ("baseline", "±1 min", "±10 min", "±60 min"))
    assert "Replaying" not in result.stderr
    assert [row.split(",")[0] for row in out.read_text().splitlines()] == ["job", "1", "2", "7"]
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_a_terminal_shows_progress(log):
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "rb", buffering=0) as screen, os.fdopen(theirs, "wb") as terminal:
        environment = {**os.environ, "TERM": "xterm"}
        subprocess.run([*GLIDEWAY, "backtest", log], stderr=terminal, env=environment, check=True)
        assert b"Replaying" in screen.read(4096)


def test_a_log_without_waits_is_predicted_but_not_scored(log):
    log.write_text(f"1 0 -1 100 4 -1 -1 4 600 {REST}")
    assert "Nothing to score" in CliRunner().invoke(backtest, [str(log)]).stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent.swf", "cannot read absent.swf"),
        ("log.swf --predictions ./log.swf", "is the trace itself"),
        ("log.swf --predictions absent/out.csv", "cannot write"),
        ("log.swf --plot plot.txt", "must end in"),
        ("log.swf --plot plot.png", r"install '\.\[plot\]"),
    ],
)
def test_bad_arguments_get_their_cause(log, arguments, cause, monkeypatch):
    monkeypatch.chdir(log.parent)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(GlidewayError, match=cause):
        backtest(arguments.split(), standalone_mode=False)
    assert log.read_text() == LOG
