"""Glideway, installed as a user would, works far from its checkout. Needs a package index."""

import json
import os
import shutil
import subprocess
import sys
import venv

import pytest

from tests.support import ROOT

LITTER = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
LIST_FILES = "import importlib.metadata as m; print(*m.files('glideway'), sep='\\n')"


def run(*command, cwd):
    # A git hook's variables would point git at the checkout.
    env = {k: v for k, v in os.environ.items() if k != "PYTHONPATH" and not k.startswith("GIT_")}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(autouse=True)
def clean_environment():
    """Replaces the usual one, which would take pip's proxy away."""


def wheel(source):
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", source.parent, ".", cwd=source)
    [file] = source.parent.glob("glideway-*.whl")
    return file


def git_url(source):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    shutil.copy(ROOT / ".gitignore", source)
    run(*git, "init", cwd=source)
    run(*git, "add", ".", cwd=source)
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "-m", "Test", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_the_installed_demo_runs(package, tmp_path):
    # A build leaves files that later builds would take in, so it happens in a copy.
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=LITTER)
    venv.create(tmp_path / "venv", symlinks=True)
    python, glideway = tmp_path / "venv/bin/python", tmp_path / "venv/bin/glideway"
    run(*PIP, "--python", python, "install", "--no-compile", package(source), cwd=tmp_path)
    shutil.rmtree(source)

    output = run(glideway, "demo", "--json", "--duration=0", "--listen=127.0.0.1:0", cwd=tmp_path)
    sites = json.loads(output.splitlines()[-1])["sites"]
    assert sum(site["total"]["jobs"]["running"] for site in sites if "sample" in site["site"]) > 0

    files = run(python, "-c", LIST_FILES, cwd=tmp_path).splitlines()
    top_level = {file.split("/")[0] for file in files if ".dist-info/" not in file}
    assert top_level == {"glideway", ".."}  # the latter holds the command
    for folder in ("common", "client", "server", "cli"):
        modules = {f"glideway/{file.relative_to(ROOT)}" for file in (ROOT / folder).rglob("*.py")}
        assert modules <= set(files)
