"""The rendered job script, against the testbed's real pool."""

import shutil
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

from glideway.client.glidein_settings import S3Settings
from glideway.client.glideins.logs import parse_ending
from glideway.common.allocation.sizing import usable_time
from tests.support import eventually, is_gone
from tests.system.htcondor import USER, as_user, condor, condor_q, pool  # noqa: F401
from tests.system.worker import SHAPE, TAG, advertised, new_token
from tests.system.worker import site as site

PATIENT = 600  # an idle_exit that no test reaches


def joined(*attributes, count=1):
    return eventually(lambda: len(ads := advertised(*attributes)) == count and ads, timeout=60)


def running():
    return condor_q("ClusterId", constraint="JobStatus == 2")


def test_runs_a_job_and_leaves(site):
    output = site.submit('sleep 4; echo "$GREETING from $SITE as $(id -un)"')
    ending = site.start(environment={"GREETING": "$(hello)"}, idle_exit=8).end()
    assert (ending.outcome, ending.code) == ("worked", 0)
    assert output() == f"$(hello) from cedar as {USER}\n"
    assert 1 <= ending.busy <= ending.seconds / 2  # the job had one CPU of two


def test_idle_refused_and_broken_workers_say_so(site):
    logs = S3Settings("http://127.0.0.1:1", "logs", Path("unused"))
    idle = site.start(condor_config={"NETWORK_INTERFACE": "127.0.0.1"}, idle_exit=2, s3=logs)
    broken = site.start(condor_config={"SLOT_TYPE_1": "cpus=99"})
    sick = site.start(health_checks=[site.write("check", "#!/bin/sh\necho no cvmfs; exit 3")])
    site.token = site.write("stranger.token", new_token("stranger@testbed"), 0o600)
    refused = site.start(join_timeout=12)

    assert (idle.end().outcome, idle.end().code) == ("unclaimed", 0)
    assert "STARTING UP" in idle.log
    assert (refused.end().outcome, refused.end().code) == ("unjoined", 1)
    assert "DENIED" in refused.end().log_tail
    assert (broken.end().outcome, sick.end().outcome) == ("unhealthy", "unhealthy")
    assert "ERROR" in broken.end().log_tail
    assert "no cvmfs" in sick.end().log_tail


def test_starts_only_jobs_that_fit_and_ends_them_on_sigterm(site):
    site.submit("sleep 600", "+MaxRuntime = 3600")
    site.submit("sleep 600", '+RequestOS = "el8"')
    site.submit("exec sleep 601", f"+MaxRuntime = {usable_time(3600)}", '+RequestOS = "EL9"')
    fitting = condor_q("ClusterId")[-1]
    name, began = 'a "b" $(FULL_HOSTNAME)', time.time()
    glidein = site.start(shape=replace(SHAPE, cpus=3, os="el9"), site=name, idle_exit=PATIENT)

    size = ("TotalSlotCpus", "TotalSlotMemory", "TotalSlotDisk")
    [ad] = joined("GlidewaySite", "GlidewayOS", "GlidewayRetireTime", *size)
    assert ad[:2] == [name, "el9"]
    assert began + usable_time(3600) < int(ad[2]) < time.time() + 3500
    assert list(map(float, ad[3:])) == [3, 1024, 2048 * 1024]

    def family():
        return psutil.Process(glidein.process.pid).children(recursive=True)

    eventually(lambda: any(p.info["cmdline"] == ["sleep", "601"] for p in all_processes()), 60)
    assert running() == [fitting]
    site.wait_until_worked()
    processes = family()
    ending = glidein.stop()
    assert (ending.outcome, ending.code) == ("worked", 143)
    eventually(lambda: all(is_gone(process.pid) for process in processes))


def all_processes():
    return psutil.process_iter(["cmdline"])


def test_retires_with_a_job_that_would_outlast_it(site):
    site.submit("sleep 600")
    ending = site.start(shape=replace(SHAPE, walltime=25), idle_exit=PATIENT).end()
    assert (ending.outcome, ending.code) == ("worked", 0)
    assert ending.seconds >= usable_time(25)
    eventually(lambda: not running())


def test_only_the_pool_commands_it(site):
    site.start(idle_exit=PATIENT, condor_config={"CCB_ADDRESS": ""})
    [[address, name]] = joined("MyAddress", "Name")
    commands = [
        ["condor_off", "-debug", "-peaceful", "-startd", "-addr", address],
        ["condor_vacate", "-debug", "-addr", address],
        ["condor_config_val", "-debug", "-startd", "-address", address, "-rset", "START = False"],
    ]
    for user in ("nobody", USER):
        for command in commands:
            done = subprocess.run(command, user=user, capture_output=True, text=True, timeout=60)
            assert done.returncode and "Failed to authenticate" in done.stderr, done
    assert site.submit("echo alive")() == "alive\n"
    assert "Sent request to drain" in condor("condor_drain", name)  # root runs the pool


