import os
import secrets
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from glideway.client.jobwatch import drop
from glideway.client.jobwatch.meter import Gpus, Meter, find_cgroup
from glideway.client.jobwatch.sampler import identify, next_tick
from glideway.common.errors import ConfigError
from glideway.common.messages.jobwatch import Request
from tests.hooks import EPILOG, install_prolog
from tests.support import eventually, write_command


@pytest.fixture
def job_id():
    number = str(secrets.randbelow(10**15))
    yield number
    Path(f"/tmp/.glideway-job.{number}").unlink(missing_ok=True)


@pytest.fixture
def step(job_id):
    """A stand-in for slurmstepd, which runs the lines that it is given."""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([f"slurmstepd: [{job_id}.0]"], executable="/bin/sh", **options) as shell:
        yield shell


def run_hook(hook, job_id, *tracer, **variables):
    environment = {"SLURM_JOB_ID": job_id, "SLURM_CLUSTER_NAME": "alpha", **variables}
    result = subprocess.run([*tracer, hook], env=environment, capture_output=True, timeout=60)
    assert (result.returncode, result.stdout) == (0, b"")
    return result.stderr.decode()


@pytest.mark.parametrize(
    ("settings", "variables", "starts"),
    [
        ({}, {"SLURM_JOB_NAME": "my [GM] job"}, True),
        ({}, {"SLURM_JOB_NAME": "G"}, False),
        ({}, {"SLURM_JOB_NAME": "[GM]", "SLURM_LOCALID": "1"}, False),
        ({}, {"SLURM_JOB_NAME": "[GM]", "SLURM_JOB_ID": "../1"}, False),
        ({"marker": ""}, {}, False),
        ({"marker": "*"}, {"SLURM_JOB_NAME": "job"}, False),
        ({"nice": 7}, {"SLURM_PRIO_PROCESS": "7"}, True),
        ({"nice": 7}, {"SLURM_PRIO_PROCESS": "17"}, False),
    ],
)
def test_who_gets_a_sampler(tmp_path, job_id, settings, variables, starts):
    hook = install_prolog(tmp_path, python="/absent/python", **settings)
    steps = run_hook(hook, job_id, "/bin/sh", "-x", **variables).splitlines()
    commands = {line.split()[1].partition("=")[0] for line in steps}
    assert ("exec" in commands) == starts
    settings = {"marker", "nice", "cluster", "interval", "drop_dir", "python"}
    within_the_shell = {"trap", "has_marker", "has_nice", "[", "case", "false", "exit", "exec"}
    assert commands <= settings | within_the_shell
    if starts:
        eventually(Path(f"/tmp/.glideway-job.{job_id}").exists)


@pytest.mark.parametrize(("override", "cluster"), [("", "alpha"), ("beta two", "beta two")])
def test_the_cluster_can_be_overridden(tmp_path, job_id, override, cluster):
    write_command(tmp_path, "python", f'printf "%s\\n" "$@" >{tmp_path}/arguments')
    hook = install_prolog(tmp_path, python=tmp_path / "python", cluster=override)
    run_hook(hook, job_id, SLURM_JOB_NAME="[GM]")
    file = tmp_path / "arguments"
    eventually(lambda: file.exists() and f"--cluster={cluster}\n" in file.read_text())


def test_the_epilog_ends_the_sampler(tmp_path, job_id, step):
    (folder := tmp_path / "drop").mkdir()
    run_hook(install_prolog(tmp_path, drop_dir=folder, interval=1), job_id, SLURM_JOB_NAME="[GM]")
    eventually(lambda: drop.oldest(folder, 1), 60)
    run_hook(EPILOG, job_id)
    eventually(lambda: drop.read(drop.oldest(folder, 999)[-1])[0].ended)
    assert step.poll() is None


def test_children_that_have_ended_count_and_other_jobs_do_not(job_id, step):
    meter, other = Meter(job_id, None), Meter(job_id[:-1], None)
    work = "import time\nwhile time.process_time() < 0.3: pass\nopen('/dev/zero','rb').read(10**7)"
    step.stdin.write(
        f'sh -c \'"$0" -c "$1"; echo done; read _\' {sys.executable} "{work}"\n'.encode()
    )
    step.stdin.flush()
    assert step.stdout.readline() == b"done\n"
    reading = meter.read()
    assert reading.cpu_seconds >= 0.28
    assert reading.read_bytes >= 10**7
    assert (meter.job_is_here(), other.job_is_here(), other.read().cpu_seconds) == (True, False, 0)
    step.stdin.close()
    step.wait()
    assert not meter.job_is_here()
    assert meter.read() == reading._replace(resident_bytes=0)


# Each child waits for the FIFO before it would run its command.
LAUNCHES = {
    "vfork": "os.posix_spawn('/bin/true', ['true'], {}, "
    "file_actions=[(os.POSIX_SPAWN_OPEN, 0, 'fifo', os.O_RDONLY, 0)])",
    "fork": "os.wait() if os.fork() else open('fifo')",
}


