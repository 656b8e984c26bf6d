"""Runs the rendered script with real bash. tests/system/test_worker.py adds HTCondor."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from glideway.client.glidein_settings import GlideinSettings, Kind
from glideway.client.glideins.logs import parse_ending
from glideway.client.glideins.worker import job_script
from glideway.client.glideins.worker.profile import lifetime
from glideway.client.settings import ClientSettings
from glideway.common.allocation.sizing import usable_time
from glideway.common.errors import ConfigError
from glideway.common.messages.glideins import Shape
from tests.support import eventually, is_gone

TAG = "glideway.a.b.c"
SHAPE = Shape(2, 4096, 10, 0, 3600)


def render(shape=SHAPE, kind=None, shares_files=True, asked="false", **values):
    glideins = GlideinSettings({"main": kind or Kind()}, collector="127.0.0.1:1", **values)
    client = ClientSettings(site="cedar", glideins=glideins)
    return job_script.render(
        client, "main", shape, TAG, shares_files=shares_files, asked_to_retire=asked
    )


class Node:
    def __init__(self, folder):
        self.folder, self.tmp = folder, folder / "tmp"
        self.tmp.mkdir()

    def script(self, name, code, mode=0o755):
        (self.folder / name).write_text(f"#!/bin/bash\n{code}\n")
        (self.folder / name).chmod(mode)
        return self.folder / name

    def start(self, code=None, batch=None, **values):
        start_script = code and self.script("start", code)
        job = self.script("job", render(start_script=start_script, **values)[0])
        env = {"PATH": os.environ["PATH"], "TMPDIR": str(self.tmp), "HOME": str(self.folder)}
        options = {"cwd": self.folder, "env": env | (batch or {}), "bufsize": 0}
        process = subprocess.Popen([job], stdout=subprocess.PIPE, **options)
        self.first_line = process.stdout.readline().decode()
        return process

    def end(self, process):
        log = process.communicate(timeout=60)[0].decode()
        assert log.split("\n")[-2].startswith("glideway-ending "), log
        assert not list(self.tmp.rglob("glideway.*"))
        ending = parse_ending(log)
        assert ending.code == process.returncode
        return ending

    def run(self, code=None, **values):
        return self.end(self.start(code, **values))


@pytest.fixture
def node():
    with tempfile.TemporaryDirectory() as folder:  # root's worker is `nobody`, and must get in
        Path(folder).chmod(0o755)
        yield Node(Path(folder))


def test_a_start_script_gets_pyglideins_variables(node):
    names = "$CPUS $GPUS $MEMORY $DISK $WALLTIME $SITE $ResourceName $CLUSTER $GLIDEWAY_TAG"
    ending = node.run(f'printf %s "{names}"; exit 7')
    assert ending.log_tail.startswith(f"2 0 4096 10240 3300 cedar cedar main {TAG}\n")
    assert (ending.outcome, ending.code) == ("unknown", 7)


def test_setup_then_the_sites_environment_then_the_kinds(node):
    ending = node.run(
        'echo "$A $B $C"',
        setup=["set -eu; cd /; IFS=x; trap '' EXIT", "if true; then", "export A=$CPUS B=1", "fi"],
        environment={"B": "site", "C": "site"},
        kind=Kind(environment={"C": "kind"}),
    )
    assert ending.log_tail.startswith("2 site kind\n")


@settings(derandomize=True, deadline=None, max_examples=12, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from([*"'\"\\ *!#;é\t", "$(id)", "`id`", "$HOME", "END_OF_WORKER"])))
def test_values_stay_text(node, pieces):
    text = "".join(pieces)
    assert node.run('echo "<$X>"', environment={"X": text}).log_tail.startswith(f"<{text}>\n")


@pytest.mark.parametrize(
    ("setting", "folder"),
    [
        (None, "tmp"),
        ("$TMPDIR/${SITE}_x", "tmp/cedar_x"),
        ("~/tmp/$(id) `id` *", "tmp/$(id) `id` *"),
        ("${ABSENT:-tmp}/a", "tmp/a"),
    ],
)
def test_scratch_is_private_and_removed(node, setting, folder):
    code = "pwd; stat -c %a ..; mkdir -p a/b; chmod 0 a"
    path, mode = node.run(code, scratch_dir=setting).log_tail.split("\n")[:2]
    assert (Path(path).parent.parent, mode) == (node.folder / folder, "700")


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"scratch_dir": "$ABSENT/x"}, "ABSENT"),
        ({"scratch_dir": "/dev/null/x"}, "set scratch_dir"),
        ({"setup": ["if then"]}, "not valid bash"),
        ({"setup": ["echo no module; exit 4"]}, "no module"),
        ({"pool_token_file": Path("/absent")}, "cannot read the pool token"),
        ({"health_checks": [Path("/absent")]}, "cannot read the health check"),
        ({"wrapper": ["absent", "--"]}, "the wrapper absent ended with code 127"),
        ({"wrapper": ["true"]}, "started nothing"),
        ({"tarball": Path("/absent")}, "cannot unpack"),
        ({"image": "x.sif", "apptainer": "absent"}, "this node has no absent"),
    ],
)
def test_a_failed_start_says_why(node, values, cause):
    ending = node.run(**values)
    assert ending.outcome == "unhealthy" and ending.code
    assert cause in ending.log_tail


@pytest.mark.parametrize(("check", "cause"), [("exit 3", "code 3"), ("sleep 99", "more than 2 s")])
def test_a_failed_check_stops_the_glidein(node, check, cause):
    checks = [node.script("good", "echo fine", mode=0o644), node.script("bad", check)]
    ending = node.run("echo started", health_checks=checks, health_timeout=2)
    assert ending.outcome == "unhealthy"
    assert "fine" in ending.log_tail and cause in ending.log_tail
    assert "started" not in ending.log_tail


def test_a_check_publishes_only_literals_under_free_names(node):
    taken = ["A = TRUE", "  B=-1.5e3 ", 'C = "x $(LOG) [y]"\r', "Log = 7"]
    refused = ["D = Memory", 'E = "a" + "b"', 'F = "a\\"', "G = 010", 'H = "é"', "I = 1 // x"]
    refused += ["START = true", "glidewayhealthy = true", 'GLIDEIN_Site = "oak"', "region = 1"]
    refused += ["HAS_CVMFS_a_org = true"]
    (node.folder / "lines").write_text("\n".join([*taken, *refused, "all is well"]))
    check = node.script("check", f"cat {node.folder}/lines; echo J = 1 >&2")
    values = {"attributes": {"Region": "eu"}, "cvmfs": ["a.org"]}
    log = node.run("echo begin; cat ../given/attributes", health_checks=[check], **values).log_tail
    assert 'begin\nA TRUE\nB -1.5e3\nC "x $(LOG) [y]"\nLog 7\n\n' in log
    assert all(f"ignoring {line.split()[0]} from" in log for line in refused)


def test_checks_and_the_start_script_see_what_the_wrapper_provides(node):
    wrapper = node.script("wrap", 'export MOUNTED=$1; shift 2; "$@"')
    check = node.script("check", 'echo "check: $MOUNTED"')
    words = [str(wrapper), "a $(b)", "--"]
    ending = node.run('echo "start: $MOUNTED"; exit 5', wrapper=words, health_checks=[check])
    assert ending.log_tail.startswith("check: a $(b)\nstart: a $(b)\n")
    assert (ending.outcome, ending.code) == ("unknown", 5)


@pytest.mark.parametrize(
    ("batch", "job"),
    [
        ({}, "-"),
        ({"SLURM_JOB_ID": "9", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "2"}, "9"),
        ({"GLIDEWAY_LOCAL_JOB_ID": "4", "SLURM_JOB_ID": "9"}, "4"),
        ({"PBS_JOBID": "7[2].head"}, "7[2].head"),
        ({"LSB_JOBID": "7", "LSB_JOBINDEX": "0"}, "7"),
        ({"LSB_JOBID": "7", "LSB_JOBINDEX": "2"}, "7[2]"),
        ({"JOB_ID": "7", "SGE_TASK_ID": "undefined"}, "7"),
        ({"JOB_ID": "7", "SGE_TASK_ID": "2"}, "7.2"),
        ({"_CONDOR_JOB_AD": "job.ad"}, "7.2"),
        ({"JOB_ID": "a b\n<c>"}, "a_b__c_"),
    ],
)
def test_the_first_and_last_lines_name_the_node_and_the_job(node, batch, job):
    (node.folder / "job.ad").write_text("AutoClusterId = 1\nClusterId = 7\nProcId = 2\n")
    ending = node.run(setup=["exit 1"], batch=batch)
    assert node.first_line == f"glideway-began node={socket.gethostname()} job={job}\n"
    assert (ending.node, ending.job) == (socket.gethostname(), job.strip("-"))


@pytest.mark.parametrize("code", [None, "echo ran"])
def test_a_glidein_that_is_asked_to_retire_does_not_start(node, code):
    ending = node.run(code, asked="true")
    assert (ending.outcome, ending.code) == ("retired", 0)
    assert ending.log_tail.startswith("glideway: asked to retire")


def test_a_start_script_hears_of_retirement_through_a_wrapper(node):
    code = f'touch {node.folder}/asked; until [ -e "$GLIDEWAY_RETIRE_FILE" ]; do sleep 0.1; done'
    ending = node.run(code, asked=f"test -e {node.folder}/asked", wrapper=["env"])
    assert (ending.outcome, ending.code) == ("unknown", 0)


def test_sigterm_during_a_check_still_prints_the_last_line(node):
    process = node.start(health_checks=[node.script("check", "touch ~/begun; sleep 99")])
    eventually((node.folder / "begun").exists)
    process.terminate()
    assert node.end(process).code == 143


@pytest.mark.parametrize("wrapper", [[], ["env"], ["bash", "-c", 'setsid "$@"; exit', "deaf"]])
def test_sigterm_ends_the_start_script_and_its_children(node, wrapper):
    process = node.start("sleep 99 & echo $!; wait", wrapper=wrapper)
    child = int(process.stdout.readline())
    process.terminate()
    ending = node.end(process)
    assert (ending.outcome, ending.code) == ("unknown", 143)
    eventually(lambda: is_gone(child))


def test_files_travel_by_base_name_and_the_token_stays_out_of_sight(node):
    (node.folder / "pool token").write_text("\ufeffsec.r.et\r\n")
    values = {"pool_token_file": Path("/away/pool token"), "shares_files": False}
    code = 'env; stat -c mode=%a "$GLIDEWAY_TOKEN_FILE"; rev <"$GLIDEWAY_TOKEN_FILE"'
    log = node.run(code, setup=["set -x; cd /"], **values).log_tail
    assert "mode=600\nte.r.ces\n" in log and "sec.r.et" not in log
    assert render(**values)[1] == (Path("/away/pool token"),)


def test_equal_base_names_cannot_travel():
    checks = [Path("/a/check"), Path("/b/check")]
    assert render(health_checks=checks)[1] == ()
    assert render(health_checks=checks[:1] * 2, shares_files=False)[1] == (checks[0],)
    with pytest.raises(ConfigError, match="rename one"):
        render(health_checks=checks, shares_files=False)


def test_an_image_gets_the_sites_binds_and_the_gpus(node):
    stand_in = node.script("apptainer", 'echo "$@" "[$APPTAINER_BIND]"; exit 255')
    values = {"image": "x.sif", "image_binds": ["/cvmfs"], "setup": ["export APPTAINER_BIND=/home"]}
    ending = node.run(shape=Shape(gpus=1, walltime=60), apptainer=str(stand_in), **values)
    assert ending.log_tail.startswith("exec --containall ")
    assert "--bind /cvmfs --nv x.sif bash /glideway/given/worker.sh /glideway []" in ending.log_tail
    assert ending.outcome == "unhealthy"


def test_a_worker_takes_no_gpus_that_may_be_anothers(node):
    (node.folder / "sbin").mkdir()
    (node.folder / "libexec").mkdir()
    node.script("sbin/condor_startd", 'grep -e RESOURCE -e ^GPU_NAMES "$CONDOR_CONFIG"; exit 1')
    node.script("libexec/condor_gpu_discovery", "echo 'DetectedGPUs=\"GPU-a, GPU-b\"'")

    def log(gpus, *setup):
        path = f"PATH={node.folder}/sbin:$PATH"
        return node.run(shape=Shape(gpus=gpus, walltime=600), setup=[path, *setup]).log_tail

    assert "MACHINE_RESOURCE_INVENTORY_GPUs" in log(2)
    assert "cannot tell which 1 GPUs belong to this glidein" in log(1)
    assert "MACHINE_RESOURCE_GPUs = GPU-b\n" in log(1, "export CUDA_VISIBLE_DEVICES=GPU-b")
    node.script("sbin/nvidia-smi", '[ "$3" = --id=0,1,MIG-c ] && printf "A100\\nA100\\nH100\\n"')
    given = log(3, "export CUDA_VISIBLE_DEVICES=0,1,MIG-c,3")
    assert "GPUs = 0 1 MIG-c\n" in given and 'GPU_NAMES = "A100,A100,H100"' in given


@given(st.integers(10, 365 * 86400))
@settings(derandomize=True)
def test_retirement_leaves_time_to_start_and_to_leave(walltime):
    assert usable_time(walltime) < lifetime(walltime) < walltime


def test_the_shipped_scripts_pass_shellcheck():
    shellcheck = shutil.which("shellcheck", path=Path(sys.executable).parent) or "shellcheck"
    scripts = [
        path for path in files("glideway.client.glideins.worker").iterdir() if path.suffix == ".sh"
    ]
    done = subprocess.run([shellcheck, *scripts], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
