"""Each adapter reads recorded output of its batch system. See tests/fixtures/schedulers/README.md.

The expected numbers are what was submitted and what the batch system's own listings showed. Both
are in each recording's scheduler-account.txt, or else in that README.
"""

import functools
from collections import Counter
from datetime import UTC, datetime

import pytest
from msgspec.structs import astuple

from glideway.client.monitoring.metrics import summarize
from glideway.client.plugins import SCHEDULERS
from glideway.client.snapshot import State
from glideway.common.errors import SchedulerError
from tests.fixtures.schedulers.recording import FOLDER, Recording, RecordingRunner, replay

read = functools.cache(replay)

# tasks, state, partitions, CPUs, MB, GPUs, minutes asked for; then the job's name or number
JOBS = {
    "slurm": """
    1 running   main       2  2048 0   60  plain
    1 running   gpu        2  3000 3  120  gpus
    2 running   main       1   500 0   20  throttled
    1 running   main       1   300 0   15  no-glidein
    2 running   main       1  1000 0   30  glideins
    1 idle      closed     1  1000 0   30  glidein
    1 idle      gpu,main  12 12288 0 1440  wide
    1 idle      gpu        2  4096 2   30  more-gpus
    4 idle      closed     1  1000 0   40  steps
    1 held      closed     1  1000 0   40  steps
    4 held      main       1   500 0   20  throttled
    1 held      main       1   700 0   10  suspended
    1 held      main       1  1000 0   41  held
    1 held      main       1  1000 0   42  dependent
    1 held      main       1  1000 0   43  later
    1 succeeded main       1  1000 0    5  succeeds
    1 failed    main       1  1000 0    5  fails
    1 unstarted main       1  1000 0    5  cancelled
    """,
    "gridengine": """
    1 running   main       4  4096 0   60  parallel
    1 running   main       1  2048 3  120  gpus
    2 running   main       1   500 0   20  throttled
    1 running   main       1   300 0   15  no-glidein
    2 running   main       1  1000 0   30  glideins
    1 idle      side       1  1000 0   30  glidein
    1 idle      main,side 12 12288 0 1440  wide
    1 idle      main       2  4096 2   30  more-gpus
    4 idle      side       1   500 0   40  steps
    1 held      side       1   500 0   40  steps
    4 held      main       1   500 0   20  throttled
    1 held      main       1   700 0   10  suspended
    1 held      main       1   500 0   41  held
    1 held      main       1   500 0   42  dependent
    1 held      main       1   500 0   43  later
    1 held      main       1   500 0   44  broken
    1 succeeded main       1   500 0    5  succeeds
    1 failed    main       1   500 0    5  fails
    """,
    "htcondor": """
    1 running   main       2  2048 0   60  plain
    1 running   gpu        1  3072 3  120  gpus
    2 running   main       1   512 0    0  throttled
    1 running   main       1   256 0    0  no-glidein
    2 running   main       1  1024 0    0  glideins
    1 running   main       0     0 0    0  on-submit-host
    1 idle      closed     1  1000 0    0  glidein
    3 idle      main      12 12288 0    0  wide
    1 idle      gpu        1  4096 2    0  more-gpus
    4 idle      main       1   512 0   40  some-held
    1 held      main       1   512 0   40  some-held
    4 held      main       1   512 0    0  throttled
    1 held      main       1   512 0   41  held
    1 held      main       1   512 0   43  later
    1 succeeded main       1   512 0    5  succeeds
    1 failed    main       1   512 0    5  fails
    1 unstarted main       1   512 0    5  cancelled
    """,
    "kubernetes": """
    1 running   others     2  2048 0    0  plain
    1 running   others     1  3072 3    0  gpus
    1 running   glideway   1  1000 0   30  glidein
    1 idle      glideway   1  1000 0   30  glidein
    1 idle      others    12 12288 0    0  wide, with its sidecar
    1 idle      others     1  4096 2    0  more-gpus
    1 held      others     1   256 0    0  no-image
    1 held      others     1   512 0    0  gated
    1 succeeded others     1   512 0    5  succeeds
    1 failed    others     1   512 0    5  fails
    """,
    "lsf": """
    1 running   normal     4  2048 0   60  plain
    1 running   gpu        2  3072 3  120  gpus
    1 running   normal     1   500 0   20  throttled
    1 running   normal     1  1000 0   30  glidein
    1 idle      night      1  1000 0   30  glidein
    1 idle      normal    24 12288 0 1440  wide, on three hosts
    2 held      normal     1   500 0   20  throttled
    1 held      normal     1   700 0   10  suspended
    1 held      normal     1   500 0   41  held
    1 held      normal     1   500 0   42  dependent
    1 held      normal     1   500 0   43  later
    1 succeeded normal     1   500 0    5  succeeds
    1 failed    normal     1   500 0    5  fails
    1 unstarted normal     1   500 0    5  cancelled
    """,
    "pbs-states": """
    1 running   workq      2  2048 0   60  0
    1 running   workq      4  5120 2  120  1, of several chunks
    1 running   workq      1  1024 0    0  2
    1 running   workq      1     0 0    0  9, routed there
    1 idle      workq     24 12288 0  600  3
    1 idle      stopped    2     0 1    0  8
    1 idle      stuck      6  2048 2    0  10
    1 idle      disabled   1     0 4    0  11
    1 idle      workq     14  2048 0    0  12
    1 idle      stuck     14     0 0    0  13
    1 idle      stuck      3  3072 0    0  14
    3 held      workq      1     0 0    0  4 held, 5 for later, 6 dependent
    1 held      workq      1  1024 0    0  7, suspended
    """,
}