@pytest.mark.parametrize("launch", LAUNCHES.values(), ids=LAUNCHES)
def test_starting_a_command_does_not_double_the_memory(tmp_path, monkeypatch, job_id, step, launch):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "job.py").write_text(f"import os\nballast = b'x' * 10**8\n{launch}")
    step.stdin.write(f"cd {tmp_path}; {sys.executable} job.py\n".encode())
    step.stdin.flush()
    [child] = eventually(lambda: psutil.Process(step.pid).children(recursive=True)[1:])

    def resident_at(age):
        clock = SimpleNamespace(time=lambda: child.create_time() + age)
        monkeypatch.setattr("glideway.client.jobwatch.meter.time", clock)
        return Meter(job_id, None).read().resident_bytes

    try:
        assert resident_at(age=0) == pytest.approx(1.1e8, rel=0.15)
        assert resident_at(age=3) == pytest.approx(2.2e8, rel=0.15)  # a worker, not a command
    finally:
        (tmp_path / "fifo").write_text("")


def test_a_control_group_that_is_named_by_a_sluid_is_found(tmp_path):
    job = "system.slice/slurmstepd.scope/s5K1KKYAYG5D00"
    (tmp_path / job).mkdir(parents=True)
    assert find_cgroup("7", f"0::/{job}/step_0/user/task_0", tmp_path).folders == (tmp_path / job,)
    assert find_cgroup("7", f"0::/{job}/other", tmp_path) is None


@pytest.mark.parametrize(
    ("memberships", "files"),
    [
        (
            "0::/system.slice/slurmstepd.scope/job_7/step_0/user/task_0\n",
            {
                "system.slice/slurmstepd.scope/job_7/cpu.stat": "usage_usec 9000000000000\n",
                "system.slice/slurmstepd.scope/job_7/memory.stat": "anon 8000000000\n"
                "file 5000000000\nfile_mapped 1000000000\n",
                "system.slice/slurmstepd.scope/job_7/step_0/user/task_0/cgroup.procs": "PID\n",
            },
        ),
        (
            "5:memory:/slurm/uid_1/job_7/step_0\n3:cpu,cpuacct:/slurm/uid_1/job_7\n1:pids:/\n",
            {
                "cpu,cpuacct/slurm/uid_1/job_7/cpuacct.usage": "9000000000000000\n",
                "memory/slurm/uid_1/job_7/memory.stat": "rss 0\ntotal_rss 8000000000\n"
                "total_mapped_file 1000000000\n",
                "memory/slurm/uid_1/job_7/step_0/cgroup.procs": "PID\n",
            },
        ),
    ],
)
def test_a_control_group_is_read(tmp_path, step, memberships, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text.replace("PID", f"{step.pid}\n{os.getpid()}"))
    assert find_cgroup("70", memberships, tmp_path) is None
    meter = Meter("7", find_cgroup("7", memberships, tmp_path))
    assert meter.read().cpu_seconds == pytest.approx(9e6, rel=0.01)
    assert meter.read().resident_bytes == pytest.approx(8.5e9, abs=0.5e9)
    assert meter.job_is_here()
    step.stdin.close()
    step.wait()
    assert not meter.job_is_here()


def test_only_the_jobs_gpus_are_read(monkeypatch):
    def by_uuid(name):
        if name != "GPU-c":
            raise LookupError
        return 2

    nvml = SimpleNamespace(
        NVMLError=LookupError,
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByIndex=[0, 1, 2].__getitem__,
        nvmlDeviceGetHandleByUUID=by_uuid,
        nvmlDeviceGetUtilizationRates=lambda device: SimpleNamespace(gpu=[10, 50, 100][device]),
        nvmlDeviceGetMemoryInfo=lambda device: SimpleNamespace(used=(device + 1) << 30),
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    assert Gpus({"CUDA_VISIBLE_DEVICES": "1,GPU-c"}).read() == (1.5, 5120)
    for visible in ("", "NoDevFiles", "MIG-a", "9"):
        assert Gpus({"CUDA_VISIBLE_DEVICES": visible}).read() == (None, None)
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert Gpus({"CUDA_VISIBLE_DEVICES": "1"}).read() == (None, None)


@pytest.mark.parametrize(
    ("name", "memory"), [("NODE", 100), ("CPU", 400), ("GPU", 200), ("NOTHING", 0)]
)
def test_the_request_comes_from_the_environment(name, memory):
    environment = {"SLURM_JOB_ID": "7", "SLURM_CPUS_ON_NODE": "4", f"SLURM_MEM_PER_{name}": "100"}
    assert identify(environment, "c", 2).requested == Request(4, memory, 2)


def test_outside_a_job_the_error_names_the_hook():
    with pytest.raises(ConfigError, match="task-prolog"):
        identify({}, "c", 0)


@given(st.floats(1e9, 4e9), st.integers(1, 600))
def test_nodes_sample_at_the_same_moments(now, interval):
    tick = next_tick(now, interval)
    assert tick % interval == 0
    assert 0.49 <= (tick - now) / interval <= 1.51
