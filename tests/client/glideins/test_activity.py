"""Job lines, from bash to an `Activity`. tests/system/test_activity.py adds HTCondor."""

import random
import subprocess
from collections import Counter
from importlib.resources import files

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glideway.client.glideins.activity.lines import OPEN_END, OutlastedJob, read_activity
from glideway.client.glideins.logs import Logs, parse_ending
from glideway.client.glideins.pool import Owner
from glideway.common.allocation.tags import new_tag
from glideway.common.messages.usage import MAX_WORK, Activity, Work

BEGAN, LIFETIME = 1_800_000_000, 100_000
ENDING = "glideway-ending outcome=worked code=0 seconds=500 busy=1 node=n job=1\n"
QUICK = settings(derandomize=True, deadline=None, max_examples=60)


def line(scope, *words, joined=5):
    return " ".join(["glideway-jobs", scope, f"joined={joined}", *words, "end\n"])


def totals(activity, key=lambda work: (work.fate, work.user)):
    jobs, seconds = Counter(), Counter()
    for work in activity.work:
        jobs[key(work)] += work.jobs
        seconds[key(work)] += work.cores * (work.end - work.start)
    return jobs, {name: round(amount) for name, amount in seconds.items()}


def test_more_lines_add_to_the_last_all_line_and_running_jobs_end_with_the_glidein():
    log = line("all", "completed,5,9,4,1,old,")
    log += line("all", "completed,5,15,20,1,al,ice", "running,15,1,1,gone,")
    log += "noise\n" + line("more", "killed,15,20,5,1,b%C3%B6b%0A,", "running,20,3,2,al,")
    ending = parse_ending(log + ENDING + line("all"))
    assert ending.activity == Activity(
        5,
        [
            Work(5, 15, 2, "completed", 1, "al", "ice"),
            Work(15, 20, 1, "killed", 1, "böb?"),
            Work(20, 500, 3, "killed", 2, "al"),
        ],
    )
    assert parse_ending((log + ENDING).replace("end\n", "end\r\n")).activity == ending.activity


@pytest.mark.parametrize(
    "log",
    [
        "",  # the last release's worker, or a start script
        line("more", "completed,5,15,20,1,al,"),  # the jobs before these are missing
        line("all") + line("unknown"),
        line("all", "completed,5,15,20,1,al,")[:-4] + "\n",
    ],
)
def test_a_log_that_does_not_say_everything_gives_no_activity(log):
    assert parse_ending(log + ENDING).activity is None


def test_a_worker_that_never_joined_says_so():
    assert parse_ending(line("all", joined="") + ENDING).activity == Activity(None, [])


def test_both_kinds_of_log_give_their_jobs_and_keep_the_cause_in_the_tail(tmp_path):
    tag, jobs = new_tag("cedar", "main"), ["completed,5,15,10,1,al,"] * 40
    log = "the disk is full\n" + line("all") + line("more", *jobs, "running,15,2,1,al,") * 49
    (tmp_path / f"{tag}.1.log").write_text(log + ENDING + "an epilogue\n" * 10_000)
    (tmp_path / f"{tag}.2.log").write_text(log + "glideway-jobs more joined=5 killed,1")
    logs = Logs(tmp_path, Owner("cedar", ""))
    logs.scan()
    [ended], [killed] = logs.take_endings(tag, 2), logs.unfinished(tag)
    assert (ended.log_tail, killed.log_tail) == (
        "the disk is full\n" + ENDING,
        "the disk is full\n",
    )
    for ending, end in ((ended, 500), (killed, OPEN_END)):
        done = Work(5, 15, 40 * 49, "completed", 40 * 49, "al")
        assert ending.activity.work == [done, Work(15, end, 2, "killed", 1, "al")]


FATES = st.sampled_from(["completed", "killed", "outlasted"])


@QUICK
@given(st.randoms(use_true_random=True), st.integers(0, 400), st.integers(1, 150))
def test_merging_loses_no_job_and_no_core_second(rng, count, users):
    work = []
    for _ in range(count):
        start, fate = rng.randrange(9000), rng.choice(["completed", "killed", "outlasted"])
        user = f"u{rng.randrange(users)}"
        work.append(Work(start, start + rng.randrange(1000), rng.randint(1, 8), fate, 1, user))
    words = [f"{w.fate},{w.start},{w.end},{w.cores * (w.end - w.start)},1,{w.user}," for w in work]
    merged, whole = read_activity(line("all", *words), 10_000)[0], Activity(5, work)
    assert len(merged.work) <= MAX_WORK
    assert totals(merged, lambda each: each.fate) == totals(whole, lambda each: each.fate)
    if len(totals(whole)[0]) <= MAX_WORK:
        assert totals(merged) == totals(whole)


def test_merged_running_jobs_keep_their_cores_whenever_the_glidein_ended():
    words = [f"running,{start},2,1,u{start}," for start in range(300)]
    work = read_activity(line("all", *words), None)[0].work
    expected = sum(2 * (1000 - start) for start in range(300))
    assert sum(each.cores * (1000 - each.start) for each in work) == pytest.approx(expected)


NUMBERS = st.sampled_from(["0", "1", "7", "999999999", "9" * 15, "9" * 4400, "-1", "1e9", "٣", ""])
NAMES = st.sampled_from(["", "al", "%", "%00%0A", "%ED%A0%80", "x" * 140, "x" * 999, "é"])
WORDS = st.one_of(
    st.tuples(FATES, NUMBERS, NUMBERS, NUMBERS, NUMBERS, NAMES, NAMES).map(",".join),
    st.tuples(st.just("running"), NUMBERS, NUMBERS, NUMBERS, NAMES, NAMES).map(",".join),
    st.tuples(st.just("job,1.0.9"), NUMBERS, NUMBERS, NUMBERS).map(",".join),
    st.text(max_size=10),
)


