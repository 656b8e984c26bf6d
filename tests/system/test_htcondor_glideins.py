"""Submitting and cancelling on a real schedd, as an ordinary user."""

import time

import pytest
from msgspec.structs import replace

from glideway.client.snapshot import State
from glideway.common.errors import RejectedError, SchedulerError
from glideway.common.messages.glideins import Shape
from tests.client.schedulers.launches import ODD_NAME, launch, logs, queued
from tests.support import eventually
from tests.system.htcondor import condor, condor_q, configured
from tests.system.htcondor import pool as pool
from tests.system.pilot import AsPilot, schedd_access


@pytest.fixture
def schedd(pool):
    with AsPilot("htcondor", SECRET="leak") as adapter:
        yield adapter


def test_a_site_can_insist_on_channel_binding_and_use_a_token(pool):
    strict = {"_CONDOR_SEC_FS_ENFORCE_CHANNEL_BINDING": "true"}
    with AsPilot("htcondor", **strict) as adapter, pytest.raises(SchedulerError, match="AUTHENT"):
        adapter.read(None)
    with AsPilot("htcondor", **strict, **schedd_access(pool.folder)) as adapter:
        assert adapter.read(None).nodes == []


@pytest.fixture
def prompt_policy():
    with configured("PERIODIC_EXPR_INTERVAL = 1", "-schedd"):
        yield


def live_ids():
    return set(condor_q('strcat(ClusterId, ".", ProcId)', constraint="JobStatus != 3"))


@pytest.mark.usefixtures("prompt_policy")
def test_glideins_run_once_with_their_inputs_and_leave_logs(schedd, pool):
    token = pool.folder / f"{ODD_NAME}.token"
    token.write_text("input\n")
    glideins = launch(
        pool.folder / f"{ODD_NAME},f",
        'cat ./*.token; echo "err$SECRET" >&2; touch litter; exec sleep 600',
        count=3,
        inputs=(token,),
        directives=['+GlidewayTag = "x"', "output = x", "max_retries = 3", "+Kept = 1"],
        submit_arguments=["-append", "requirements = ProcId < 2", "max_idle=1"],
    )
    before = int(time.time())
    cluster = schedd.submit(glideins)
    waiting = queued(schedd, glideins, State.IDLE)
    assert condor_q("Kept") == ["1"] * len(waiting) == ["1"] * 3
    pool.start_worker()
    eventually(lambda: logs(glideins).count("input\nerr\n") == 2, timeout=90)

    schedd.cancel_pending(waiting)
    assert live_ids() == {f"{cluster}.0", f"{cluster}.1"}
    first, second = sorted(queued(schedd, glideins), key=lambda job: job.id)
    assert before <= first.started_at <= time.time()
    condor("condor_suspend", first.id)
    eventually(lambda: condor_q("ProcId", constraint="JobStatus == 7"))
    assert first in queued(schedd, glideins)
    condor("condor_continue", first.id)

    condor("condor_vacate_job", second.id)
    eventually(lambda: live_ids() == {first.id}, timeout=90)
    schedd.remove([first, second])
    eventually(lambda: not condor_q("ProcId"), timeout=60)
    schedd.remove([first])
    assert logs(glideins).count("input\nerr\n") == 2
    assert not (glideins.log_dir / "litter").exists()


@pytest.mark.usefixtures("prompt_policy")
def test_the_walltime_removes_a_running_glidein(schedd, pool):
    glideins = launch(pool.folder, "echo up; exec sleep 600", shape=Shape(1, 100, walltime=5))
    cluster = schedd.submit(glideins)
    pool.start_worker()
    eventually(lambda: not condor_q("ProcId"), timeout=120)
    lifetime = "EnteredCurrentStatus - JobCurrentStartDate"
    ending = eventually(lambda: condor("condor_history", cluster, "-af", "JobStatus", lifetime))
    status, seconds = map(int, ending.split())
    assert status == 3
    assert seconds > 5


def test_only_the_named_glideins_are_cancelled(schedd, pool):
    glideins = launch(pool.folder, count=2001)
    cluster = schedd.submit(glideins)
    pilots = pool.submit(count=5)
    [group] = [job for job in schedd.read(None).jobs if job.array_id == pilots]
    assert (group.label, group.count) == ("sleep", 5)
    kept, *jobs = queued(schedd, glideins)
    strays = [group, replace(group, label=glideins.tag), replace(kept, label="glideway.other")]
    schedd.remove(strays)
    schedd.cancel_pending(jobs)
    assert kept.array_id == cluster
    assert live_ids() == {kept.id, *(f"{pilots}.{n}" for n in range(5))}


@pytest.mark.parametrize(
    "line", ["requirements = (((", "requirements = $CHOICE(ProcId, true, 1 +)"]
)
def test_a_refusal_leaves_no_job_even_if_only_a_later_one_is_bad(schedd, pool, line):
    with pytest.raises(RejectedError, match=r"(?i)requirements"):
        schedd.submit(launch(pool.folder, count=2, directives=[line]))
    assert not condor_q("ProcId")
