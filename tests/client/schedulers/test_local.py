import contextlib
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from glideway.client.schedulers.local import execution, table
from glideway.client.schedulers.local.adapter import Local
from glideway.client.schedulers.local.model import EndReason, JobSpec, Phase
from glideway.client.schedulers.local.queue import MAX_QUEUED_JOBS, LocalQueue
from glideway.client.schedulers.local.settings import LocalSettings
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import State
from glideway.common.errors import SchedulerError
from glideway.common.messages.report import Resources
from glideway.common.runner import Runner
from tests.support import eventually, glideway, glideway_json

SIZE = LocalSettings(cpus=4, memory=1000, gpus=1)
# Each child hides in another way, and notes its process id.
FAMILY = """
import os, subprocess, time
def child(script, **options):
    shell = subprocess.Popen(["/bin/sh", "-c", script], stdout=subprocess.PIPE, **options)
    return int(shell.stdout.readline())
orphan, own = "/bin/sleep 600 & echo $!", "echo $$; exec /bin/sleep 600"
pids = [child(orphan, env={}), child(orphan, start_new_session=True), os.getpid()]
pids.append(child(own, env={}, start_new_session=True))
print(*pids, "ready", flush=True)
time.sleep(600)
"""


@pytest.fixture
def queue(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    queue = LocalQueue(tmp_path / "state", SIZE)
    yield queue
    queue.cancel(job.id for job in queue.read()[1])
    eventually(lambda: not queue.is_active())
    for log in queue.folder.glob("*.log"):
        assert log.read_text() == ""


def shell(queue, script, cpus=1, count=1, hold=False, **spec):
    spec = JobSpec(command=("sh", "-c", script), resources=Resources(cpus), **spec)
    return queue.submit(spec, count=count, hold=hold)


def until(name):
    return f"until [ -e {name} ]; do sleep 0.05; done"


def states(queue):
    return [job.state for job in queue.read(0)[1]]


def all_ended(queue):
    eventually(lambda: not queue.read()[1], timeout=60)
    return queue.read(0)[1]


def ready(queue, job_id):
    """What the job printed before the word "ready"."""
    file = queue.output_file(job_id)
    eventually(lambda: file.exists() and "ready" in file.read_text())
    return [psutil.Process(int(pid)) for pid in file.read_text().split()[:-1]]


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def kill(*processes):
    for process in processes:
        process.kill()
    eventually(lambda: all(map(is_gone, processes)))


def test_an_unused_folder_reads_as_empty_and_stays_unused(tmp_path):
    local = Local(ClientSettings(state_dir=tmp_path / "state"), Runner(5))
    snapshot = local.read(0)
    assert snapshot.jobs == local.queue.cancel([1]) == local.queue.release([1]) == []
    [node] = snapshot.nodes
    assert node.total == node.unused
    assert node.total.memory_mb == psutil.virtual_memory().total >> 20
    assert not (tmp_path / "state").exists()


def test_the_snapshot_shows_each_state_and_what_is_free(queue):
    shell(queue, "true")
    [ended] = all_ended(queue)
    big = JobSpec(command=("sleep", "600"), name="a label", resources=Resources(3, 600, 1))
    queue.submit(big, count=2)
    shell(queue, "true", hold=True)
    eventually(lambda: Phase.RUNNING in states(queue))
    local = Local(ClientSettings(state_dir=queue.folder.parent, tables={"local": SIZE}), Runner(5))
    snapshot = local.read(ended.ended_at)
    expected = [State.ENDED, State.RUNNING, State.IDLE, State.HELD]
    assert [job.state for job in snapshot.jobs] == expected
    idle = snapshot.jobs[2]
    assert (idle.label, idle.cpus, idle.memory_mb, idle.gpus) == ("a label", 3, 600, 1)
    assert ended.ended_at - 1 < idle.eligible_at <= snapshot.time
    assert snapshot.nodes[0].unused == Resources(1, 400, 0)
    assert len(local.read(None).jobs) == len(local.read(snapshot.time).jobs) == 3


def test_a_script_gets_its_arguments_environment_and_folder(queue, tmp_path):
    script = '#!/bin/sh\necho "$1|$WORD|$GLIDEWAY_LOCAL_JOB_ID|$(pwd -P)"; echo oh >&2; exit 7'
    argument = os.fsdecode(b"$(x); \xff")
    queue.submit(JobSpec(script=script, command=(argument,), environment={"WORD": "a b"}))
    [job] = all_ended(queue)
    assert (job.outcome, job.exit_code) == (EndReason.EXITED, 7)
    assert job.submitted_at <= job.started_at <= job.ended_at
    assert queue.output_file(1).read_bytes() == os.fsencode(f"{argument}|a b|1|{tmp_path}\noh\n")


def test_a_job_that_cannot_start_fails_alone(queue):
    queue.submit(JobSpec(command=("no-such-program",)))
    shell(queue, "true", folder="no-such-folder")
    shell(queue, "true")
    assert [job.exit_code for job in all_ended(queue)] == [127, 126, 0]
    assert "no-such-folder" in queue.output_file(2).read_text()


def test_small_jobs_do_not_overtake_a_big_one(queue, tmp_path):
    shell(queue, until("go"))
    shell(queue, "true", cpus=4)
    shell(queue, "true")
    eventually(lambda: states(queue) == [Phase.RUNNING, Phase.IDLE, Phase.IDLE])
    (tmp_path / "go").touch()
    first, big, small = all_ended(queue)
    assert first.ended_at <= big.started_at <= big.ended_at <= small.started_at


def test_a_held_job_waits_from_its_release(queue):
    ids = shell(queue, "true", hold=True)
    assert not queue.is_active()
    assert queue.release([*ids, 99]) == ids
    [job] = all_ended(queue)
    assert job.eligible_at > job.submitted_at


@pytest.mark.parametrize(
    ("spec", "count", "problem"),
    [
        ({"resources": Resources(5)}, 1, "never start"),
        ({"resources": Resources(1, 1001)}, 1, "never start"),
        ({"resources": Resources(1, 0, 2)}, 1, "never start"),
        ({"resources": Resources(0)}, 1, "one CPU"),
        ({"walltime": 0}, 1, "walltime"),
        ({"name": "a\nb"}, 1, "printable"),
        ({"command": ()}, 1, "nothing to run"),
        ({}, MAX_QUEUED_JOBS + 1, "at most"),
    ],
)
def test_impossible_jobs_are_refused(queue, spec, count, problem):
    with pytest.raises(SchedulerError, match=problem):
        queue.submit(JobSpec(**{"command": ("true",), **spec}), count=count)
    assert states(queue) == []


def test_a_busy_node_keeps_its_size_unless_settings_change_it(queue):
    [big] = shell(queue, "true", cpus=4, hold=True)
    assert LocalQueue(queue.folder.parent, LocalSettings()).read()[0] == Resources(4, 1000, 1)
    shrunk = LocalQueue(queue.folder.parent, LocalSettings(cpus=1))
    shrunk.release([big])
    shell(shrunk, "true")
    eventually(lambda: states(shrunk) == [Phase.IDLE, Phase.ENDED])


def test_cancel_ends_every_process_of_the_job_and_no_other(queue):
    queue.submit(JobSpec(command=(sys.executable, "-c", FAMILY)), count=2)
    family, others = ready(queue, 1), ready(queue, 2)
    assert queue.cancel([1]) == [1]
    eventually(lambda: states(queue) == [Phase.ENDED, Phase.RUNNING])
    eventually(lambda: all(map(is_gone, family)))
    assert not any(map(is_gone, others))
    assert queue.read(0)[1][0].outcome == EndReason.CANCELLED


def test_walltime_ends_a_job_that_ignores_sigterm(queue):
    shell(queue, "trap '' TERM; sleep 600", walltime=1)
    [job] = all_ended(queue)
    assert job.outcome == EndReason.TIMEOUT
    assert job.ended_at >= job.started_at + 1


def test_what_a_job_leaves_behind_is_ended(queue, tmp_path):
    shell(queue, f"env -i /bin/sleep 600 & echo $! ready; {until('go')}")
    [child] = ready(queue, 1)
    (tmp_path / "go").touch()
    eventually(lambda: is_gone(child))


def test_cancelling_only_pending_jobs_spares_those_that_started(queue, tmp_path):
    ids = shell(queue, "echo $GLIDEWAY_LOCAL_JOB_ID >>ran", count=30)
    eventually((tmp_path / "ran").exists, pause=0.01)
    cancelled = queue.cancel(ids, only_pending=True)
    jobs = all_ended(queue)
    ran = [int(line) for line in (tmp_path / "ran").read_text().split()]
    assert sorted(ran + cancelled) == ids
    assert {job.outcome for job in jobs if job.id in ran} == {EndReason.EXITED}


def test_jobs_from_many_processes_each_run_once_with_no_client_left(queue, tmp_path):
    flags = ["--state-dir", queue.folder.parent, "--count=3", "sh", "-c"]
    submit = ["local", "submit", *flags, "echo $GLIDEWAY_LOCAL_JOB_ID >>ran"]
    ran = tmp_path / "ran"
    with ThreadPoolExecutor() as pool:
        ids = "".join(pool.map(lambda _: glideway(*submit).stdout, range(5))).split()
    eventually(lambda: ran.exists() and len(ran.read_text().split()) >= 15)
    eventually(lambda: not queue.is_active())
    assert sorted(ran.read_text().split()) == sorted(set(ids))


def test_a_job_outlives_a_killed_dispatcher(queue, tmp_path):
    shell(queue, f"echo $$ ready; echo once >>ran; {until('go')}; exit 3", cpus=4)
    shell(queue, "true")
    [job] = ready(queue, 1)
    kill(job.parent().parent())
    assert not queue.is_active()
    (tmp_path / "go").touch()
    assert [job.exit_code for job in all_ended(queue)] == [3, 0]
    assert (tmp_path / "ran").read_text() == "once\n"


@pytest.mark.parametrize("victims", [1, 2], ids=["wrapper", "wrapper and dispatcher"])
def test_a_job_whose_wrapper_is_killed_is_lost_and_leaves_nothing(queue, victims):
    queue.submit(JobSpec(command=(sys.executable, "-c", FAMILY)))
    family = ready(queue, 1)
    kill(*reversed(family[2].parents()[:victims]))
    [job] = all_ended(queue)
    assert (job.outcome, job.exit_code) == (EndReason.LOST, None)
    eventually(lambda: all(map(is_gone, family)))


def test_removing_the_folder_ends_jobs_and_dispatcher(queue):
    shell(queue, "echo $$ ready; exec sleep 600")
    [job] = ready(queue, 1)
    processes = [job, *job.parents()[:2]]
    shutil.rmtree(queue.folder)
    eventually(lambda: all(map(is_gone, processes)))
    assert not queue.folder.exists()


def test_long_output_keeps_its_end(queue):
    most = execution.MAX_OUTPUT_BYTES
    trimmed = f"while [ $(wc -c <{queue.output_file(1)}) -gt {most} ]; do sleep 0.05; done"
    shell(queue, f"head -c {2 * most} /dev/zero; {trimmed}; echo last words")
    all_ended(queue)
    output = queue.output_file(1).read_bytes()
    assert len(output) <= execution.MAX_OUTPUT_BYTES
    assert output.startswith(b"[glideway: earlier output was dropped]")
    assert output.endswith(b"last words\n")


@pytest.mark.parametrize(("limit", "value"), [("MAX_ENDED_JOBS", 2), ("MAX_ENDED_OUTPUT_BYTES", 8)])
def test_history_is_bounded(queue, monkeypatch, limit, value):
    shell(queue, "echo abc", cpus=4, count=4)
    all_ended(queue)
    eventually(lambda: not queue.is_active())
    monkeypatch.setattr(table, limit, value)
    queue.cancel([])
    assert [job.id for job in queue.read(0)[1]] == [3, 4]
    assert sorted(file.name for file in (queue.folder / "jobs").iterdir()) == ["3.out", "4.out"]


def test_a_damaged_queue_is_not_an_empty_one(tmp_path):
    (tmp_path / "local").mkdir()
    (tmp_path / "local/queue.db").write_text("not a database" * 100)
    with pytest.raises(SchedulerError, match="damaged"):
        Local(ClientSettings(state_dir=tmp_path), Runner(5)).read(None)


def test_the_commands(queue, tmp_path):
    (tmp_path / "site.toml").write_text('state_dir = "state"\n[local]\ncpus = 64\n')
    site = ["--config", "site.toml"]
    flags = ["--cpus=64", "--memory=1 MB", "--walltime=1h", "--name=[b]x", "--hold", "--count=2"]
    assert glideway("local", "submit", *site, *flags, "--", "echo", "--hold").stdout == "1\n2\n"
    glideway("local", "cancel", *site, 2)
    refused = glideway("local", "release", *site, 1, 2, check=False)
    assert refused.returncode and "not held: job 2" in refused.stderr
    eventually(lambda: not queue.is_active())
    first, second = glideway_json("local", "list", *site)["jobs"]
    assert (first["exit_code"], first["walltime"], second["outcome"]) == (0, 3600, "cancelled")
    assert queue.output_file(1).read_text() == "--hold\n"
    assert "[b]x" in glideway("local", "list", *site).stdout