# running, idle and held tasks; the (CPUs, MB, GPUs) that the running and the idle ones ask for
QUEUES = {
    "slurm": (7, 7, 9, (9, 8348, 3), (19, 21384, 2)),
    "gridengine": (7, 7, 10, (10, 9444, 3), (19, 19384, 2)),
    "htcondor": (8, 9, 7, (8, 8448, 3), (42, 44008, 2)),
    "kubernetes": (3, 3, 2, (4, 6120, 3), (14, 17384, 2)),
    "lsf": (4, 2, 6, (8, 6620, 3), (25, 13288, 0)),
    "pbs-states": (4, 7, 4, (8, 8192, 2), (64, 19456, 7)),
    "pbs-arrays": (8, 7, 18, (17, 2048, 0), (14, 3072, 0)),
    "pbs-history": (1, 0, 0, (2, 0, 0), (0, 0, 0)),
    "pbs-reservations": (2, 1, 0, (3, 1024, 1), (6, 4096, 0)),
    "pbs-odd-env": (0, 0, 2, (0, 0, 0), (0, 0, 0)),
    "pbs-odd-env-v23": (0, 0, 2, (0, 0, 0), (0, 0, 0)),
    "pbs-odd-names-v23": (0, 0, 12, (0, 0, 0), (0, 0, 0)),
    "pbs-odd-attributes-v23": (0, 0, 11, (0, 0, 0), (0, 0, 0)),
    "pbs-vnodes": (0, 0, 0, (0, 0, 0), (0, 0, 0)),
    "pbs-deleted-array": (1, 0, 0, (1, 0, 0), (0, 0, 0)),
    "pbs-deleted-array-v23": (1, 0, 0, (1, 0, 0), (0, 0, 0)),
    "pbs-partly-run-arrays": (4, 2, 16, (7, 0, 0), (2, 0, 0)),
    "pbs-empty": (0, 0, 0, (0, 0, 0), (0, 0, 0)),
    "torque-states": (4, 10, 9, (9, 4096, 2), (36, 3072, 0)),
    "torque-odd-env": (0, 0, 2, (0, 0, 0), (0, 0, 0)),
}
# These queues also have a glidein that waits, and the finished jobs "succeeds" and "fails".
RUNNING_GLIDEINS = {"slurm": 2, "gridengine": 2, "htcondor": 2, "kubernetes": 1, "lsf": 1}


def sections(name):
    return summarize(read(name), site="testbed")


def outcome(job):
    if job.state is not State.ENDED:
        return str(job.state)
    return "succeeded" if job.succeeded else "failed" if job.started_at else "unstarted"


def utc(clock):
    return datetime.fromisoformat(f"2026-12-26 {clock}").replace(tzinfo=UTC).timestamp()


def test_each_batch_system_has_a_recording_and_each_recording_a_test():
    assert {name.partition("-")[0] for name in QUEUES} == set(SCHEDULERS.built_in) - {"local"}
    recorded = {file.parent.name for file in FOLDER.glob("*/commands.txt")}
    assert recorded == {*QUEUES, "pbs-server-stopped"}


def test_a_command_that_was_not_recorded_fails_the_test():
    runner = RecordingRunner("replay", Recording(FOLDER / "torque-states"))
    assert runner.run(["pbsnodes", "-x"], env={"TZ": "UTC0"}).startswith("<Data>")
    for command, env in (["pbsnodes"], {"TZ": "UTC0"}), (["pbsnodes", "-x"], {}):
        with pytest.raises(AssertionError, match="has no answer"):
            runner.run(command, env=env)


