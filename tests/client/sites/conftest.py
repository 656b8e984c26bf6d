"""A client of gateway sites in this process, with a real server and a stand-in for the schedd."""

import asyncio
import contextlib
import itertools
import json
import logging
import signal
import time
from collections import Counter

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from glideway.cli.main import glideway as main
from glideway.client.daemon import Client
from glideway.client.delivery.rpc_client import call
from glideway.client.schedulers.htcondor.adapter import HTCondor
from glideway.client.settings import ClientSettings
from glideway.client.sites.queue import SharedQueue
from glideway.client.sites.split import split
from glideway.client.snapshot import Job, Node, Snapshot, State
from glideway.common.allocation.tags import tag_prefix
from glideway.common.config.loader import load
from glideway.common.eventloop import until_one_ends
from glideway.common.messages.calls import StatusQuery
from glideway.common.messages.report import Resources
from glideway.common.messages.status import Status
from glideway.common.storage.lock import FolderLock
from tests.support import Server, eventually, write_command

HOOKS = "read", "read_history", "submit", "cancel_pending", "remove", "ask_to_retire", "tidy_up"


class Schedd:
    """Takes the place of the adapter's calls to the schedd, and counts them."""

    def __init__(self):
        self.jobs, self.calls, self._ids = [], Counter(), itertools.count(1)
        self.ended = []
        self.before_submit = lambda launch: None

    def hook(self, name):
        def counted(_adapter, *arguments):
            self.calls[name] += 1
            return getattr(self, name, lambda *_: None)(*arguments)

        return counted

    def read(self, ended_since):
        size = Resources(8, 16000, 0)
        node = Node(name="n", partitions=("default",), total=size, unused=size, usable=True)
        return Snapshot(time=time.time(), jobs=[j.__copy__() for j in self.jobs], nodes=[node])

    def read_history(self, since):
        return list(self.ended)

    def submit(self, launch):
        self.before_submit(launch)
        for _ in range(launch.count):
            self.add(label=launch.tag, own=True, cpus=launch.shape.cpus, submitted_at=time.time())
        return "1"

    def cancel_pending(self, jobs):
        ids = {job.id for job in jobs}
        self.ended += [replace(job, state=State.ENDED, ended_at=time.time()) for job in jobs]
        self.jobs = [job for job in self.jobs if job.id not in ids]

    remove = cancel_pending

    def add(self, **fields):
        name = str(next(self._ids))
        self.jobs.append(Job(id=name, state=State.IDLE, partitions=("default",), **fields))

    def of(self, site):
        return [job for job in self.jobs if job.label.startswith(tag_prefix(site))]

    def counts(self, *sites):
        return tuple(len(self.of(site)) for site in sites)

    def start(self, jobs):
        for job in jobs:
            job.state, job.started_at = State.RUNNING, time.time()


class Factory:
    """The settings and the commands of a client. `kinds` maps each kind to its site."""

    def __init__(self, folder, server):
        self.folder, self.server, self.config = folder, server, folder / "client.toml"
        self.reader = folder / "admin.token"
        write_command(folder, "start.sh", "true")

    def write(self, kinds, top="", glideins="", each="max_total = 2", gateway=None):
        tables = [
            f"[glideins.partitions.{kind}]\ncpus = 1\nmemory = 2000\n{each}\n"
            + f'site = "{site}"\n' * bool(site)
            + f'gateway = "condor {gateway or kind} {gateway or kind}:9619"\n'
            for kind, site in kinds.items()
        ]
        self.config.write_text(f"""
            server = "{self.server.url}"
            scheduler = "htcondor"
            state_dir = "state"
            token_dir = "tokens"
            interval = 0.3
            {top}
            [glideins]
            start_script = "start.sh"
            {glideins}
            {"".join(tables)}
        """)

    def run(self, *words, code=0):
        result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    def __call__(self, *words, code=0):
        return self.run(*words, "--config", self.config, code=code)

    def cycle(self, code=0):
        return self("client", "--once", code=code)

    def cycle_until(self, probe):
        eventually(lambda: [self.cycle()] and probe())

    def add_tokens(self, *sites):
        (self.folder / "tokens").mkdir(exist_ok=True)
        for site in sites:
            (file := self.folder / f"tokens/{site}.token").write_text(self.token(site))
            file.chmod(0o600)

    def token(self, *words):
        return self.run("token", "add", *words, "--state-dir", self.server.state_dir)

    def admin(self, *words):
        return self.run(*words, "--server", self.server.url, "--token-file", self.reader)

    def set_demand(self, count):
        (file := self.folder / "demand.json").write_text(json.dumps([{"count": count}]))
        self.admin("demand", "--set", file)

    def statuses(self):
        settings = ClientSettings(server=self.server.url, token_file=self.reader)
        return {each.site: each for each in call(settings, "status", StatusQuery(), Status).sites}

    def while_running(self, script):
        """Runs the daemon for as long as `script(reload)` takes."""

        def read():
            return load(ClientSettings, self.config)

        async def both(client):
            hangup, loop = asyncio.Event(), asyncio.get_running_loop()
            driving = asyncio.to_thread(script, lambda: loop.call_soon_threadsafe(hangup.set))
            await until_one_ends(client.run(hangup, read), driving)

        with (
            FolderLock(read().state_dir) as lock,
            contextlib.closing(Client(lock, False)) as client,
        ):
            client.use(queue := SharedQueue(split(read())), client.open(queue))
            asyncio.run(both(client))


@pytest.fixture
def schedd(monkeypatch):
    schedd = Schedd()
    for name in HOOKS:
        monkeypatch.setattr(HTCondor, name, schedd.hook(name))
    monkeypatch.setattr(HTCondor, "test_submit", lambda *_: None)
    return schedd


@pytest.fixture
def factory(tmp_path, schedd, daemons):
    daemons.append(server := Server(tmp_path / "server"))
    factory = Factory(tmp_path, server)
    factory.reader.write_text(factory.token("admin", "--role", "admin"))
    server.start()
    handler = signal.getsignal(signal.SIGHUP)
    filters = {each: list(each.filters) for each in logging.getLogger().handlers}
    yield factory
    signal.signal(signal.SIGHUP, handler)
    for each, before in filters.items():
        each.filters = before
