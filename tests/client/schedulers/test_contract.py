"""What every adapter must do, whatever its batch system.

docs/site/schedulers/ says what is real.
"""

import sys
import time
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from glideway.client.glidein_settings import Kind
from glideway.client.monitoring.metrics import summarize
from glideway.client.plugins import SCHEDULERS
from glideway.client.schedulers.launch import Launch
from glideway.client.tags import new_tag
from glideway.common.errors import RejectedError, SchedulerError
from glideway.common.messages.glideins import Shape
from glideway.common.messages.report import Amount, Resources
from glideway.common.runner import CommandError
from tests.client.schedulers.standins import NAMES, Cluster, Machine, stand_in

ODD_NAMES = ["a b|c,d;e", '"<job_list>&\\d', "Zürich ☃", "x\n7 RUN main", "-", "1" * 200]


@pytest.fixture(params=NAMES)
def system(request):
    if request.param == "htcondor" and sys.platform != "linux":
        pytest.skip("the bindings exist only for Linux")
    return stand_in(request.param, Cluster())


@pytest.fixture
def cluster(system):
    return system.cluster


@pytest.fixture
def adapter(system, tmp_path):
    return system.adapter(tmp_path)


@pytest.fixture
def has_commands(system):
    if "commands" in system.lacks:
        pytest.skip("it runs no command that could fail, hang or be cut off")


def total(adapter):
    return summarize(adapter.read(None), "cedar")[0]


def counts(metrics):
    return metrics.running, metrics.idle, metrics.held


def launch(adapter, count=1, **kind):
    shape, logs = Shape(2, 2048, 1024, 0, 3600), adapter.settings.state_dir / "logs"
    return Launch(new_tag("cedar", "main"), Kind(**kind), "main", shape, count, "true\n", logs)


def submit(adapter, count):
    for each in [count] if adapter.has_arrays else [1] * count:
        adapter.submit(launch(adapter, each))


def our_glideins(adapter):
    jobs = adapter.read(None).jobs
    return [j for j in jobs if j.own and j.label.startswith("glideway.") and j.state != "ended"]


def test_every_adapter_is_under_contract():
    assert sorted(NAMES) == sorted(SCHEDULERS.built_in)


def test_an_empty_queue_is_empty(adapter):
    assert counts(total(adapter).jobs) == (0, 0, 0)


def test_states(adapter, system, cluster):
    blocked = {"held", "dependent", "error"} - system.lacks
    for state in ["running", "running", "idle", "done", "failed", "cancelled", *sorted(blocked)]:
        cluster.add(state)
    assert counts(total(adapter).jobs) == (2, 1, len(blocked))


def test_arrays_count_by_task(adapter, system, cluster):
    size = {"cpus": 2, "memory_mb": 2048, "gpus": 1}
    if "arrays" in system.lacks:
        tasks = [task for _ in range(25) for task in cluster.add("idle", **size)]
    else:
        tasks = cluster.add("idle", tasks=25, **size)
    for task in tasks[:2]:
        cluster.start(task)
    jobs = total(adapter).jobs
    assert counts(jobs) == (2, 23, 0)
    assert (jobs.requested.running, jobs.requested.idle) == (
        Resources(4, 4096, 2),
        Resources(46, 23 * 2048, 23),
    )


def test_a_job_is_recognised_from_submission_to_end(adapter, system, cluster):
    tasks = cluster.add("idle", tasks=None if "arrays" in system.lacks else 3)
    origins = {job.origin for job in adapter.read(cluster.now - 900).jobs}
    cluster.start(tasks[0])
    assert {job.origin for job in adapter.read(cluster.now - 900).jobs} == origins
    tasks[0].state, tasks[0].ended_at = "done", cluster.now
    assert {job.origin for job in adapter.read(cluster.now - 900).jobs} == origins


def test_finished_jobs(system, cluster, tmp_path):
    (done,), _ = cluster.add("done", name="bwa_mem"), cluster.add("failed", name="other")
    jobs = system.adapter(tmp_path, tool_attribute="name").read(cluster.now - 120).jobs
    assert sorted((job.state, job.succeeded) for job in jobs) == [("ended", False), ("ended", True)]
    (job,) = (job for job in jobs if job.succeeded)
    times = job.submitted_at, job.started_at, job.ended_at
    assert times == pytest.approx((done.submitted_at, done.started_at, done.ended_at), abs=60)
    assert "bwa_mem" in job.tool_text


def test_capacity_with_gpus(adapter, system, cluster):
    if "machines" not in system.lacks:
        cluster.machines.append(Machine("n2", 16, 32768, 2, closed=True))
    cluster.add("running", cpus=4, memory_mb=8192, gpus=1)
    capacity, machines = total(adapter).capacity, cluster.machines
    assert capacity.cpus == Amount(sum(m.cpus for m in machines), 60)
    assert capacity.gpus == Amount(sum(m.gpus for m in machines), 3)
    assert capacity.memory_mb == Amount(sum(m.memory_mb for m in machines), 262144 - 8192)


@pytest.mark.parametrize("name", ODD_NAMES, ids=range(len(ODD_NAMES)))
def test_no_name_changes_a_count(adapter, cluster, name):
    cluster.add("idle", name=name)
    cluster.add("running", name=name, own=True)
    section = total(adapter)
    assert (counts(section.jobs), counts(section.glideins)) == ((1, 1, 0), (0, 0, 0))


