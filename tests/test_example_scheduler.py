"""Schedulers from other packages: examples/scheduler, and the first step of its tutorial.

pip installs each into a temporary folder. It needs a package index, for setuptools.
"""

import ast
import json
import os
import pkgutil
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, eventually, glideway, glideway_json, write_command

EXAMPLE = ROOT / "examples/scheduler"
TUTORIAL = (ROOT / "docs/dev/writing-a-scheduler.md").read_text()
LITTER = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
TOYQ = [sys.executable, EXAMPLE / "tests/toyq.py"]

MONITORING_TESTS = """
from test_contract import ToyqStandIn, pytest
from glideway.client.schedulers.testing import MonitoringContract

class TestMonitoring(MonitoringContract):
    @pytest.fixture
    def stand_in(self):
        stand_in = ToyqStandIn()
        stand_in.lacks |= {lacks!r}
        return stand_in
"""


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", TUTORIAL, re.MULTILINE | re.DOTALL)


def run(*command, check=True, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(source):
    target = source.parent / "installed"
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    run(*pip, "install", "--no-deps", "--target", target, source)
    shutil.rmtree(source)
    return target


@pytest.fixture(scope="module")
def installed_example(tmp_path_factory):
    source = tmp_path_factory.mktemp("example") / "source"
    return install(shutil.copytree(EXAMPLE, source, ignore=LITTER))


@pytest.fixture(scope="module")
def installed_monitor(tmp_path_factory):
    source = tmp_path_factory.mktemp("monitor") / "source"
    source.mkdir()
    (source / "glideway_toyq.py").write_text(blocks("python")[0])
    (source / "pyproject.toml").write_text(blocks("toml")[0])
    return install(source)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A home and working folder with the tutorial's files, and toyq on the PATH."""
    write_command(tmp_path / "bin", "toyq", 'exec "{}" "{}" "$@"'.format(*TOYQ))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "site.toml").write_text(blocks("toml")[1])
    make_files = [line for line in blocks("sh")[1].splitlines() if not line.startswith("glideway")]
    run("sh", "-ec", "\n".join(make_files))
    return tmp_path


@pytest.fixture
def example(installed_example, site, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(installed_example), prepend=os.pathsep)


@pytest.fixture
def monitor(installed_monitor, site, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(installed_monitor), prepend=os.pathsep)


@pytest.fixture
def start_toyq(site):
    servers = []
    yield lambda: servers.append(subprocess.Popen([*TOYQ, "serve"]))
    for server in servers:
        server.terminate()
        server.wait(timeout=60)


def queue():
    return json.loads(run(*TOYQ, "list"))["jobs"]


def edit_settings(site, old, new):
    text = (site / "site.toml").read_text()
    assert old in text
    (site / "site.toml").write_text(text.replace(old, new))


def snapshot_of_two_jobs():
    run(*TOYQ, "submit", "--cpus=2", input="true")
    run(*TOYQ, "hold", run(*TOYQ, "submit", input="true").strip())
    total = glideway_json("snapshot", "--scheduler=toyq")["total"]
    jobs = total["jobs"]
    assert (jobs["idle"], jobs["held"], jobs["requested"]["idle"]["cpus"]) == (1, 1, 2)
    return total


def doctor(*flags):
    output = glideway("doctor", "--config=site.toml", "--json", *flags, check=False).stdout
    (finding,) = (f for f in json.loads(output) if f["check"] == "scheduler settings")
    return finding["result"], finding["detail"]


def run_contract(site, file="test_contract.py", text=None):
    """From a copy of the example's tests, so that only the installed adapter can be imported."""
    tests = shutil.copytree(EXAMPLE / "tests", site / "tests", ignore=LITTER)
    if text:
        (tests / file).write_text(text)
    only_pytest = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    command = sys.executable, "-m", "pytest", "-q", "--tb=short", tests / file
    return run(*command, check=False, env=only_pytest)


def test_without_the_package_there_is_no_such_scheduler(site):
    result = glideway("snapshot", "--scheduler=toyq", check=False)
    assert result.returncode and "'toyq' is not a scheduler" in result.stderr


def test_snapshot_reads_the_queue_and_the_node(example):
    assert snapshot_of_two_jobs()["capacity"]["cpus"] == {"total": 4, "free": 4}


