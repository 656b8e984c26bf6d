"""Sites that wrap their scheduler's commands, and packages that bring a scheduler."""

import os
import re

import pytest

from glideway.client.reader import Reader
from glideway.client.schedulers.command import run_each
from glideway.client.settings import ClientSettings
from glideway.common.errors import ConfigError
from glideway.common.runner import CommandError, Overrides, Runner, parse_command_line
from tests.support import glideway, glideway_json, write_command

ODD = ["a b", "$(echo no)", "it's", "|;\n", ""]
PLUGIN = """
import time
from glideway.client.schedulers.base import Scheduler
from glideway.client.snapshot import Job, Snapshot, State

class Toy(Scheduler):
    commands = ("toyq",)
    vocabulary = "all waiting"

    def read(self, ended_since):
        rows = [line.split() for line in self.runner.run(["toyq", "--all"]).splitlines()]
        states = {"WAITING": State.IDLE}
        jobs = [Job(id=row[0], state=states[row[1]], partitions=(row[2],)) for row in rows]
        return Snapshot(time=time.time(), jobs=jobs, nodes=None)
"""


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """With a stand-in for ssh, which like the real one hands a line to a shell with a profile."""
    folder = tmp_path / "bin"
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    write_command(folder, "ssh", 'shift; exec env -i PATH="$PATH" SQUEUE_USERS=me sh -c "$*"')
    write_command(folder, "squeue", 'printf "[%s]" "$SQUEUE_USERS" "$TZ" "$@"; cat')
    return folder


@pytest.mark.parametrize(
    "overrides",
    [
        Overrides({"squeue": parse_command_line("nice -n 1 squeue")}),
        Overrides({"squeue": parse_command_line("ssh login1 squeue")}),
        Overrides(prefix=parse_command_line(["ssh", "login1"])),
    ],
)
def test_arguments_variables_and_input_arrive_unchanged(commands, overrides):
    runner = Runner(10, overrides=overrides)
    output = runner.run(["squeue", *ODD], env={"TZ": "UTC0"}, unset=("SQUEUE_",), stdin="script")
    assert output == "".join(f"[{word}]" for word in ["", "UTC0", *ODD]) + "script"


def test_a_lost_ssh_connection_leaves_the_outcome_unknown(commands):
    write_command(commands, "ssh", "exit 255")
    with pytest.raises(CommandError) as caught:
        Runner(10, overrides=Overrides(prefix=["ssh", "login1"])).run(["sbatch"])
    assert caught.value.code is None


def test_over_ssh_a_job_that_is_gone_is_no_error_even_with_code_255(commands):
    runner, gone = Runner(10, overrides=Overrides(prefix=["ssh", "login1"])), re.compile("finished")
    write_command(commands, "ssh", "echo 'Job has already finished' >&2; exit 255")
    run_each(lambda *words: runner.run(words), [["bkill", "7"]], gone)
    write_command(commands, "ssh", "printf 'finished\\nConnection closed' >&2; exit 255")
    with pytest.raises(CommandError, match="Connection closed"):
        run_each(lambda *words: runner.run(words), [["bkill", "7"]], gone)


def test_over_ssh_our_jobs_are_those_of_the_remote_account(commands):
    write_command(commands, "id", "echo 'uid=4711(pilot) gid=1(x)'")
    settings = ClientSettings(scheduler="slurm", commands={"squeue": ("ssh", "login1", "squeue")})
    assert Reader(settings).scheduler.account == (4711, "pilot")


def test_a_mistyped_override_gets_the_nearest_name():
    with pytest.raises(ConfigError, match="did you mean `squeue`"):
        Reader(ClientSettings(scheduler="slurm", commands={"sqeue": ("x",)}))


@pytest.fixture
def toy(tmp_path, commands, monkeypatch):
    (tmp_path / "toy_adapter.py").write_text(PLUGIN)
    (metadata := tmp_path / "toy-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[glideway.schedulers]\ntoy = toy_adapter:Toy\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    line = "WAITING atlas alice /home/alice/thèse.sh n7.example.org 192.0.2.7 2027-01-01T10:00:00"
    write_command(commands, "toyq", f"echo 1 {line}; echo 2 {line}")
    (tmp_path / "site.toml").write_text('scheduler = "toy"\ntransport = "none"')
    return ["--config", tmp_path / "site.toml"]


def test_another_package_adds_a_scheduler(toy):
    assert glideway_json("snapshot", *toy)["total"]["jobs"]["idle"] == 2


def test_doctor_shows_what_it_ran_and_saves_that_without_names(toy, tmp_path):
    shown = glideway("doctor", *toy, "--save", tmp_path / "report.txt").stdout
    assert "toyq --all: 2 lines" in shown
    assert "2 idle in atlas" in shown
    saved = (tmp_path / "report.txt").read_text()
    assert "$ toyq --all\n1 WAITING name1 name2 /name3/name2/name4." in saved
    assert "2027-01-01T10:00:00\n" in saved
    assert "2 idle in name1" in saved
    assert not [word for word in ("alice", "atlas", "thèse", "example", "192.0") if word in saved]


@pytest.mark.parametrize("command", ["client --once", "client --dry-run", "stop", "doctor --json"])
def test_glideins_need_a_scheduler_that_submits(toy, tmp_path, command):
    with toy[1].open("a") as file:
        file.write('\n[glideins]\nmax_total = 1\ncollector = "localhost"\n')
        file.write("[glideins.partitions.main]\n")
    options = ["--site", "cedar", "--state-dir", tmp_path / "state"]
    result = glideway(*command.split(), *toy, *options, check=False)
    assert result.returncode != 0
    for words in ("toy can only monitor", "remove [glideins]"):
        assert words in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("body", "found"),
    [
        ("return None", []),
        ("return 'fine'", [("ok", "fine")]),
        ("raise Advice('odd')", [("warning", "odd")]),
        ("raise ConfigError('wrong')", [("failed", "wrong")]),
    ],
)
def test_doctor_shows_the_adapters_own_check(toy, tmp_path, body, found):
    imports = "from glideway.common.checks import Advice\nfrom glideway.common.errors import *"
    check = f"    def doctor_check(self):\n        {body}\n"
    (tmp_path / "toy_adapter.py").write_text(imports + PLUGIN + check)
    findings = glideway_json("doctor", *toy, check=False)
    own = [each for each in findings if each["check"] == "scheduler settings"]
    assert [(each["result"], each["detail"]) for each in own] == found
