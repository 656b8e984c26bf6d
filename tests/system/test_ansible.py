"""The roles, applied to the testbed's throwaway root. scripts/test builds the wheels beforehand."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support import ROOT, eventually, free_port, is_listening

ANSIBLE, WHEELS, TOOLS = (
    ROOT / "deploy" / "ansible",
    ROOT / "build" / "wheels",
    Path(sys.prefix) / "bin",
)
SITE = 'Zürich "1"'


def run(*command, user=None, **options):
    prefix = ["runuser", "-u", user, "--"] if user else []
    environment = {**os.environ, "LC_ALL": "C.UTF-8", "PATH": f"{TOOLS}:{os.environ['PATH']}"}
    options = {"cwd": "/", "stdin": subprocess.DEVNULL, "env": environment, **options}
    done = subprocess.run(
        [*prefix, *command], capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def unit_command(name):
    unit = Path(f"/etc/systemd/system/{name}.service").read_text()
    settings = dict(line.split("=", 1) for line in unit.splitlines() if "=" in line)
    return settings["User"], shlex.split(settings["ExecStart"])


@pytest.fixture
def start_unit():
    started = []

    def start(name):
        user, command = unit_command(name)
        started.append(subprocess.Popen(command, user=user, cwd="/"))

    yield start
    for process in started:
        process.kill()
        process.wait()


def test_the_roles_pass_ansible_lint(tmp_path):
    run("cp", "-r", ANSIBLE, tmp_path)  # it writes a cache beside them
    run("ansible-lint", "--offline", "--profile=production", cwd=tmp_path / "ansible")


def test_the_servers_role_writes_the_unit_of_the_manual():
    template = ANSIBLE / "roles/glideway_server/templates/glideway-server.service.j2"
    rendered = template.read_text().replace("{{ glideway_install_dir }}", "/opt/glideway")
    by_hand = (ROOT / "deploy/systemd/glideway-server.service").read_text()
    assert rendered.splitlines()[1:] == by_hand.splitlines()[1:]


def test_a_server_with_a_database_gets_the_extra(tmp_path):
    (pip := tmp_path / "bin" / "pip").parent.mkdir()
    pip.write_text(f'#!/bin/sh\necho "$@" >>{tmp_path}/calls\n')
    pip.chmod(0o755)
    plays = [
        {
            "hosts": "localhost",
            "gather_facts": False,
            "vars": {
                "glideway_install_source": "a.whl",
                "glideway_install_dir": str(tmp_path),
                "glideway_server_settings": settings,
            },
            "roles": [str(ANSIBLE / "roles/glideway_install")],
            "handlers": [{"name": "Glideway changed", "debug": {}}],
        }
        for settings in ({}, {"database": "postgresql://db/glideway"})
    ]
    (tmp_path / "plays.json").write_text(json.dumps(plays))
    run("ansible-playbook", tmp_path / "plays.json")
    packages = [call.split()[2:] for call in (tmp_path / "calls").read_text().splitlines()]
    assert packages == [["a.whl"], ["a.whl", "glideway[postgres]"]]


def test_the_roles_install_a_working_server_and_client_and_then_change_nothing(
    tmp_path, start_unit
):
    port, program = free_port(), "/opt/glideway/bin/glideway"
    url = f"ws://127.0.0.1:{port}/jsonrpc"
    (wheel,) = WHEELS.glob("glideway-*.whl")
    host = {
        "ansible_connection": "local",
        "ansible_become": False,
        "ansible_python_interpreter": sys.executable,
        "glideway_install_source": str(wheel),
        "glideway_install_python": os.path.realpath(sys.executable),
        "glideway_install_pip_arguments": f"--no-index --no-compile --find-links {WHEELS}",
        "glideway_server_settings": {"listen": f"127.0.0.1:{port}"},
        "glideway_client_user": "pilot",
        "glideway_client_settings": {"server": url, "site": SITE, "local": {"cpus": 2}},
    }

    def apply(**more):
        hosts = {"hosts": {"h": host | more}}
        groups = {"glideway_server": hosts, "glideway_clients": hosts}
        (tmp_path / "hosts.json").write_text(json.dumps(groups))
        output = run("ansible-playbook", "-i", tmp_path / "hosts.json", ANSIBLE / "site.yml")
        assert "gw_" not in output
        return int(re.search(r"changed=(\d+)", output)[1])

    def site():
        token = ["--token-file", "/etc/glideway/site.token"]
        return json.loads(run(program, "status", "--server", url, *token, "--json"))["sites"][0]

    for folder in ("/etc/systemd/system", "/etc/cron.d"):
        Path(folder).mkdir(parents=True, exist_ok=True)
    assert apply() > 0
    assert not Path("/etc/glideway/site.toml").exists()
    start_unit("glideway-server")
    eventually(lambda: is_listening(port), timeout=90)
    token = run(
        program, "token", "add", SITE, "--config", "/etc/glideway/server.toml", user="glideway"
    )
    host |= {"glideway_client_enabled": True, "glideway_client_token": token.strip()}

    assert apply(glideway_client_mode="cron", glideway_client_cron_minutes=5) > 0
    assert tomllib.loads(Path("/etc/glideway/site.toml").read_text())["local"] == {"cpus": 2}
    user, line = Path("/etc/cron.d/glideway-client").read_text().splitlines()[-1].split(None, 6)[5:]
    run("sh", "-c", line, user=user)
    assert (site()["state"], site()["scheduler"], site()["interval"]) == ("online", "slurm", 300)

    assert apply() > 0
    assert apply(glideway_client_instance="ligo") > 0
    second = tomllib.loads(Path(unit_command("glideway-client-ligo")[1][-1]).read_text())
    assert second["state_dir"] == "/var/lib/glideway-client-ligo"
    assert Path("/etc/glideway", second["token_file"]).samefile("/etc/glideway/site-ligo.token")
    assert apply() == 0
    assert not Path("/etc/cron.d/glideway-client").exists()
    start_unit("glideway-client")
    eventually(lambda: site()["connected"], timeout=60)