@pytest.mark.parametrize(
    ("line", "words"),
    [("nise = 15", ["toyq.nise", "nice"]), ("nice = 20", ["toyq.nice", "19"])],
)
def test_a_wrong_setting_is_refused_by_name(example, site, line, words):
    edit_settings(site, "nice = 15", line)
    result = glideway("snapshot", "--config=site.toml", check=False)
    assert result.returncode and all(word in result.stderr for word in words), result.stderr


def test_doctor_shows_its_check(example, start_toyq):
    assert doctor() == ("warning", "toyq is not starting jobs; run `toyq serve`")
    start_toyq()
    eventually(lambda: doctor() == ("ok", "toyq is starting jobs; glideins run at niceness 15"))


def test_a_bug_report_keeps_its_vocabulary_and_no_name(example, site):
    run(*TOYQ, "submit", "--name=thesis", input="true")
    doctor("--save=report.txt")
    report = (site / "report.txt").read_text()
    assert '"free_cpus": 4' in report and '"state": "waiting"' in report
    assert "thesis" not in report


def test_glideins_are_submitted_run_and_stopped(example, site, start_toyq):
    run(*TOYQ, "hold", run(*TOYQ, "submit", "--name=mine", input="true").strip())
    assert "#TOYQ --cpus=1 " in glideway("client", "--config=site.toml", "--dry-run").stdout
    assert len(queue()) == 1

    for _ in range(2):  # the second cycle finds the glideins, and adds none
        glideway("client", "--config=site.toml", "--once")
        assert [job["state"] for job in queue()] == ["held", "waiting", "waiting", "waiting"]

    start_toyq()
    niceness = f"niceness {min(os.nice(0) + 15, 19)}\n"
    logs = site / "state"
    eventually(lambda: sum(niceness in log.read_text() for log in logs.rglob("*.log")) == 3)
    assert [job["state"] for job in queue()] == ["held", "running", "running", "running"]

    glideway("stop", "--config=site.toml")
    assert [job["state"] for job in queue()] == ["held", "ended", "ended", "ended"]


def test_the_example_passes_the_contract_suite(example, site):
    output = run_contract(site)
    assert re.fullmatch(r"\d+ passed in .*", output.splitlines()[-1]), output


def test_a_scheduler_with_only_read_monitors(monitor):
    assert snapshot_of_two_jobs().get("capacity") is None


def test_a_scheduler_with_only_read_is_refused_glideins(monitor, site):
    edit_settings(site, "[toyq]\nnice = 15\n", "")
    result = glideway("client", "--config=site.toml", "--once", check=False)
    assert result.returncode and "[glideins]" in result.stderr, result.stderr
    assert queue() == []


def test_a_scheduler_with_only_read_passes_the_monitoring_contract(monitor, site):
    text = MONITORING_TESTS.format(lacks={"nodes", "ended jobs"})
    output = run_contract(site, "test_monitoring.py", text)
    assert re.fullmatch(r"\d+ passed, 4 skipped in .*", output.splitlines()[-1]), output


def test_a_breach_of_the_contract_is_explained(monitor, site):
    output = run_contract(site, "test_monitoring.py", MONITORING_TESTS.format(lacks=set()))
    assert 'the snapshot has no nodes; if that is meant, add "nodes" to `lacks`' in output
    assert "`state` and `succeeded` of a job that failed and one that did not: expected" in output
    assert output.splitlines()[-1].startswith("2 failed"), output


def test_the_tutorial_quotes_the_example():
    files = EXAMPLE / "glideway_toyq.py", EXAMPLE / "tests/test_contract.py"
    code = "".join(file.read_text() for file in files)
    quotes = blocks("python")[1:]
    assert quotes and [quote for quote in quotes if quote not in code] == []


def test_the_example_imports_only_the_names_that_are_public():
    page = (ROOT / "docs/reference/compatibility.md").read_text()
    rows = re.findall(r"^\| `(glideway\.[\w.]+)` \| (.*?) \|", page, re.MULTILINE)
    public = {f"{module}:{name}" for module, names in rows for name in re.findall(r"\w+", names)}
    for name in public:
        pkgutil.resolve_name(name)
    sources = [blocks("python")[0], *(file.read_text() for file in EXAMPLE.rglob("*.py"))]
    imported = {
        f"{node.module}:{alias.name}"
        for source in sources
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("glideway.")
        for alias in node.names
    }
    assert imported and imported <= public
