"""The other tests' oracle is the release's own code, and nothing of this checkout."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.compatibility.pool import PATIENCE
from tests.compatibility.versions import CURRENT, RELEASES, environment, install_release
from tests.support import ROOT, eventually

# Each Python process that finds this as `sitecustomize` lists its Glideway modules as it exits.
WITNESS = """
import atexit, json, os, pathlib, sys

@atexit.register
def list_modules():
    specs = [getattr(module, "__spec__", None) for module in list(sys.modules.values())]
    files = [spec.origin for spec in specs if spec and spec.name.startswith("glideway.")]
    draft = pathlib.Path(__file__).with_name(f"{os.getpid()}.draft")
    draft.write_text(json.dumps({"main": sys.argv[0], "files": files}))
    draft.rename(draft.with_suffix(".json"))
"""


def test_the_releases_processes_and_their_children_load_only_its_files(
    release, server, site, tmp_path
):
    (tmp_path / "sitecustomize.py").write_text(WITNESS)
    watched = {"PYTHONPATH": str(tmp_path)}
    server.start(release, env=watched)
    server.set_demand(1)
    site.start(release, env=watched)
    server.wait_for_glideins(running=1, idle=0)
    site.stop()
    server.stop()
    site.fail_glideins()  # then the local queue's dispatcher, a child of the client, exits too

    def witnessed():
        processes = [json.loads(file.read_text()) for file in tmp_path.glob("*.json")]
        assert {Path(each["main"]).stem for each in processes} == {"__main__", "dispatcher"}
        assert len(processes) >= 3
        return processes

    for process in eventually(witnessed, PATIENCE):
        assert process["files"]
        assert [f for f in process["files"] if not Path(f).is_relative_to(release.source)] == []


def test_the_release_cannot_fall_back_on_this_checkouts_modules(release):
    added = [
        f"glideway.common.{file.stem}"
        for file in (ROOT / "common").glob("*.py")
        if not (release.source / "common" / file.name).exists()
    ]
    count = "import sys, importlib.util as u; print(sum(map(bool, map(u.find_spec, sys.argv[1:]))))"
    names = ["glideway.common.errors", *added]
    assert int(release.run_python("-I", "-c", count, *names).stdout) == 1
    assert int(CURRENT.run_python("-I", "-c", count, *names).stdout) == len(names)


def test_the_current_version_is_this_checkout():
    file = CURRENT.run_python("-c", "import glideway.common as c; print(c.__file__)").stdout
    assert Path(file.strip()).samefile(CURRENT.source / "common" / "__init__.py")


@pytest.mark.parametrize(
    ("in_ci", "outcome"), [(False, pytest.skip.Exception), (True, pytest.fail.Exception)]
)
def test_a_missing_history_skips_the_tests_but_fails_the_ci(
    release, tmp_path, monkeypatch, in_ci, outcome
):
    subprocess.run(["git", "init", "-q", tmp_path], check=True, env=environment())
    monkeypatch.delenv("GLIDEWAY_CI", raising=False)
    if in_ci:
        monkeypatch.setenv("GLIDEWAY_CI", "1")
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception)) as raised:
        install_release(RELEASES[0], tmp_path / "release", repository=tmp_path)
    assert raised.type is outcome
    assert "use a full clone" in str(raised.value)