@pytest.mark.parametrize("name", JOBS)
def test_every_job_has_its_state_partitions_and_size(name):
    expected, found = Counter(), Counter()
    for count, state, partitions, *numbers in map(str.split, JOBS[name].strip().splitlines()):
        expected[state, partitions, *map(int, numbers[:4])] += int(count)
    for job in read(name).jobs:
        size = job.cpus, job.memory_mb, job.gpus, job.walltime / 60
        found[outcome(job), ",".join(sorted(job.partitions)), *size] += job.count
    assert +found == expected


@pytest.mark.parametrize("name", QUEUES)
def test_the_queue_is_read_whole_and_adds_up(name):
    snapshot, jobs = read(name), sections(name)[0].jobs
    assert (snapshot.notes, snapshot.all_users) == ([], True)
    assert len({job.id for job in snapshot.jobs}) == len(snapshot.jobs)
    requested = astuple(jobs.requested.running), astuple(jobs.requested.idle)
    assert (jobs.running, jobs.idle, jobs.held, *requested) == QUEUES[name]


@pytest.mark.parametrize(
    ("name", "partition", "total", "free"),
    [
        ("slurm", None, (24, 40000, 4), (7, 22952, 1)),
        ("slurm", "main", (16, 32000, 4), (7, 22952, 1)),
        ("slurm", "gpu", (24, 40000, 4), (7, 22952, 1)),
        ("slurm", "closed", (16, 32000, 4), (0, 0, 0)),
        ("gridengine", None, (18, 32768, 4), (5, 22624, 1)),
        ("htcondor", None, (12, 24576, 4), (4, 16128, 1)),
        ("htcondor", "main", (8, 16384, 0), (1, 11008, 0)),
        ("htcondor", "gpu", (4, 8192, 4), (3, 5120, 1)),
        ("kubernetes", None, (22, 45056, 4), (6, 17176, 1)),
        ("lsf", None, (32, 131072, 4), (15, 81768, 1)),
        ("lsf", "normal", (24, 98304, 0), (9, 61288, 0)),
        ("lsf", "gpu", (8, 32768, 4), (6, 20480, 1)),
        ("lsf", "night", (32, 131072, 4), (0, 0, 0)),
        ("pbs-states", None, (20, 57344, 4), (9, 41984, 2)),
        ("pbs-arrays", None, (20, 57344, 4), (3, 49152, 4)),
        ("pbs-history", None, (20, 57344, 4), (18, 57344, 4)),
        ("pbs-reservations", None, (20, 57344, 4), (9, 45056, 3)),
        ("pbs-reservations", "gpu", (8, 32768, 4), (7, 32768, 3)),
        ("pbs-reservations", "workq", (12, 24576, 0), (2, 12288, 0)),
        ("pbs-empty", None, (2, 24103, 0), (2, 24103, 0)),
        ("torque-states", None, (20, 72309, 4), (8, 44110, 2)),
    ],
)
def test_capacity(name, partition, total, free):
    site, partitions = sections(name)
    amounts = astuple((partitions[partition] if partition else site).capacity)
    assert tuple(amount.total for amount in amounts) == total
    assert tuple(amount.free for amount in amounts) == free


@pytest.mark.parametrize(
    ("name", "closed"),
    [
        ("slurm", {"closed"}),
        ("gridengine", {"side"}),
        ("lsf", {"night"}),
        ("pbs-states", {"stopped", "stuck"}),
        ("torque-states", {"stopped", "stuck"}),
    ],
)
def test_partitions_that_start_nothing_are_closed(name, closed):
    assert {label for label, section in sections(name)[1].items() if section.closed} == closed


@pytest.mark.parametrize("name", RUNNING_GLIDEINS)
def test_our_glideins_are_told_from_all_other_jobs(name):
    glideins = sections(name)[0].glideins
    assert (glideins.running, glideins.idle, glideins.held) == (RUNNING_GLIDEINS[name], 1, 0)
    assert summarize(read(name), site="another")[0].glideins.running == 0
    assert not any(job.label for job in read(name).jobs if not job.own)


@pytest.mark.parametrize("name", RUNNING_GLIDEINS)
def test_times_are_in_order_and_within_the_recording(name):
    reading, snapshot = Recording(FOLDER / name).reading, read(name)
    for job in snapshot.jobs:
        times = [job.submitted_at, *filter(None, (job.started_at, job.ended_at)), snapshot.time]
        assert sorted(times) == times, job
        assert reading.ended_since <= times[0] <= times[-1] <= reading.time, job
        assert job.started_at or job.state is not State.RUNNING
        assert bool(job.ended_at) == (job.state is State.ENDED)


