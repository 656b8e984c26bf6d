"""What PBS and Torque share: what is hidden, submitting and cancelling."""

import itertools
import subprocess

import pytest

from glideway.client import schedulers
from glideway.client.glideins.worker import job_script
from glideway.client.migrate.convert import migrate
from glideway.client.migrate.render import as_toml
from glideway.client.plugins import SCHEDULERS
from glideway.client.schedulers import command as cancelling
from glideway.client.schedulers.launch import Launch
from glideway.client.settings import ClientSettings
from glideway.common.config.loader import load
from glideway.common.errors import RejectedError, SchedulerError
from glideway.common.messages.glideins import Shape
from glideway.common.runner import CommandError
from tests.client.schedulers.launches import launch, queued
from tests.client.schedulers.standins import Cluster, stand_in
from tests.support import shared_data


@pytest.fixture(params=["pbs", "torque"])
def system(request):
    return stand_in(request.param, Cluster())


def fail(program, stderr, code=1):
    def before(command):
        if command[0] == program:
            raise CommandError(program, "failed", code, stderr)

    return before


def glideins(adapter, folder, count):
    launches = [launch(folder) for _ in range(count)]
    for each in launches:
        adapter.submit(each)
    return [job for each in launches for job in queued(adapter, each)]


@pytest.mark.parametrize(
    ("programs", "found"),
    [
        ("qstat pbsnodes pbs_rstat", ["pbs"]),
        ("qstat pbsnodes", ["torque"]),
        ("qstat pbsnodes squeue", []),
        ("qstat qhost", []),
    ],
)
def test_the_qstats_are_told_apart(tmp_path, monkeypatch, programs, found):
    for program in programs.split():
        (tmp_path / program).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert [n for n in ("pbs", "torque") if SCHEDULERS.load(n).installed()] == found


def test_what_is_missing_is_noted(adapter, system):
    system.cluster.add("idle", own=True)
    assert adapter.read(system.cluster.now - 60).notes == []
    system.shows_others = system.keeps_history = False
    system.before_call = fail("pbsnodes", "Server has no node list")
    snapshot = adapter.read(system.cluster.now - 60)
    assert (len(snapshot.jobs), snapshot.all_users, snapshot.nodes) == (1, False, None)
    for cause in ("query_other_jobs", "finished jobs", "no node list"):
        assert cause in " ".join(snapshot.notes)


def test_a_site_may_show_only_its_own_jobs(system, tmp_path):
    system.cluster.add("idle", own=True)
    system.cluster.add("idle")
    snapshot = system.adapter(tmp_path, own_jobs_only=True).read(None)
    assert ([job.own for job in snapshot.jobs], snapshot.all_users) == ([True], False)


def test_our_options_win_over_the_sites(adapter, system, tmp_path):
    arguments = ["-Nmine", "-r", "y", "-A", "a b", "-o", "/dev/null", "-q", "main"]
    wanted = launch(
        tmp_path, queue="other", shape=Shape(2, 100, 1, 1, 60), submit_arguments=arguments
    )
    assert adapter.submit(wanted) == "101.head"
    words = [word for word in system.calls[-1][1:] if word != "-f"]
    options = dict(zip(words[::2], words[1::2], strict=True))
    assert len(options) == len(words) / 2
    assert (options["-r"], options["-A"], options["-S"]) == ("n", "a b", "/bin/bash")
    assert options["-o"] == f"{tmp_path}/{wanted.tag}.job.log"
    assert [(job.cpus, job.gpus) for job in queued(adapter, wanted)] == [(2, 1)]


@pytest.mark.parametrize("words", ["-J 1-9", "-t 1-9", "-VI", "-z", "-q a@b", "-W block=true"])
def test_options_that_would_lose_glideins_are_refused(adapter, system, tmp_path, words):
    for setting, value in [("directives", [f"#PBS {words}"]), ("submit_arguments", words.split())]:
        with pytest.raises(RejectedError, match=setting):
            adapter.submit(launch(tmp_path, **{setting: value}))
    assert system.calls == []


def test_refusals(adapter, tmp_path):
    for wrong, cause in [
        (launch(tmp_path / "a:b"), "log_dir"),
        (launch(tmp_path, submit_arguments=["job.sh"]), "would run"),
        (launch(tmp_path, queue="nowhere"), "Unknown queue"),
    ]:
        with pytest.raises(RejectedError, match=cause):
            adapter.submit(wrong)


@pytest.mark.parametrize("stderr", ["qsub: End of File", "Unauthorized Request\ncannot connect"])
def test_a_lost_reply_is_no_refusal(adapter, system, tmp_path, stderr):
    system.before_call = fail("qsub", stderr)
    with pytest.raises(CommandError):
        adapter.submit(launch(tmp_path))


def test_the_id_is_found_among_warnings(adapter, system, tmp_path):
    system.edit_output = lambda output: f"3 days of allocation left\n{output}Goodbye\n"
    assert adapter.submit(launch(tmp_path)) == "101.head"


def test_nothing_is_deleted_without_a_hold(adapter, system, tmp_path):
    jobs = glideins(adapter, tmp_path, 2)
    system.cluster.tasks[0].state = "dependent"  # may be released at any moment
    system.before_call = fail("qhold", "cannot connect")
    with pytest.raises(SchedulerError, match="cannot connect"):
        adapter.cancel_pending(jobs)
    assert [task.state for task in system.cluster.tasks] == ["dependent", "idle"]


