"""Reads the testbed's Graphite, and runs a second one on the settings in deploy/."""

import json
import os
import re
import socket
import subprocess
import urllib.parse
import urllib.request

import pytest

from tests.support import ROOT, eventually, free_port, is_listening

STOCK_FLAGS = ["--statsd", "127.0.0.1:8125", "--carbon", "127.0.0.1:2003"]
SYSTEM_PATH = "/usr/sbin:/usr/bin"


def render(target, since="-10min", until="now", port=8080, max_points=None):
    """{series: [(time, value), ...]} without the gaps. Our paths begin with `stats.gauges.`."""
    query = {"target": target, "from": since, "until": until, "format": "json", "noCache": 1}
    if max_points:
        query["maxDataPoints"] = max_points
    url = f"http://127.0.0.1:{port}/render?{urllib.parse.urlencode(query)}"
    with urllib.request.urlopen(url, timeout=30) as reply:
        return {
            series["target"]: [
                (at, value) for value, at in series["datapoints"] if value is not None
            ]
            for series in json.load(reply)
        }


def points(target, **options):
    """The points of one series: none if it does not exist yet."""
    (found,) = render(target, **options).values() or [[]]
    return found


def latest(target, **options):
    found = points(target, **options)
    return found[-1][1] if found else None


def forget_gauges(prefix):
    """The stock statsd would repeat them every second for the rest of the run."""
    with socket.create_connection(("127.0.0.1", 8126), timeout=30) as console:
        console.sendall(f"delgauges {prefix}.*\n".encode())
        console.shutdown(socket.SHUT_WR)
        while console.recv(65536):  # leaving a reply unread would reset the connection
            pass


class Service:
    def __init__(self, log_file, port, command, **environment):
        self.log_file, self.port, self.command = log_file, port, list(map(str, command))
        self.environment = {**os.environ, "PATH": SYSTEM_PATH, **environment}
        self.address = f"127.0.0.1:{port}"
        self.process = None

    def start(self):
        with self.log_file.open("a") as log:
            self.process = subprocess.Popen(
                self.command, stdout=log, stderr=log, env=self.environment
            )
        eventually(lambda: is_listening(self.port) or self.process.poll() is not None, timeout=60)
        assert self.process.poll() is None, self.log_file.read_text()

    def stop(self):
        self.process.terminate()
        self.process.wait(timeout=60)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()


class DeployedGraphite:
    """statsd, Carbon and graphite-web on deploy/'s files, with other ports and folders."""

    def __init__(self, folder):
        self.folder = folder
        ports = {stock: free_port() for stock in ("8125", "8126", "2003", "2004", "7002")}
        self._copy_settings(ports)
        statsd = ["node", "/opt/statsd/node_modules/statsd/stats.js", folder / "statsd.js"]
        carbon = ["carbon-cache", f"--config={folder}/carbon.conf", "--nodaemon", "start"]
        self.statsd = Service(folder / "statsd.log", ports["8125"], statsd)
        self.carbon = Service(folder / "carbon.log", ports["2003"], carbon)
        self.web = self._web(ports["7002"])
        self.services = [self.carbon, self.statsd, self.web]
        self.flags = ["--statsd", self.statsd.address, "--carbon", self.carbon.address]

    def render(self, target, **options):
        return render(target, port=self.web.port, **options)

    def points(self, target, **options):
        return points(target, port=self.web.port, **options)

    def _copy_settings(self, ports):
        for file in (ROOT / "deploy" / "graphite").iterdir():
            text = re.sub("|".join(ports), lambda port: str(ports[port[0]]), file.read_text())
            text = re.sub("/var/lib/graphite|/etc/carbon|/var/log/carbon|/var/run", "@HERE", text)
            text = text.replace("USER = _graphite", "USER =")  # the folder is ours alone
            (self.folder / file.name).write_text(text.replace("@HERE", str(self.folder)))
        (self.folder / "whisper").mkdir()

    def _web(self, cache_port):
        (self.folder / "web_settings.py").write_text(
            "from local_settings import *\n"
            f"WHISPER_DIR = '{self.folder}/whisper'\n"
            f"LOG_DIR = '{self.folder}'\n"
            f"CARBONLINK_HOSTS = ['127.0.0.1:{cache_port}']\n"
        )
        port = free_port()
        return Service(
            self.folder / "web.log",
            port,
            ["graphite-manage", "runserver", "--noreload", port],
            GRAPHITE_SETTINGS_MODULE="web_settings",
            PYTHONPATH=str(self.folder),
        )


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    graphite = DeployedGraphite(tmp_path_factory.mktemp("graphite"))
    try:
        for service in graphite.services:
            service.start()
        yield graphite
    finally:
        for service in graphite.services:
            service.kill()