def test_takes_up_a_renewed_token(site):
    site.write("pool.token", new_token().strip()[:-8] + "AAAAAAAA\n", 0o600)
    site.start(idle_exit=8)
    eventually(lambda: any("AUTHENTICATE" in f.read_text() for f in site.logs("StartLog")), 60)
    assert not advertised("Name")
    site.write("pool.token", "\ufeff" + new_token().strip() + "\r\n", 0o600)
    joined("Name")


def test_from_a_tarball_as_root_with_the_given_gpus(site):
    site.folder.chmod(0o755)  # for `nobody`
    tarball = site.folder / "condor.tar"
    parts = [*Path("/usr/sbin").glob("condor_*"), "/usr/bin/condor_status", "/usr/libexec/condor"]
    condor("tar", "-cf", tarball, "--transform=s,^usr,condor-23,", *parts)
    code = "id -un; echo $CUDA_VISIBLE_DEVICES; grep ^RELEASE_DIR $CONDOR_CONFIG"
    output = site.submit(code, "request_gpus = 2")
    shape, gpus = replace(SHAPE, gpus=2), ["export CUDA_VISIBLE_DEVICES=1,3"]
    site.start(options={}, tarball=tarball, shape=shape, setup=gpus, idle_exit=PATIENT)
    user, devices, release = output().splitlines()
    assert (user, devices) == ("nobody", "1,3")
    assert release.endswith("/given/condor/condor-23")


def test_inside_a_slurm_job_and_inside_another_startd(site):
    site.pool.start_worker(extra="START = TARGET.IsGlidein =?= True")
    script = site.script(shares_files=False, scratch_dir=None, idle_exit=PATIENT)
    sent = [f"executable = {script}", "transfer_executable = true", "+IsGlidein = True"]
    sent += [f"transfer_input_files = {site.token}", "requirements = GlidewayTag =?= undefined"]
    outer = site.pool.submit(*sent, "request_memory = 1024")
    log = site.folder / "slurm.log"
    script = site.script(idle_exit=PATIENT, site="slurm", name="slurm.sh")
    job = condor("sbatch", "--parsable", "-o", log, script, cwd=site.folder, **as_user()).strip()
    try:
        assert len({name for [name] in joined("GlidewayId", count=2)}) == 2
        on = 'requirements = GlidewaySite == "{}"'.format
        outputs = [site.submit("echo $GLIDEWAY_TAG", on(name)) for name in ("cedar", "slurm")]
        assert [output() for output in outputs] == [f"{TAG}\n"] * 2
    finally:
        condor("scancel", job)
        site.pool.remove(outer)
    assert eventually(lambda: parse_ending(log.read_text()), timeout=60).code == 143
    eventually(lambda: not condor("squeue", "--noheader", "--jobs", job), timeout=60)


@pytest.mark.xfail(not shutil.which("apptainer"), reason="the testbed needs micromamba", run=False)
def test_an_image_hides_the_client(site):
    image = site.folder / "image"  # a skeleton around the testbed's own /usr
    for folder in ("usr", "etc", "tmp", "var/tmp", "proc", "sys", "dev", "home"):
        (image / folder).mkdir(parents=True)
    for link in ("bin", "sbin", "lib", "lib64"):
        (image / link).symlink_to(f"usr/{link}")
    for file in ("passwd", "group", "hosts", "nsswitch.conf"):
        shutil.copy(f"/etc/{file}", image / "etc")
    secrets = [
        site.write("site.token", "gw_secret"),
        site.write(f"/home/{USER}/secret", "gw_secret"),
    ]
    output = site.submit(f"""
        cat {secrets[0]} {secrets[1]} /proc/*/environ /proc/*/cmdline | tr '\\0' '\\n'
        touch /glideway/given/tokens/new
        ln -s {secrets[0]} /glideway/work/log/PlantedLog""")
    glidein = site.start(
        as_user(CLIENTS_OWN="gw_secret", APPTAINER_BIND="/home", APPTAINERENV_X="gw_secret"),
        image=str(image),
        image_binds=["/usr:/usr:ro"],
        environment={"PASSED": "on"},
        s3=S3Settings("http://127.0.0.1:1", "logs", Path("unused")),
        idle_exit=PATIENT,
    )
    seen = output()
    site.wait_until_worked()
    assert glidein.stop().outcome == "worked"
    secrets[1].unlink()
    assert "gw_secret" not in seen + glidein.log
    assert seen.count("No such file or directory") >= 2
    assert "PASSED=on" in seen and "Read-only file system" in seen
    assert "condor_startd" in seen and "condor_schedd" not in seen
