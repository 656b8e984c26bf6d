"""Runs a version of Glideway: this checkout, or a release from the git history."""

import compileall
import io
import json
import os
import site
import subprocess
import sys
import tarfile
import venv
from dataclasses import dataclass
from pathlib import Path

from tests.support import ROOT, Daemon, skip_outside_ci

# The commit of every release that this checkout must stay compatible with.
RELEASES = ["68b81d2"]

FOLDERS = ["common", "client", "server", "cli"]


@dataclass(frozen=True)
class Version:
    """An interpreter, and the folder of the Glideway that it imports."""

    python: Path
    source: Path

    def run_python(self, *arguments, check=True, env=None):
        result = subprocess.run(
            [self.python, "-P", *map(str, arguments)],
            env=environment() | (env or {}),
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert "Traceback" not in result.stderr, result.stderr
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result

    def run(self, *arguments, **options):
        return self.run_python("-m", "glideway.cli", *arguments, **options)

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout)

    def describe(self, topic, *arguments):
        """Returns what describe.py finds in this version."""
        script = Path(__file__).with_name("describe.py")
        return json.loads(self.run_python(script, topic, *arguments).stdout)


CURRENT = Version(Path(sys.executable), ROOT)


class VersionDaemon(Daemon):
    """A `glideway` process of the given version."""

    def __init__(self, version, log_file, arguments, env=None):
        super().__init__(log_file, arguments)
        self.version, self.env = version, env or {}

    def start(self):
        command = [self.version.python, "-P", "-m", "glideway.cli", *map(str, self.arguments)]
        with self.log_file.open("a") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, env=environment() | self.env
            )
        return self


def environment():
    """Returns our variables, without those that name a proxy, other code or another repository."""
    return {
        name: value
        for name, value in os.environ.items()
        if not (name.lower().endswith("_proxy") or name.startswith("GIT_") or name == "PYTHONPATH")
    }


def install_release(commit, folder, repository=ROOT):
    """Unpacks a commit into a virtual environment that borrows this one's dependencies.

    PYTHONPATH would not do: a child process may drop it, and the editable install would supply
    every module that the release lacks. Python runs no .pth file in a folder that another .pth
    file names, so the editable install does not exist in the new environment.
    """
    archive = _archive(commit, repository)
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        # Python has had extraction filters since 3.11.4.
        files.extraction_filter = getattr(tarfile, "data_filter", None)
        files.extractall(packages / "glideway")
    compileall.compile_dir(packages / "glideway", quiet=1)  # as pip would; processes start faster
    return Version(folder / "bin" / "python", packages / "glideway")


def _archive(commit, repository):
    command = ["git", "-C", repository, "archive", "--format=tar", commit, *FOLDERS]
    try:
        result = subprocess.run(command, env=environment(), capture_output=True)
        if result.returncode == 0:
            return result.stdout
        cause = result.stderr.decode().strip()
    except FileNotFoundError:
        cause = "git is not installed"
    problem = (
        f"cannot get the release {commit} from the git history ({cause}); "
        "use a full clone, or run `git fetch --unshallow`"
    )
    return skip_outside_ci(problem)
