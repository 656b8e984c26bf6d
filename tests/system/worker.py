"""Glideins that run straight from their rendered script. Import the `site` and `pool` fixtures."""

import shutil
import subprocess
import time

import pytest

from glideway.client.glidein_settings import GlideinSettings, Kind
from glideway.client.glideins.logs import parse_ending
from glideway.client.glideins.worker import job_script, pool_token
from glideway.client.glideins.worker.profile import profile
from glideway.client.settings import ClientSettings
from glideway.common.messages.glideins import Shape
from tests.support import eventually
from tests.system.htcondor import USER, as_user, condor, condor_q

TAG = "glideway.site.kind.0f"
SHAPE = Shape(2, 1024, 2048, walltime=3600)


def new_token(identity=f"{USER}@testbed"):
    rights = ("-authz", "ADVERTISE_STARTD", "-authz", "READ")
    return condor("condor_token_create", "-identity", identity, "-lifetime", "7200", *rights)


def advertised(*attributes):
    only = ("-constraint", f'PartitionableSlot && GlidewayTag == "{TAG}"')
    lines = condor("condor_status", *only, "-af:t", *attributes).splitlines()
    return [line.split("\t") for line in lines]


class Glidein:
    def __init__(self, command, log_file, **options):
        self.log_file = log_file
        with log_file.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, **options)

    @property
    def log(self):
        return self.log_file.read_text()

    def end(self):
        self.process.wait(timeout=120)
        print(self.log)
        assert self.log.splitlines()[-1].startswith("glideway-ending ")
        return parse_ending(self.log)

    def stop(self):
        self.process.terminate()
        return self.end()


class Site:
    def __init__(self, pool):
        self.pool, self.folder, self.glideins = pool, pool.folder, []
        self.scratch, self.retire_file = self.folder / "scratch", self.folder / "retire"
        self.token = self.write("pool.token", new_token(), 0o600)

    def write(self, name, text, mode=0o700):
        (self.folder / name).write_text(text)
        (self.folder / name).chmod(mode)
        shutil.chown(self.folder / name, USER)
        return self.folder / name

    def script(
        self, shape=SHAPE, site="cedar", shares_files=True, name=None, kind=None, **settings
    ):
        usual = {"collector": "127.0.0.1:9618", "idle_exit": 5, "scratch_dir": str(self.scratch)}
        kinds = {"main": kind or Kind(walltime=shape.walltime, os=shape.os)}
        glideins = GlideinSettings(kinds, pool_token_file=self.token, **usual | settings)
        pool_token.check(glideins, time.time())
        client = ClientSettings(site=site, glideins=glideins)
        self.profile = profile(glideins, site, "main")
        options = {"shares_files": shares_files, "asked_to_retire": f"test -e {self.retire_file}"}
        body, _ = job_script.render(client, "main", shape, TAG, **options)
        return self.write(name or f"glidein{len(self.glideins)}.sh", f"#!/bin/bash\n{body}")

    def start(self, options=None, **settings):
        script = self.script(**settings)
        options = as_user() if options is None else options
        self.glideins.append(Glidein([script], script.with_suffix(".log"), **options))
        return self.glideins[-1]

    def wait_until_worked(self):
        eventually(lambda: any("worked" in f.read_text() for f in self.scratch.glob("*/result")))

    def logs(self, name):
        return self.scratch.glob(f"*/work/log/{name}")

    def submit(self, code, *lines):
        """A pool job of shell code. Returns a function that waits for its output."""
        name = f"job{len(list(self.folder.glob('job*.sh')))}"
        program = self.write(f"{name}.sh", f"#!/bin/bash\nexec 2>&1\n{code}\n", 0o755)
        sent = (f"executable = {program}", "transfer_executable = true", f"output = {name}.out")
        cluster = self.pool.submit(*sent, "request_memory = 128", *lines)

        def output():
            eventually(lambda: not condor_q("ProcId", constraint=f"ClusterId == {cluster}"), 90)
            return (self.folder / f"{name}.out").read_text()

        return output


@pytest.fixture
def site(pool):
    site = Site(pool)
    yield site
    for glidein in site.glideins:
        if glidein.process.poll() is None:
            glidein.stop()
        assert site.token.read_text().strip() not in glidein.log
    assert not list(site.scratch.glob("*"))
    eventually(lambda: not advertised("Name"))