@pytest.mark.parametrize("name", RUNNING_GLIDEINS)
def test_finished_jobs_have_their_tool_and_run_time(name):
    ran = {job.tool_text: job for job in read(name).jobs if job.started_at and job.ended_at}
    assert {tool: job.succeeded for tool, job in ran.items()} == {"succeeds": True, "fails": False}
    assert 3 <= ran["succeeds"].ended_at - ran["succeeds"].started_at <= 6  # `sleep 3`


@pytest.mark.parametrize(
    ("name", "shortest", "longest"), [("lsf", 300, 600), ("pbs-states", 10, 11)]
)
def test_idle_times(name, shortest, longest):
    jobs = sections(name)[0].jobs
    assert (jobs.min_idle_time, jobs.max_idle_time) == (shortest, longest)


@pytest.mark.parametrize(
    ("table", "usable"),
    [
        ('tolerations = ["team"]', {"n1", "n2", "tainted"}),
        ('tolerations = ["other", "team=physics:NoSchedule"]', {"n1", "n2", "tainted"}),
        ('tolerations = ["team=biology", "team:NoExecute"]', {"n1", "n2"}),
        ('tolerations = ["team"]\nnode_selector = { pool = "batch" }', {"tainted"}),
    ],
)
def test_tolerations_and_selectors_choose_the_kubernetes_nodes(tmp_path, table, usable):
    (file := tmp_path / "site.toml").write_text(f'scheduler = "kubernetes"\n[kubernetes]\n{table}')
    assert {node.name for node in replay("kubernetes", file).nodes if node.usable} == usable


def test_pbs_history_agrees_with_the_accounting_log():
    ended = [job for job in read("pbs-history").jobs if job.state is State.ENDED]
    assert {job.id: outcome(job) for job in ended if not job.started_at} == {"27.head": "unstarted"}
    logged = {
        "24[1].head": ("succeeded", utc("09:59:26"), utc("09:59:31")),
        "24[2].head": ("failed", utc("09:59:31"), utc("09:59:32")),
        "24[3].head": ("succeeded", utc("09:59:39"), utc("09:59:43")),
        "24[4].head": ("succeeded", utc("09:59:43"), utc("09:59:47")),
        "25.head": ("succeeded", utc("09:59:26"), utc("09:59:29")),
        "26.head": ("failed", utc("09:59:27"), utc("09:59:27")),
        "28.head": ("failed", utc("09:59:27"), utc("09:59:33")),
        "29.head": ("failed", utc("09:59:27"), utc("09:59:39")),
    }
    assert {j.id: (outcome(j), j.started_at, j.ended_at) for j in ended if j.started_at} == logged


@pytest.mark.parametrize(
    ("name", "array", "tasks"),
    [
        ("pbs-arrays", "15", {"running": 2, "idle": 3}),
        ("pbs-arrays", "16", {"running": 2, "held": 4}),
        ("pbs-arrays", "17", {"running": 1, "held": 3}),
        ("pbs-arrays", "18", {"held": 3}),
        ("pbs-arrays", "19", {"held": 3}),
        ("pbs-arrays", "20", {"held": 2}),
        ("pbs-arrays", "21", {"running": 2, "idle": 2, "ended": 3}),
        ("pbs-arrays", "22", {"running": 1, "held": 3}),
        ("pbs-arrays", "23", {"idle": 2}),
        ("torque-states", "13", {"idle": 2, "held": 3}),
        ("torque-states", "14", {"idle": 4}),
        ("torque-states", "15", {"held": 2}),
    ],
)
def test_an_arrays_tasks_follow_its_throttle_and_holds(name, array, tasks):
    found = Counter()
    for job in read(name).jobs:
        if job.array_id == f"{array}[].head":
            found[job.state] += job.count
    assert found == tasks


def test_pbs_job_names_that_look_like_numbers_stay_text():
    names = "1e5 007 inf nan 0x1F true null 1.50 -5 +5 .5 1e999"
    assert " ".join(job.label for job in read("pbs-odd-names-v23").jobs) == names


@pytest.mark.parametrize("name", ["pbs-odd-env", "pbs-odd-env-v23", "torque-odd-env"])
def test_odd_variables_do_not_hide_whose_job_it_is(name):
    assert [job.own for job in read(name).jobs] == [True, False]


def test_a_stopped_pbs_server_is_not_an_empty_queue():
    with pytest.raises(SchedulerError, match="cannot connect to server head"):
        replay("pbs-server-stopped")
