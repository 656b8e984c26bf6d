"""Helpers for tests that start real processes."""

import json
import os
import socket
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

from glideway.client.delivery.rpc_client import call
from glideway.client.settings import ClientSettings
from glideway.common.messages.calls import Receipt, ReportCall
from glideway.common.messages.report import Report

ROOT = Path(__file__).resolve().parent.parent
GLIDEWAY = [sys.executable, "-m", "glideway.cli"]


def skip_outside_ci(problem):
    """Skips a test for what this machine lacks. CI must have it, so there the test fails."""
    if "GLIDEWAY_CI" in os.environ:
        pytest.fail(problem, pytrace=False)
    pytest.skip(problem)


def shared_data(name):
    """A public file from beside the checkout. It may not be copied in, so it may be absent."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the shared data folder is absent")
    return folder / name


def eventually(probe, timeout=20, pause=0.1):
    """Returns the probe's first true result. A failed assertion in it counts as "not yet"."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            result = probe()
            assert result, f"still {result!r} after {timeout} s"
            return result
        except AssertionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(pause)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def database_of(folder):
    """Returns the URL that stands for a state folder, or None. tests/databases.py replaces it."""


def command_line(arguments):
    """Returns the command. One that opens a server's database gets that of this run."""
    words = list(map(str, arguments))
    if words[:1] in (["server"], ["token"], ["backup"]) or words[:2] == ["doctor", "server"]:
        folders = [after for word, after in pairwise(words) if word == "--state-dir"]
        if folders and "--database" not in words and (url := database_of(folders[-1])):
            words += ["--database", url]
    return [*GLIDEWAY, *words]


def glideway(*arguments, check=True, **options):
    result = subprocess.run(
        command_line(arguments), capture_output=True, text=True, timeout=120, **options
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert not check or result.returncode == 0, result.stderr
    return result


def glideway_json(*arguments, **options):
    return json.loads(glideway(*arguments, "--json", **options).stdout)


def write_command(folder, name, script):
    """A stand-in for a scheduler's command."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


class Daemon:
    """A `glideway` process that can be stopped and started again."""

    wrapper = ()  # a command that runs it

    def __init__(self, log_file, arguments, **options):
        self.log_file, self.arguments, self.options = log_file, arguments, options
        self.process = None

    def start(self):
        with self.log_file.open("a") as log:
            command = [*self.wrapper, *command_line(self.arguments)]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, **self.options)
        return self

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(timeout=15)
        finally:
            self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return self.log_file.read_text()


class Server(Daemon):
    def __init__(self, folder, *flags):
        folder.mkdir(exist_ok=True)
        self.port, self.state_dir = free_port(), folder
        self.url = f"ws://127.0.0.1:{self.port}/jsonrpc"
        listen = ["--listen", f"127.0.0.1:{self.port}", "--state-dir", folder]
        super().__init__(folder / "server.log", ["server", *listen, *flags])

    def start(self):
        super().start()
        eventually(lambda: is_listening(self.port) or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        return self

    def status(self, *flags):
        return glideway_json("status", "--server", self.url, *flags)

    def site(self, name, *flags):
        return next((site for site in self.status(*flags)["sites"] if site["site"] == name), None)

    def send(self, site, report):
        call(ClientSettings(server=self.url), "report", ReportCall(site, report), Receipt)

    def history(self, name):
        return call(ClientSettings(server=self.url), "history", {"site": name}, list[Report])
