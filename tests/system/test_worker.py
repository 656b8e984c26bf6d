"""The rendered job script, against the testbed's real pool."""

import platform
import shutil
import subprocess
import time
from pathlib import Path

import classad2
import psutil
import pytest
from msgspec.structs import replace

from glideway.client.glidein_settings import Kind, S3Settings
from glideway.client.glideins.logs import parse_ending
from glideway.common.allocation.sizing import usable_time
from tests.support import eventually, is_gone
from tests.system.htcondor import USER, as_user, condor, condor_q, configured, pool  # noqa: F401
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


def test_shuts_down_with_a_job_that_would_outlast_it(site):
    site.submit("sleep 600")
    ending = site.start(shape=replace(SHAPE, walltime=25), idle_exit=PATIENT).end()
    assert (ending.outcome, ending.code) == ("worked", 0)
    assert ending.seconds >= usable_time(25)
    assert [work.fate for work in ending.activity.work] == ["outlasted"]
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
    ending = eventually(lambda: parse_ending(log.read_text()), timeout=60)
    assert (ending.code, ending.node, ending.job) == (143, "testbed", job)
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
    (image / "etc/os-release").write_text(
        'NAME="AlmaLinux"\nID="almalinux"\nVERSION_ID="9.4"\nPRETTY_NAME="AlmaLinux 9.4"\n'
    )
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
        wrapper=["env"],
        health_checks=[site.write("check", "#!/bin/sh\necho Checked = true")],
        environment={"PASSED": "on"},
        s3=S3Settings("http://127.0.0.1:1", "logs", Path("unused")),
        idle_exit=PATIENT,
    )
    seen = output()
    assert advertised("OpSysAndVer", "Checked") == [["AlmaLinux9", "true"]]
    site.wait_until_worked()
    ending = glidein.stop()
    assert (ending.outcome, [work.fate for work in ending.activity.work]) == (
        "worked",
        ["completed"],
    )
    secrets[1].unlink()
    assert "gw_secret" not in seen + glidein.log
    assert seen.count("No such file or directory") >= 2
    assert "PASSED=on" in seen and "Read-only file system" in seen
    assert "condor_startd" in seen and "condor_schedd" not in seen


# As cvmfsexec does, this mounts /cvmfs in a user namespace, and runs the command as the real user.
MOUNTING_WRAPPER = """#!/bin/sh
export WRAPPED=true
unshare -Urm sh -c 'mount --bind "$0" /cvmfs && exec unshare --map-user="$@"' "$@"
"""


def idle():
    return condor_q("ClusterId", constraint="JobStatus == 1 && NumJobStarts == 0")


def test_the_first_ad_is_whole_and_follows_the_node(site):
    Path("/cvmfs").mkdir(exist_ok=True)  # the testbed's root is its own
    repository = site.folder / "cvmfs/icecube.opensciencegrid.org"
    repository.mkdir(parents=True)
    (repository / "README").touch()
    wrapper = [site.write("wrap", MOUNTING_WRAPPER), repository.parent, as_user()["user"]]
    wrapper.append(f"--map-group={as_user()['group']}")
    said = site.write("said", 'Speed = 2.5\nNote = "$(LOG)"\nCpus = 99\n')
    own = {"Log": 'a "b" $(c)', "HAS_AVX2": True, "Big": -(2**62), "GLIDEIN_ResourceName": "CE 1"}
    site.start(
        attributes=own,
        start='regexp("^pilot$", TARGET.Owner)',
        cvmfs=[repository.name, "absent.example.org"],
        wrapper=list(map(str, wrapper)),
        health_checks=[site.write("check", f"#!/bin/sh\ncat {said}; echo Wrapped = $WRAPPED")],
        health_interval=1,
        accept_jobs_for=1000,
        idle_exit=PATIENT,
    )
    ad = classad2.parseOne(eventually(lambda: condor("condor_status", "-long").strip(), timeout=60))
    cvmfs = ("HAS_CVMFS_icecube_opensciencegrid_org", "ICECUBE_CVMFS_Exists")
    expected = site.profile.attributes | own | dict.fromkeys(cvmfs, True)
    expected |= {"Speed": 2.5, "Note": "$(LOG)", "Wrapped": True, "Cpus": 2, "GPU_NAMES": ""}
    expected |= {"HAS_CVMFS_absent_example_org": False, "GlidewayProfile": site.profile.id}
    expected["OpSysAndVer"] = "Debian" + platform.freedesktop_os_release()["VERSION_ID"]
    assert {name: ad.get(name) for name in expected} == expected
    assert str(ad["Start"]) == str(classad2.ExprTree(site.profile.start))
    assert ad["GLIDEIN_ToDie"] == ad["GlidewayRetireTime"]
    assert ad["GLIDEIN_ToDie"] - ad["GLIDEIN_ToRetire"] == site.profile.lifetime - 1000
    assert 0 < site.profile.lifetime - ad.eval("PYGLIDEIN_TIME_TO_LIVE") < 120

    (repository / "README").unlink()
    said.write_text("Speed = 3\n")
    changed = [["false", "false", "3", "undefined"]]
    eventually(lambda: advertised(*cvmfs, "Speed", "Note") == changed, timeout=60)
    (repository / "README").touch()
    assert site.submit("echo $WRAPPED", f"requirements = {cvmfs[0]} && Speed == 3")() == "true\n"