def test_cancelling_in_batches_past_started_and_ended_jobs(adapter, system, tmp_path, monkeypatch):
    monkeypatch.setattr(cancelling, "IDS_PER_CALL", 2)
    jobs, tasks = glideins(adapter, tmp_path, 5), system.cluster.tasks
    system.cluster.start(tasks[0])
    tasks[2].state = "failed"
    adapter.cancel_pending(jobs)
    assert [task.state[0] for task in tasks] == list("rcfcc")
    assert not system.held_running
    assert [len(call) - 1 for call in system.calls if call[0] == "qdel"] == [2, 1]


def test_an_id_that_another_job_now_has_is_not_removed(adapter, system, tmp_path):
    jobs, tasks = glideins(adapter, tmp_path, 2), system.cluster.tasks
    tasks[0].name, tasks[1].own = "mine", False
    adapter.remove(jobs)
    assert [task.state for task in tasks] == ["idle", "idle"]


def test_a_failed_qdel_is_an_error_unless_the_job_is_gone(adapter, system, tmp_path):
    jobs = glideins(adapter, tmp_path, 1)
    system.before_call = fail("qdel", "qdel: Job has finished 101.head")
    adapter.remove(jobs)
    system.before_call = fail("qdel", "qdel: Unauthorized Request 101.head")
    with pytest.raises(SchedulerError, match="Unauthorized"):
        adapter.remove(jobs)


@pytest.mark.parametrize(
    ("site", "kept"),
    [
        ("PSU_cyberlamp", "qsub -A cyberlamp -l qos=cl_open -N glideway_a_b_c "),
        ("T2_BE_IIHE", "qsub -q "),
        ("jasper", "\n#PBS -l pmem="),
        ("lido_quad", "\n#PBS -q long\n"),
        ("phido_long", "\n#PBS -M user9@example.org -m a\n"),
    ],
)
def test_migrated_sites_render_valid_scripts(tmp_path, site, kept):
    converted = migrate(shared_data(f"pyglidein-configs/{site}.config"))
    (tmp_path / "site.toml").write_text(as_toml(converted))
    settings = load(ClientSettings, tmp_path / "site.toml")
    adapter = schedulers.create(settings, stand_in("torque", Cluster()))
    assert settings.glideins.partitions
    for name, kind in settings.glideins.partitions.items():
        shape, tag = kind.sizing.largest, "glideway.a.b.c"
        body, _ = job_script.render(settings, name, shape, tag, shares_files=True)
        text = adapter.render(Launch(tag, kind, "", shape, 1, body, tmp_path))
        subprocess.run(["bash", "-n"], input=text, text=True, check=True)
        head = list(itertools.takewhile(lambda line: line.startswith("#"), text.splitlines()))
        assert kept in text
        assert text.count("\n#PBS") == len(head) - 2 == 3 + len(kind.directives)
        assert f"#PBS -l nodes=1:ppn={shape.cpus}" in head[2]


def with_first_job(system, **attributes):
    """Changes what qstat shows of the first job."""
    usual = system.job

    def job(task, *more):
        return usual(task, *more) | (attributes if task is system.cluster.tasks[0] else {})

    system.job = job


@pytest.mark.parametrize(
    "odd",
    [
        {"ctime": "secret"},
        {"Resource_List": "secret"},
        {"Resource_List": {"mem": "secret"}},
        {"Resource_List": {"ncpus": "9" * 5000}},
    ],
)
def test_a_job_that_cannot_be_read_spoils_only_itself(adapter, system, odd):
    system.cluster.add("running", own=True, name="glideway_a_b_c")
    system.cluster.add("idle", cpus=3)
    with_first_job(system, **odd)
    snapshot = adapter.read(None)
    glidein, other = snapshot.jobs
    assert (glidein.state, glidein.label, glidein.user) == ("running", "glideway.a.b.c", "pilot")
    assert (other.cpus, other.user) == (3, "alice")
    assert snapshot.notes == ["qstat shows a size or a time that cannot be read, for 1 job(s)"]


@pytest.mark.parametrize(
    ("name", "state", "held"),
    [
        ("glideway_a_b_c", "job-exclusive", (64, 4)),
        ("glideway_a_b_c", "free", (2, 0)),
        ("other", "job-exclusive", (2, 0)),
    ],
)
def test_a_glidein_counts_as_the_node_that_it_has_to_itself(adapter, system, name, state, held):
    system.cluster.add("running", own=True, name=name, cpus=2)
    usual = system.node
    system.node = lambda machine: usual(machine) | {"state": state}
    (job,) = adapter.read(None).jobs
    assert (job.cpus, job.gpus) == held


def test_a_job_of_a_petabyte_is_one_job_of_that_size(adapter, system):
    system.cluster.add("held")
    with_first_job(system, Resource_List={"mem": "1pb"})
    snapshot = adapter.read(None)
    assert ([job.memory_mb for job in snapshot.jobs], snapshot.notes) == ([2**30], [])


def test_a_started_jobs_wait_begins_at_its_release(adapter, system):
    (task,) = system.cluster.add("running")
    with_first_job(system, etime=int(task.started_at))
    (job,) = adapter.read(None).jobs
    assert job.submitted_at < job.eligible_at == job.started_at


def test_a_queue_that_forbids_jobs_like_ours_has_refused(adapter, system, tmp_path):
    said = "qsub: submit error (Queue does not allow nonrerunable jobs)"
    system.before_call = fail("qsub", said)
    with pytest.raises(RejectedError, match="nonrerunable"):
        adapter.submit(launch(tmp_path))
