"""Submitting and cancelling, with the faults and races that real Slurm does not show on demand."""

import itertools
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glideway.client.schedulers.slurm.adapter import Slurm
from glideway.client.settings import ClientSettings
from glideway.common.errors import RejectedError, SchedulerError
from glideway.common.messages.glideins import Shape
from glideway.common.runner import CommandError, Runner
from tests.client.schedulers.launches import launch
from tests.client.schedulers.standins import Cluster, stand_in
from tests.support import write_command


@pytest.fixture
def submit(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))

    def submit(sbatch=None, timeout=30, **options):
        if sbatch:
            write_command(tmp_path, "sbatch", sbatch)
        return Slurm(ClientSettings(), Runner(timeout)).submit(launch(tmp_path, **options))

    return submit


@pytest.mark.parametrize(
    "reply",
    [
        "4711",
        "4711;west",
        "4711 west",
        "Submitted batch job 4711 on cluster west",
        "90% used\n4711",
    ],
)
def test_replies(submit, reply):
    assert submit(f"echo '{reply}'") == "4711"


@pytest.mark.parametrize(
    ("sbatch", "sure"),
    [
        (None, True),
        ("echo 'Invalid account or account/partition combination specified' >&2; exit 1", True),
        ("echo 'Socket timed out on send/recv operation' >&2; exit 1", False),
        ("echo 'warning: invalid qos, using normal\nUnexpected message' >&2; exit 1", False),
        ("echo 'invalid partition' >&2; kill -9 $$", False),
        ("echo 4711; no-such-command", False),
        ("echo done", False),
    ],
)
def test_rejected_only_when_surely_nothing_was_queued(submit, sbatch, sure):
    with pytest.raises(SchedulerError) as caught:
        submit(sbatch)
    assert isinstance(caught.value, RejectedError) == sure


def test_a_timeout_leaves_the_outcome_unknown(submit):
    with pytest.raises(CommandError, match="no answer"):
        submit("echo 4711; /bin/sleep 600", timeout=0.3)


@pytest.mark.parametrize("word", ["--array=1-9", "--arr=1-9", "-a1-9", "-Ha1", "-Mwest", "hetjob"])
def test_site_options_that_would_spoil_the_count_are_refused(submit, word):
    for options in {"directives": [f"#SBATCH {word}"]}, {"submit_arguments": [word]}:
        with pytest.raises(RejectedError, match=next(iter(options))):
            submit("echo 1", **options)


def test_render_shows_the_size_and_changes_nothing(tmp_path):
    glideins = launch(tmp_path / "logs", shape=Shape(4, 1000, 0, 2, 90), submit_arguments=["-Aa"])
    text = Slurm(ClientSettings(), Runner(1)).render(glideins)
    assert {"--cpus-per-task=4", "--mem=1050M", "--gres=gpu:2", "--time=2", "-Aa"} < {*text.split()}
    assert not glideins.log_dir.exists()


def waiting(names):
    """The stand-in with a single job of each name, its adapter, and the jobs as that read them."""
    system = stand_in("slurm", Cluster())
    for name in names:
        system.cluster.add("idle", own=True, name=name)
    slurm = Slurm(ClientSettings(), system)
    jobs = slurm.read(None).jobs
    system.calls.clear()
    return system, slurm, jobs


@given(st.lists(st.integers(0, 7), max_size=5))
def test_a_glidein_survives_whenever_it_starts(starts):
    system, slurm, jobs = waiting(["tag"] * len(starts))
    tasks, steps = system.cluster.tasks, itertools.count()

    def step(*_):
        now = next(steps)
        for task, start in zip(tasks, starts, strict=True):
            if start == now:
                system.cluster.start(task)

    system.before_call = system.before_signal = step
    slurm.cancel_pending(jobs)
    assert all(task.state == ("running" if task.started_at else "cancelled") for task in tasks)
    assert system.held.isdisjoint(str(task.number) for task in tasks if task.started_at)


def test_nothing_is_cancelled_without_a_hold():
    def refuse(command):
        if command[0] == "scontrol":
            raise CommandError("scontrol", "exited with code 1", 1, "Access denied")

    system, slurm, jobs = waiting(["tag"])
    system.before_call = refuse
    with pytest.raises(SchedulerError, match="Access denied"):
        slurm.cancel_pending(jobs)
    assert system.cluster.tasks[0].state == "idle"


@pytest.mark.parametrize("tags", [1, 10, 2000])
def test_two_thousand_jobs_take_few_short_commands(tags):
    system, slurm, jobs = waiting(f"tag{number % tags}" for number in range(2000))
    slurm.cancel_pending(jobs)
    assert {task.state for task in system.cluster.tasks} == {"cancelled"}
    assert len(system.calls) <= 14
    assert max(len(" ".join(command)) for command in system.calls) < 20_000
    for command in system.calls:
        if command[0] == "scancel":
            assert f"--user={os.getuid()}" in command
            assert any(word.startswith("--name=tag") for word in command) == (tags <= 10)