@pytest.mark.parametrize("zone", ["UTC", "America/Chicago", "Pacific/Auckland"])
@pytest.mark.parametrize("moment", ["2027-01-01 00:10", "2028-02-29 08:20", "2027-07-01 12:00"])
def test_idle_time_in_any_zone_and_across_new_year(adapter, cluster, monkeypatch, zone, moment):
    cluster.now = int(datetime.fromisoformat(moment).replace(tzinfo=ZoneInfo(zone)).timestamp())
    cluster.add("idle", age=1200)
    with monkeypatch.context() as patch:
        patch.setenv("TZ", zone)
        patch.setattr(time, "time", lambda: cluster.now)
        time.tzset()
        try:
            assert total(adapter).jobs.max_idle_time == 1200
        finally:
            patch.undo()
            time.tzset()


def test_calls_do_not_grow_with_the_queue(adapter, system, cluster):
    made = []
    for _ in range(2):
        for state in ("idle", "running", "done") * (1 if not made else 100):
            cluster.add(state, own=True)
        system.calls.clear()
        adapter.read(cluster.now - 120)
        made.append(len(system.calls))
    assert made[1] <= made[0] <= 8


@pytest.mark.parametrize("code", [1, None], ids=["fails", "hangs"])
@pytest.mark.usefixtures("has_commands")
def test_a_command_that_fails_never_shortens_the_queue(adapter, system, cluster, code):
    for state in ("idle", "running", "running"):
        cluster.add(state)
    adapter.read(None)
    calls = len(system.calls)
    for failing in range(calls):

        def fail(command, failing=failing):
            if len(system.calls) == failing:
                system.calls.append(command)
                raise CommandError(command[0], "failed", code, "cannot connect")

        system.calls.clear()
        system.before_call = fail
        assert_whole_or_unknown(adapter, (2, 1, 0))


@pytest.mark.usefixtures("has_commands")
def test_cut_off_output_never_shortens_the_queue(adapter, system, cluster):
    for state in ("idle", "running", "idle", "running", "idle"):
        cluster.add(state)
    for share in (0, 0.1, 0.37, 0.5, 0.81, 0.97):
        system.edit_output = lambda output, share=share: output[: int(len(output) * share)]
        assert_whole_or_unknown(adapter, (2, 3, 0))


def assert_whole_or_unknown(adapter, expected):
    try:
        assert counts(total(adapter).jobs) == expected
    except SchedulerError as error:
        assert str(error)


def test_glideins_come_back_with_their_tag(adapter, system, cluster):
    if "other users" not in system.lacks:
        cluster.add("idle", name=new_tag("cedar", "main"))  # another user's, with a name like ours
    submit(adapter, 3)
    cluster.start(cluster.tasks[-1])
    assert counts(total(adapter).glideins) == (1, 2, 0)
    running = [job for job in our_glideins(adapter) if job.state == "running"]
    assert running[0].started_at == pytest.approx(cluster.now, abs=60)
    assert {job.cpus for job in our_glideins(adapter)} == {2}


def test_rendering_changes_nothing_and_keeps_the_sites_directives(adapter, system, cluster):
    assert system.directive in adapter.render(launch(adapter, directives=[system.directive]))
    assert cluster.tasks == []


@pytest.mark.usefixtures("has_commands")
def test_a_submission_that_times_out_is_not_called_rejected(adapter, system):
    def hang(command):
        raise CommandError(command[0], "gave no answer", None)

    system.before_submission = hang
    with pytest.raises(SchedulerError) as caught:
        adapter.submit(launch(adapter))
    assert not isinstance(caught.value, RejectedError)


@pytest.mark.parametrize("moment", range(5))
def test_cancelling_spares_a_glidein_that_has_just_started(adapter, system, cluster, moment):
    (stranger,) = cluster.add("idle", own=True, name="mine")
    submit(adapter, 3)
    glideins, ours = our_glideins(adapter), cluster.tasks[1:]
    system.calls.clear()
    system.before_call = lambda _: len(system.calls) == moment and cluster.start(ours[-1])
    adapter.cancel_pending(glideins)
    started = [task for task in ours if task.started_at]
    assert started or moment > 0
    assert [task.state for task in started] == ["running"] * len(started)
    assert sum(job.count for job in our_glideins(adapter)) == len(started)
    assert stranger.state == "idle"


def test_only_as_many_as_asked_are_cancelled(adapter):
    submit(adapter, 5)
    first = our_glideins(adapter)[0]
    first.count = min(first.count, 2)
    adapter.cancel_pending([first])
    assert counts(total(adapter).glideins) == (0, 5 - first.count, 0)


def test_removing_ends_running_glideins_too_and_gone_ones_are_no_error(adapter, cluster):
    (stranger,) = cluster.add("running", own=True, name="mine")
    submit(adapter, 2)
    cluster.start(cluster.tasks[-1])
    glideins = our_glideins(adapter)
    for _ in range(2):
        adapter.remove(glideins)
    assert (our_glideins(adapter), stranger.state) == ([], "running")
