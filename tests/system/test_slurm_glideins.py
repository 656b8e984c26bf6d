"""Submitting and cancelling on real Slurm, as an ordinary user."""

import os
import time

import pytest
from msgspec.structs import replace

from glideway.client.snapshot import State
from glideway.common.errors import RejectedError
from glideway.common.messages.glideins import Shape
from tests.client.schedulers.launches import ODD_NAME, launch, logs, queued
from tests.support import eventually, write_command
from tests.system.pilot import AsPilot
from tests.system.pilot import folder as folder
from tests.system.slurm import run, sbatch, slurm_queue, squeue, wait_until_running  # noqa: F401

pytestmark = pytest.mark.usefixtures("slurm_queue")

HABITS = {
    "SBATCH_ARRAY_INX": "1-9",
    "SBATCH_JOB_NAME": "other",
    "SCANCEL_PARTITION": "none",
    "SLURM_OUTER": "leak",
    "SECRET": "leak",
}


@pytest.fixture
def slurm(folder):
    with AsPilot("slurm", PATH=f"{folder}/bin:{os.environ['PATH']}", **HABITS) as adapter:
        yield adapter


@pytest.mark.parametrize("count", [1, 2])
def test_label_count_and_logs_win_over_the_site(slurm, folder, count):
    glideins = launch(
        folder / ODD_NAME,
        'echo "$PWD $SECRET$SLURM_OUTER"; echo err >&2; sleep 600',
        count,
        directives=["#SBATCH -J x --requeue -o /dev/null -e /dev/null --comment=kept"],
        submit_arguments=["--job-name", "y", "--requeue"],
    )
    before = int(time.time())
    job_id = slurm.submit(glideins)
    eventually(lambda: logs(glideins) == ["/tmp \nerr\n"] * count, timeout=60)
    jobs = queued(slurm, glideins)
    assert [(job.origin, job.memory_mb) for job in jobs] == [(job_id, 105)] * count
    assert all(before <= job.started_at <= time.time() for job in jobs)
    shown = run("scontrol", "show", "job", job_id).split()
    assert {"Requeue=0", "Comment=kept", "TimeLimit=00:10:00"} <= set(shown)
    assert ("ArrayTaskId=0" in shown) == (count > 1)

    slurm.remove([job for job in jobs if job.id == job_id])  # the task with the array's own id
    eventually(lambda: len(queued(slurm, glideins)) == count - 1, timeout=60)
    assert len(squeue("--states=RUNNING")) == count - 1
    slurm.remove(jobs)
    eventually(lambda: not squeue(), timeout=60)
    slurm.remove(jobs)


@pytest.mark.parametrize(
    "options",
    [{"queue": "absent"}, {"directives": ["#SBATCH --nonsense"]}, {"shape": Shape(1, 10**6)}],
)
def test_refusals(slurm, folder, options):
    with pytest.raises(RejectedError):
        slurm.submit(launch(folder, **options))
    assert not squeue()


def test_part_of_an_array_is_cancelled_from_the_top_and_no_other_job(slurm, folder):
    glideins = launch(folder, count=6, queue="closed")
    array = slurm.submit(glideins)
    theirs = sbatch("-pclosed", f"-J{glideins.tag}", as_pilot=False)
    untagged = sbatch("-pclosed")
    [row] = queued(slurm, glideins)
    assert row.started_at == 0
    strays = [replace(row, id=job_id, array_id="") for job_id in (theirs, untagged)]
    slurm.cancel_pending([replace(row, count=4), *strays])
    slurm.remove(strays)
    assert set(squeue()) == {f"{array}_0", f"{array}_1", theirs, untagged}
    assert [(job.state, job.count) for job in queued(slurm, glideins)] == [(State.IDLE, 2)]
    run("scontrol", "uhold", f"{array}_0")
    slurm.cancel_pending(queued(slurm, glideins))
    assert set(squeue()) == {theirs, untagged}


def test_a_task_that_starts_just_before_the_hold_survives(slurm, folder):
    glideins = launch(folder, count=3, queue="closed", shape=Shape(16, 100, walltime=600))
    array = slurm.submit(glideins)
    start_one = f"""[ "$1" != uhold ] || {{
        until /usr/bin/scontrol update job={array} partition=main; do sleep 0.1; done
        until squeue -h -t RUNNING | grep -q .; do sleep 0.1; done; }}"""
    write_command(folder / "bin", "scontrol", f'{start_one}\nexec /usr/bin/scontrol "$@"')
    slurm.cancel_pending(queued(slurm, glideins))
    assert squeue() == squeue("--states=RUNNING") == [f"{array}_0"]
    assert "Priority=0" not in run("scontrol", "show", "job", f"{array}_0").split()


def test_remove_also_ends_the_tasks_that_started_since_the_reading(slurm, folder):
    glideins = launch(folder, count=3, queue="closed", shape=Shape(16, 100, walltime=600))
    array = slurm.submit(glideins)
    jobs = queued(slurm, glideins)
    # Slurm may answer "try again" while it is busy with the job.
    eventually(lambda: run("scontrol", "update", f"job={array}", "partition=main") == "")
    wait_until_running(1)
    slurm.remove(jobs)
    eventually(lambda: not squeue(), timeout=60)


def test_two_thousand_tasks(slurm, folder):
    glideins = launch(folder, count=2001, queue="closed")
    array = slurm.submit(glideins)
    slurm.cancel_pending([replace(job, count=2000) for job in queued(slurm, glideins)])
    assert squeue() == [f"{array}_0"]
