"""The Python names that other packages may use, and a plugin that was written for the release."""

import json
import re
import shutil
import textwrap
from pathlib import Path

import pytest

from tests.compatibility.compare import breaks, side_by_side
from tests.compatibility.versions import CURRENT
from tests.support import ROOT

# What the release's manual promises, under "Adding a scheduler".
RELEASED_CLASSES = [
    "glideway.client.schedulers.base.Scheduler",
    "glideway.client.glideins.launch.Launch",
    *(f"glideway.client.snapshot.{n}" for n in ("Job", "Node", "NodeUsage", "Snapshot", "State")),
    "glideway.common.messages.Resources",
    "glideway.common.runner.CommandError",
    "glideway.common.errors.SchedulerError",
    "glideway.common.errors.RejectedError",
]
RUNNER = "glideway.common.runner.Runner"  # of which only `run` is promised


def documented_names():
    """Returns the names in the table of docs/reference/compatibility.md, by module."""
    page = (ROOT / "docs/reference/compatibility.md").read_text()
    table = page.partition("| Module | Names |")[2].partition("\n\n")[0]
    rows = [line.split("|")[1:3] for line in table.splitlines()[2:]]
    return {module.strip("` "): re.findall(r"`([^`]+)`", names) for module, names in rows}


@pytest.mark.parametrize(("module", "names"), documented_names().items())
def test_a_documented_module_can_be_the_first_import(module, names):
    CURRENT.run_python("-c", f"from {module} import {', '.join(names)}")


def test_the_table_has_the_releases_names():
    listed = {f"{module}.{name}" for module, names in documented_names().items() for name in names}
    assert {*RELEASED_CLASSES, "glideway.cli.main.main"} - listed == set()


def test_the_releases_classes_keep_their_members_and_signatures(release):
    paths = [*RELEASED_CLASSES, RUNNER]
    old, new = side_by_side(lambda version: version.describe("classes", *paths), release, CURRENT)
    old[RUNNER]["members"] = {"run": old[RUNNER]["members"]["run"]}
    for path in paths:
        assert set(new[path].pop("abstract")) <= set(old[path].pop("abstract"))
    assert breaks(old, new) == []


def test_a_console_script_of_the_release_still_runs():
    script = "import sys; from glideway.cli.main import main; sys.exit(main())"
    assert CURRENT.run_python("-c", script, "--version").stdout.startswith("glideway")


def install_plugin(folder):
    """Lays the plugin out as pip would, and returns the environment that finds it."""
    (metadata := folder / "folder_scheduler-1.0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text(
        "Metadata-Version: 2.1\nName: folder-scheduler\nVersion: 1.0"
    )
    (metadata / "entry_points.txt").write_text(
        "[glideway.schedulers]\nfolder = folder_scheduler:Folder\n"
    )
    shutil.copy(Path(__file__).with_name("folder_scheduler.py"), folder)
    return {"PYTHONPATH": str(folder)}


def run_a_site_on_the_plugin(version, folder):
    env, queue, config = install_plugin(folder / "packages"), folder / "queue", folder / "site.toml"
    settings = """
        site = "cedar"
        scheduler = "folder"
        transport = "none"
        state_dir = "state"
        [glideins]
        start_script = "start.sh"
        demand_file = "demand.json"
        [glideins.partitions.main]
        directives = ["#FOLDER account=physics"]
        submit_arguments = ["--quiet"]
    """
    config.write_text(textwrap.dedent(settings))
    (folder / "start.sh").write_text("#!/bin/sh\n")
    (folder / "start.sh").chmod(0o755)

    def cycle(demand, check=True):
        (folder / "demand.json").write_text(json.dumps([{"memory": 1000, "count": demand}]))
        return version.run("client", "--once", "--config", config, env=env, check=check).stderr

    assert "the folder is unreadable (exit code 2)" in cycle(3, check=False)
    queue.mkdir()
    cycle(3)
    scripts = [job.read_text() for job in queue.iterdir()]
    assert len(scripts) == 3
    cycle(1)
    total = version.json("snapshot", "--config", config, env=env)["total"]
    assert (total["glideins"]["idle"], total["capacity"]["cpus"]["free"]) == (1, 8)
    version.run("stop", "--config", config, env=env)
    assert list(queue.iterdir()) == []

    version.run("resume", "--config", config, env=env)
    config.write_text('commands.tee = "false"\n' + config.read_text())
    assert "the folder refuses jobs" in cycle(3)
    return re.findall(r"^#FOLDER.*", scripts[0], re.MULTILINE)


def test_a_plugin_for_the_release_works_unchanged(release, tmp_path):
    runs = (release, tmp_path / "old"), (CURRENT, tmp_path / "new")
    old, new = side_by_side(lambda run: run_a_site_on_the_plugin(*run), *runs)
    assert "#FOLDER account=physics" in old
    assert new == old
