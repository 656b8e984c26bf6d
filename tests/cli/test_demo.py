import contextlib
import json
import os
import pty
import re
import select
import signal
import socket
import subprocess

import psutil
import pytest

from glideway.cli.demo.pool import choose_address
from glideway.cli.demo.workload import SAMPLES_NOTE, SITES
from tests.support import GLIDEWAY, eventually, glideway, glideway_json, write_command

ANY_PORT = "--listen=127.0.0.1:0"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """The demo's temporary folder, whose name also marks each process that it starts."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("XDG_STATE_HOME", str(folder))  # nothing may stay there either
    yield folder
    assert list(folder.iterdir()) == []
    eventually(lambda: not marked_processes(folder), timeout=2)


def marked_processes(folder):
    processes = psutil.process_iter(["environ"])
    marked = [p for p in processes if (p.info["environ"] or {}).get("TMPDIR") == str(folder)]
    return [process for process in marked if process.pid != os.getpid()]


@contextlib.contextmanager
def running_demo(*flags, stdout=subprocess.PIPE, **options):
    with subprocess.Popen(
        [*GLIDEWAY, "demo", ANY_PORT, "--duration=60", *flags],
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=heed_signals,
        **options,
    ) as demo:
        try:
            yield demo
        finally:
            demo.terminate()


def heed_signals():
    """The tests may themselves run in the background, or under nohup."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def next_status(demo):
    line = demo.stdout.readline()
    assert line, demo.stderr.read()
    return json.loads(line)


def next_sites(demo):
    return {site["site"]: site for site in next_status(demo)["sites"]}


def codes(holder):
    return {problem["code"] for problem in holder["problems"]}


def client_of(site, demo):
    ours = (p for p in psutil.process_iter(["ppid", "cmdline"]) if p.info["ppid"] == demo.pid)
    return next((process for process in ours if site in (process.info["cmdline"] or ())), None)


def test_sites_of_different_sizes_run_real_jobs():
    with running_demo("--json") as demo:
        sites = next_sites(demo)
        for sample in SITES:
            total = sites[sample.name]["total"]
            assert total["capacity"]["cpus"]["total"] == sample.cpus
            assert total["jobs"]["held"] > 0
        eventually(lambda: next_sites(demo)[SITES[0].name]["total"]["jobs"]["submitted"] > 0)
        eventually(lambda: any(p.info["name"] == "sleep" for p in descendants(demo)))
        advice = next(line for line in demo.stderr if "status --server" in line)
        status = glideway_json("status", "--server", advice.split()[-1])
        assert {site["site"] for site in status["sites"]} >= {sample.name for sample in SITES}


def test_it_shows_labelled_troubles_and_outlives_a_client():
    with running_demo("--json", "--duration=10m") as demo:
        assert next_status(demo)["demand"]["notes"] == [SAMPLES_NOTE]
        client_of("sample-campus", demo).kill()
        for holds in (
            lambda: "unservable_jobs" in codes(next_status(demo)),
            lambda: "back_off" in codes(next_sites(demo)["sample-broken"]),
            lambda: any(each["spent"] for each in next_sites(demo)["sample-hpc"]["budgets"]),
            lambda: next_sites(demo)["sample-campus"]["state"] in ("stale", "offline"),
        ):
            eventually(holds, timeout=120, pause=0)
        assert "fails on purpose" in next_sites(demo)["sample-broken"]["failures"][0]["log_tail"]
        demo.terminate()
        assert demo.wait(60) == 0
        assert re.findall("The client of .*", demo.stderr.read()) == [
            "The client of sample-campus has ended (signal 9). "
            "The demo goes on without its reports."
        ]


def test_a_client_that_ends_while_starting_is_named_above_the_table():
    with running_demo() as demo:
        eventually(lambda: client_of("sample-gpu", demo), timeout=60).kill()
        assert any("The client of sample-gpu has ended" in line for line in demo.stdout)
        assert any(line.startswith("sample-hpc") for line in demo.stdout)


def descendants(demo):
    family = {process.pid for process in psutil.Process(demo.pid).children(recursive=True)}
    return [process for process in psutil.process_iter(["name"]) if process.pid in family]


def test_without_a_terminal_it_prints_plain_labelled_tables():
    output = glideway("demo", ANY_PORT, "--duration=0").stdout
    assert "Sample workload" in output and "\x1b" not in output
    assert all(site.name in output for site in SITES)


@pytest.mark.parametrize(
    "stop",
    [
        lambda demo: os.killpg(demo.pid, signal.SIGINT),
        lambda demo: demo.terminate(),
        lambda demo: demo.stdout.close(),
    ],
    ids=["Ctrl-C", "SIGTERM", "closed pipe"],
)
def test_it_stops_cleanly(stop):
    with running_demo("--json") as demo:
        next_sites(demo)
        stop(demo)
        assert demo.wait(30) == 0
        assert not re.search("Error|Traceback|has ended", demo.stderr.read())


def test_it_stops_cleanly_while_starting():
    with running_demo("--json") as demo:
        demo.stderr.readline()
        demo.terminate()
        assert demo.wait(30) == 0


def test_a_terminal_is_redrawn_until_it_hangs_up(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    with running_demo(stdout=terminal) as demo:
        os.close(terminal)
        shown = b""
        while shown.count(b"Sample workload") < 2:
            assert select.select([screen], [], [], 60)[0]
            shown += os.read(screen, 1 << 16)
        assert b"\x1b[2K" in shown
        os.killpg(demo.pid, signal.SIGHUP)
        os.close(screen)
        demo.wait(30)
        assert "Traceback" not in demo.stderr.read()


def test_a_dead_server_ends_the_demo_with_an_error():
    with running_demo("--json") as demo:
        next_sites(demo)
        [server] = [p for p in psutil.Process(demo.pid).children() if "--no-auth" in p.cmdline()]
        server.kill()
        assert demo.wait(60) == 1
        assert "Traceback" not in demo.stderr.read()


def test_a_real_batch_system_gets_a_site_and_gauges_go_to_statsd(tmp_path, monkeypatch):
    for name in ("squeue", "sinfo", "scontrol", "sbatch"):
        write_command(tmp_path / "bin", name, f"echo {name} >>{tmp_path}/calls; exit 1")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    with socket.socket(type=socket.SOCK_DGRAM) as statsd:
        statsd.bind(("127.0.0.1", 0))
        statsd.settimeout(60)
        with running_demo("--json", f"--statsd=127.0.0.1:{statsd.getsockname()[1]}") as demo:
            interval = eventually(lambda: next_sites(demo).get("real-slurm", {}).get("interval"))
            eventually(lambda: b"glideway.sample-" in statsd.recv(1 << 16), pause=0)
    assert interval == 60
    assert "sbatch" not in (tmp_path / "calls").read_text()


def test_a_taken_port_is_avoided_unless_asked_for(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        usual = choose_address(None)._replace(port=port)
        monkeypatch.setattr("glideway.server.settings.ServerSettings.listen", usual)
        assert choose_address(None).port != port
        refused = glideway("demo", f"--listen={usual}", check=False)
    assert refused.returncode and "cannot listen" in refused.stderr
    assert choose_address(None) == usual


def test_it_listens_on_loopback_only():
    refused = glideway("demo", "--listen=0.0.0.0:0", check=False)
    assert refused.returncode and "loopback" in refused.stderr