@QUICK
@given(
    st.lists(WORDS, max_size=30),
    st.sampled_from([1, 1, 40]),
    NUMBERS,
    st.none() | st.integers(0, 99),
)
def test_forged_lines_give_a_valid_activity(words, repeats, joined, seconds):
    log = line("all") + line("more", *words * repeats, joined=joined)
    activity, outlasted = read_activity(log, seconds)
    assert msgspec.json.decode(msgspec.json.encode(activity), type=Activity) == activity
    end = OPEN_END if seconds is None else seconds
    assert all(activity.joined <= work.start <= work.end <= end for work in activity.work)
    assert all((work.user + work.group).isprintable() for work in activity.work)
    assert all(job.seconds <= end for job in outlasted)


class Worker:
    """Runs activity.sh on made-up files of a startd's history."""

    def __init__(self, folder):
        self.folder, self.count = folder, 0
        (folder / "history").mkdir()

    def run(self, code):
        script = files("glideway.client.glideins.worker") / "activity.sh"
        head = f"work={self.folder} gw_began={BEGAN} gw_lifetime={LIFETIME}; source {script}"
        done = subprocess.run(
            ["bash", "-c", f"{head}\n{code}"], cwd=self.folder, capture_output=True, timeout=120
        )
        assert not done.stderr
        return done.stdout.decode()

    def add_job(self, start, end, *lines, exited=None):
        self.count += 1
        ad = [f"ClusterId = {self.count}", "ProcId = 0", "QDate = 9", "JobRunCount = 1"]
        ad += [f"CompletionDate = {BEGAN + end}", f"RemoteWallClockTime = {end - start}", *lines]
        (self.folder / f"history/history.{self.count}").write_text("\n".join(ad) + "\n")
        if exited is not None:
            (self.folder / "hook").mkdir(exist_ok=True)
            (self.folder / f"hook/{self.count}.0.9.1").write_text(f"{BEGAN + exited}\n")

    def read(self):
        log = self.run("note_ended_jobs; tell_activity all")
        assert len(log.strip().splitlines()) == 1
        assert not list(self.folder.glob("*/*"))
        return read_activity(log, LIFETIME + 10)


@pytest.fixture
def worker(tmp_path):
    return Worker(tmp_path)


def test_names_and_numbers_stay_text(worker):
    names = ["a b,c", "$(touch ran)", "x[`touch ran`]", "*", "é %41 end", 'q"q', "-n", "y" * 128]
    for name in names:
        quoted = name.replace('"', '\\"')
        lines = [f'owner = "{quoted}"', f'AcctGroup = "{quoted}"', "RequestCpus = 2"]
        worker.add_job(1, 2, *lines, "CpusProvisioned = x[$(touch ran)]", exited=2)
    found = {(work.user, work.group, work.cores) for work in worker.read()[0].work}
    assert found == {(name, name, 2) for name in names}
    assert not (worker.folder / "ran").exists()


def test_only_the_end_of_the_glideins_time_makes_a_job_outlasted(worker):
    worker.add_job(10, 20)
    worker.add_job(11, LIFETIME, exited=LIFETIME)
    worker.add_job(12, LIFETIME, "NumJobStarts = 2", "MaxRuntime = 60 * 60")
    worker.add_job(13, LIFETIME, exited=LIFETIME - 60)  # it was still sending its output
    worker.add_job(14, LIFETIME, "SuccessCheckpointExitCode = 85")
    activity, outlasted = worker.read()
    assert [work.fate for work in activity.work] == ["killed", "completed", *["outlasted"] * 3]
    assert outlasted == [
        OutlastedJob("3.0.9", LIFETIME - 12, 2, True),
        OutlastedJob("4.0.9", LIFETIME - 13, 0, False),
    ]


def test_many_jobs_keep_their_sums_and_roughly_their_times(worker):
    rng, work = random.Random(1), []
    for start in range(0, 90_000, 180):
        fate, user = rng.choice(["completed", "killed"]), rng.choice(["al", "bo"])
        work.append(
            job := Work(start, start + rng.randrange(200), rng.randint(1, 4), fate, 1, user)
        )
        lines = f'Owner = "{user}"', f"CpusProvisioned = {job.cores}"
        worker.add_job(start, job.end, *lines, exited=job.end if fate == "completed" else None)
    activity = worker.read()[0]
    assert totals(activity) == totals(Activity(0, work))
    assert max(each.end - each.start for each in activity.work) < 90_000 / 5


def test_the_log_stays_small_and_any_tail_of_it_says_almost_everything(worker):
    code = """
        job_ad=([owner]=%s)
        for ((now = 100; now <= 80000; now += 100)); do
            count_job $((now - 100)) $now 1 $now
            tell_activity
        done"""
    log = worker.run("bytes_told=500000" + code % ("u" * 100))
    assert len(log) < 300_000
    tail = "".join(log.splitlines(keepends=True)[-60:])
    assert 790 <= sum(work.jobs for work in read_activity(tail, None)[0].work) <= 800


def test_a_sites_own_hooks_stay_and_the_activity_is_unknown(worker):
    code = "gw_site_config=('starter_default_job_hook_keyword = MINE'); configure_exit_hook"
    log = worker.run(f'{code}; tell_activity all; echo "settings: ${{#hook_settings[@]}}"')
    assert "cannot tell which jobs complete" in log and "settings: 0" in log
    assert read_activity(line("all") + log, 9) == (None, [])