def test_site_lists_and_start_choose_the_jobs_and_history_names_the_site(site):
    refused = [
        '+DESIRED_Sites = "oak, cedars"',
        '+UNDESIRED_Sites = "oak, Cedar"',
        "+A = 1",
        "+B = 1",
    ]
    clusters = [site.pool.submit(line, "request_memory = 128") for line in refused]
    lists = ('+DESIRED_Sites = "oak, CEDAR"', '+UNDESIRED_Sites = "elm"')
    with configured(
        "SYSTEM_JOB_MACHINE_ATTRS = $(SYSTEM_JOB_MACHINE_ATTRS) GLIDEIN_Site", "-schedd"
    ):
        output = site.submit("echo ran", *lists)
        cluster = condor_q("ClusterId")[-1]
        kind = Kind(start="TARGET.B =!= 1")
        site.start(kind=kind, start="TARGET.A =!= 1 || false", idle_exit=PATIENT)
        assert output() == "ran\n"
    assert idle() == clusters
    history = ("condor_history", cluster, "-af", "MachineAttrGLIDEIN_Site0", "LastRemoteHost")
    name, host = eventually(lambda: condor(*history).split())
    assert name == "cedar" and f"@{TAG}." in host


def test_cpu_jobs_leave_room_for_gpus_and_gpu_jobs_get_whole_ids(site):
    uuid = "a0223334-4445-5667-899a-abbccddeeff0"
    ids = {"fixed": f"GPU-{uuid},MIG-{uuid}", "sized": f"0,MIG-GPU-{uuid}/1/0", "only": "10,2"}
    kinds = {
        "fixed": Kind(cpus=4, memory=2048, gpus=2),
        "sized": Kind(max_gpus=2),
        "only": Kind(gpu_only=True, max_gpus=2),
    }
    on = 'requirements = GlidewaySite == "{}"'.format
    cpu_jobs = {name: site.pool.submit(on(name), "request_memory = 128", count=3) for name in kinds}
    shape = replace(SHAPE, cpus=4, memory_mb=2048, gpus=2)
    for name, kind in kinds.items():
        setup = [f"export CUDA_VISIBLE_DEVICES={ids[name]}"]
        site.start(site=name, kind=kind, shape=shape, setup=setup, idle_exit=PATIENT)
    joined("Name", count=3)
    site.pool.wait_until_running(cpu_jobs["fixed"], 2)
    outputs = [site.submit("echo $CUDA_VISIBLE_DEVICES", "request_gpus = 2", on(n)) for n in kinds]
    for output, given in zip(outputs, ids.values(), strict=True):
        assert set(output().strip().split(",")) == set(given.split(","))

    for name in ("sized", "only"):  # with every GPU in use, the spare cores are for CPU jobs
        gpu_job = site.pool.submit("request_gpus = 2", "request_memory = 128", on(name))
        site.pool.wait_until_running(gpu_job)
    site.pool.wait_until_running(cpu_jobs["sized"], 3)
    assert idle().count(cpu_jobs["only"]) == 3 and idle().count(cpu_jobs["fixed"]) <= 1


def test_a_discovered_gpu_has_its_id_and_its_name(site):
    release = site.folder / "release"
    (release / "sbin").mkdir(parents=True)
    shutil.copy("/usr/sbin/condor_startd", release / "sbin")
    (release / "sbin/condor_starter").symlink_to("/usr/sbin/condor_starter")
    (release / "sbin/condor_procd").symlink_to("/usr/sbin/condor_procd")
    (release / "bin").symlink_to("/usr/bin")
    (release / "libexec").mkdir()
    simulate = "/usr/libexec/condor/condor_gpu_discovery -simulate:1,2"
    site.write("release/libexec/condor_gpu_discovery", f'#!/bin/sh\nexec {simulate} "$@"')
    found = classad2.parseOne(condor(*simulate.split(), "-properties", "-not-nested"))
    output = site.submit("echo $CUDA_VISIBLE_DEVICES", "request_gpus = 2")
    site.start(
        shape=replace(SHAPE, gpus=2), setup=[f"PATH={release}/sbin:$PATH"], idle_exit=PATIENT
    )
    assert joined("GPU_NAMES") == [[",".join([found["CUDADeviceName"]] * 2)]]
    assert sorted(output().strip().split(",")) == sorted(found["DetectedGPUs"].split(", "))


@pytest.mark.parametrize("cause", ["asked to retire", "failed with code 1", "accept_jobs_for"])
def test_a_closed_worker_finishes_its_job_and_takes_no_other(site, cause):
    go, sick = site.folder / "go", site.folder / "sick"
    settings = {
        "asked to retire": {"condor_config": {"START": "true"}},
        "failed with code 1": {
            "health_checks": [site.write("check", f"#!/bin/sh\n! test -e {sick}")],
            "health_interval": 1,
        },
        "accept_jobs_for": {"accept_jobs_for": 20},
    }[cause]
    code = f"until [ -e {go} ]; do sleep 0.1; done; echo finished"
    output = site.submit(code, "max_job_retirement_time = 0")
    busy = site.start(shape=replace(SHAPE, cpus=1), idle_exit=PATIENT, **settings)
    site.wait_until_worked()
    unused = site.start(idle_exit=PATIENT, kind=Kind(start="false"), **settings)
    joined("Name", count=2)
    sick.touch()
    if cause == "asked to retire":
        site.retire_file.touch()
    closed = ("condor_status", "-af", "GlidewayRetiring || !GlidewayHealthy")
    eventually(lambda: set(condor(*closed).split()) == {"true"}, timeout=60)
    # This one would fit the first job's claim.
    waiting = site.pool.submit("request_memory = 128")
    go.touch()

    assert output() == "finished\n"
    assert (busy.end().outcome, idle()) == ("worked", [waiting])
    ending = ("unhealthy", 1) if "failed" in cause else ("retired", 0)
    assert (unused.end().outcome, unused.end().code) == ending
    assert cause in busy.end().log_tail and cause in unused.end().log_tail
