"""Sinks from other packages: examples/sink, the first step of its tutorial, and broken ones.

pip installs the example into a temporary folder. It needs a package index, for setuptools.
"""

import os
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.server.sinks.support import report, section
from tests.support import ROOT, eventually, free_port, glideway, glideway_json

EXAMPLE = ROOT / "examples/sink"
TUTORIAL = (ROOT / "docs/dev/writing-a-sink.md").read_text()
LITTER = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
SINK = "from glideway.server.sinks.base import Sink\nclass Other(Sink):\n"
WORKING = f"{SINK}    def send(self, reports): pass\n"


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", TUTORIAL, re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    source = shutil.copytree(EXAMPLE, folder / "source", ignore=LITTER)
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check", "install", "--no-deps"]
    subprocess.run([*pip, "--target", folder / "installed", source], check=True, timeout=600)
    shutil.rmtree(source)
    return folder / "installed"


@pytest.fixture
def example(installed, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(installed), prepend=os.pathsep)


@pytest.fixture
def install_module(tmp_path, monkeypatch):
    """Lays out a package as pip does, but at once. Its sinks are given as name="Class"."""

    def install(code, **sinks):
        metadata = tmp_path / "packages/other-1.dist-info"
        metadata.mkdir(parents=True)
        (metadata / "METADATA").write_text("Name: other\nVersion: 1\n")
        points = "".join(f"{name} = other:{sink}\n" for name, sink in sinks.items())
        (metadata / "entry_points.txt").write_text(f"[glideway.sinks]\n{points}")
        (metadata.parent / "other.py").write_text(code)
        monkeypatch.setenv("PYTHONPATH", str(metadata.parent), prepend=os.pathsep)

    return install


@pytest.fixture
def config(tmp_path):
    """Writes the server's settings, and returns the flags that name them."""

    def write(text):
        (tmp_path / "server.toml").write_text(f"no_auth = true\n{text}\n")
        return "--config", tmp_path / "server.toml"

    return write


def idle_rows(file):
    """Returns no rows until the sink has written some."""
    query = "SELECT site, partition, time, value FROM metrics WHERE name = 'jobs.idle'"
    try:
        with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)) as database:
            return database.execute(f"{query} ORDER BY time, partition").fetchall()
    except sqlite3.OperationalError:
        return []


def refusal(flags):
    done = glideway("server", *flags, "--listen", f"127.0.0.1:{free_port()}", check=False)
    assert done.returncode == 1
    return done.stderr


def doctor(flags):
    address = f"127.0.0.1:{free_port()}"
    found = glideway_json("doctor", "server", *flags, "--listen", address, check=False)
    return {each["check"]: (each["result"], each["detail"]) for each in found}


def test_reports_arrive_and_wait_through_an_outage(example, config, start_server, tmp_path):
    file = tmp_path / "data/metrics.db"
    file.parent.mkdir()
    server = start_server(*config('[sqlite]\nfile = "data/metrics.db"'))
    first = report(age=30, idle=3, partitions={"gpu": section(idle=2)})
    server.send("cedar", first)
    rows = [("cedar", "", first.time, 3), ("cedar", "gpu", first.time, 2)]
    eventually(lambda: idle_rows(file) == rows)

    away = file.parent.rename(tmp_path / "away")
    for later in report(age=20, idle=4), report(age=10, idle=5):
        server.send("cedar", later)
        rows.append(("cedar", "", later.time, later.total.jobs.idle))

    def shows_outage():
        (sink,) = server.status()["sinks"]
        return sink["backlog"] == 2 and f"cannot write {file}" in (sink["error"] or "")

    eventually(shows_outage)
    away.rename(file.parent)
    eventually(lambda: idle_rows(file) == rows, timeout=40)
    healthy = {"name": "sqlite", "error": None, "backlog": 0}
    eventually(lambda: server.status()["sinks"] == [healthy])


def test_two_sinks_of_one_class_each_get_their_own_table(
    example, install_module, config, start_server, tmp_path
):
    install_module("from glideway_sqlite import SqliteSink", totals="SqliteSink")
    tables = '[sqlite]\nfile = "all.db"\n[totals]\nfile = "totals.db"\npartitions = false'
    start_server(*config(tables)).send("cedar", report(partitions={"gpu": section()}))
    eventually(lambda: [row[1] for row in idle_rows(tmp_path / "all.db")] == ["", "gpu"])
    eventually(lambda: [row[1] for row in idle_rows(tmp_path / "totals.db")] == [""])


def test_a_wrong_table_is_refused(example, config):
    (promised,) = re.findall(r"^server\.toml: .*", TUTORIAL, re.MULTILINE)
    assert promised in refusal(config('[sqlite]\nfile = "m.db"\npartitons = false'))
    assert "`sqlite`: needs the setting `file`" in refusal(config("[sqlite]"))


def test_doctor_shows_the_check_only_if_the_sink_is_configured(example, config, tmp_path):
    assert "sqlite" not in doctor(config(""))
    flags, folder = config('[sqlite]\nfile = "data/metrics.db"'), tmp_path / "data"
    problem = f"cannot write in {folder}; create that folder, or change `file`"
    assert doctor(flags)["sqlite"] == ("failed", problem)
    folder.mkdir()
    assert doctor(flags)["sqlite"] == ("ok", f"{folder} is writable")
    assert list(folder.iterdir()) == []


def test_the_tutorial_builds_the_example():
    module = (EXAMPLE / "glideway_sqlite.py").read_text()
    assert "\n".join(blocks("python")[1:]) == module.partition("\n\n")[2]
    assert blocks("toml") == [(EXAMPLE / "pyproject.toml").read_text()]


def test_the_tutorials_first_sink_needs_only_send(install_module, config, start_server):
    install_module(blocks("python")[0], sqlite="SqliteSink")
    flags = config("[sqlite]")
    server = start_server(*flags)
    server.send("laptop", report())
    eventually(lambda: "laptop None jobs.idle 0\n" in server.log)
    assert "sqlite" not in doctor(flags)


def test_a_sink_without_a_table_is_never_imported(install_module, config, start_server, tmp_path):
    mark = tmp_path / "imported"
    install_module(f"open({str(mark)!r}, 'w').close()\nraise RuntimeError", other="Other")
    assert start_server(*config("")).status()["sinks"] == []
    assert "other" not in doctor(config(""))
    assert not mark.exists()


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import a_missing_module", "a_missing_module"),
        ("def broken(:", "SyntaxError"),
        ("raise RuntimeError('no licence')", "no licence"),
        ("class Other: pass", "no subclass of Sink"),
        (f"{SINK}    pass", "abstract method"),
        (f"{WORKING}    settings_class = dict", "not a dataclass"),
        (f"{WORKING}    def __init__(self, settings): raise OSError('no driver')", "no driver"),
    ],
)
def test_a_broken_sink_with_a_table_is_named(install_module, config, code, cause):
    install_module(code, other="Other")
    message = refusal(config("[other]"))
    assert "the sink other" in message
    assert cause in message


def test_a_bug_in_a_check_fails_only_that_check(install_module, config):
    install_module(f"{WORKING}    def doctor_check(self): raise KeyError('oops')", other="Other")
    found = doctor(config("[other]"))
    assert found["other"] == ("failed", "internal error: KeyError('oops')")
    assert found["address"][0] == "ok"
