"""A real pool, a server and sites. Import `loop` with the fixtures `pool` and `slurm_queue`."""

import json
import shutil

import pytest

from glideway.common.allocation.tags import prefix_of, tag_prefix
from tests.support import eventually, glideway, glideway_json
from tests.system.htcondor import USER, as_user, condor, condor_q, drop_glidein_ads

USUAL = 'queue = "main"\nmax_total = 4\nmax_idle = 3\nwalltime = "30m"'  # for every kind


class Loop:
    def __init__(self, pool, server, start_daemon):
        self.pool, self.server, self.start_daemon = pool, server, start_daemon
        self.configs, self.clients = {}, {}
        rights = ("-authz", "ADVERTISE_STARTD", "-authz", "READ")
        token = condor("condor_token_create", "-identity", f"{USER}@testbed", *rights)
        self.write("pool.token", token)

    def write(self, name, text):
        file = self.pool.folder / name
        file.touch(0o600)
        file.write_text(text)
        shutil.chown(file, USER)
        return file

    def add_token(self, site):
        token = glideway("token", "add", site, "--state-dir", self.server.state_dir).stdout
        self.write(f"{site}.token", token)

    def add_site(self, site, scheduler, kinds, *settings, idle_exit=12, usual=USUAL, setup=()):
        """Writes a site's settings. `kinds` has each kind's own lines, by its name."""
        self.add_token(site)
        self.write(f"{site}.started", "")
        setup = [f"echo $$ $GLIDEWAY_TAG >> {self.pool.folder}/{site}.started", *setup]
        tables = [f"[glideins.partitions.{name}]\n{usual}\n{own}" for name, own in kinds.items()]
        glideins = "\n".join([*settings, *tables])
        self.configs[site] = self.write(
            f"{site}.toml",
            f"""
            server = "{self.server.url}"
            site = "{site}"
            scheduler = "{scheduler}"
            token_file = "{site}.token"
            state_dir = "{site}"
            interval = 2
            local = {{ cpus = 8, memory = "16 GB", gpus = 1 }}
            [glideins]
            collector = "127.0.0.1:9618"
            pool_token_file = "pool.token"
            idle_exit = {idle_exit}
            join_timeout = 90
            condor_config = {{ NETWORK_INTERFACE = "127.0.0.1" }}
            setup = {json.dumps(setup)}
            {glideins}
            """,
        )

    def start_client(self, site):
        flags = ["--config", self.configs[site]]
        self.clients[site] = self.start_daemon("client", *flags, **self.as_site())

    def start_site(self, scheduler, kind=""):
        self.add_site(scheduler, scheduler, {"main": kind})
        self.start_client(scheduler)

    def started(self, site, kind="main"):
        """The process id of each glidein of a kind that has begun to run."""
        lines = map(str.split, (self.pool.folder / f"{site}.started").read_text().splitlines())
        return [int(pid) for pid, tag in lines if prefix_of(tag) == tag_prefix(site, kind)]

    def as_site(self):
        return {"cwd": self.pool.folder, **as_user()}

    def status(self, site):
        return self.server.site(site, "--token-file", self.pool.folder / f"{site}.token")

    def glideins_left(self):
        sites = [("snapshot", "--config", config) for config in self.configs.values()]
        counts = [glideway_json(*site, **self.as_site())["total"]["glideins"] for site in sites]
        return sum(each["running"] + each["idle"] + each["held"] for each in counts)

    def finished(self, cluster, *attributes):
        done = ("-constraint", f"ClusterId == {cluster} && JobStatus == 4 && ExitCode == 0")
        return condor("condor_history", *done, "-af", *attributes).split()

    def submit(self, *lines, count):
        ours = ("+ForGlideins = true", "job_machine_attrs = GlidewaySite", "request_disk = 10M")
        return self.pool.submit(*ours, *lines, count=count, seconds=2)

    def wait_until_done(self):
        eventually(lambda: not condor_q("ProcId", constraint="ForGlideins"), timeout=300, pause=1)
        eventually(lambda: self.glideins_left() == 0, timeout=120, pause=2)


@pytest.fixture
def loop(pool, slurm_queue, start_server, start_daemon, tmp_path):
    # Here one schedd holds both the pool's jobs and the glideins of the HTCondor site.
    (tmp_path / "server.toml").write_text('demand_interval = 2\njob_constraint = "ForGlideins"')
    server = start_server("--collector", "127.0.0.1", "--config", tmp_path / "server.toml")
    loop = Loop(pool, server, start_daemon)
    yield loop
    for client in loop.clients.values():
        client.stop()
    for config in loop.configs.values():
        glideway("stop", "--config", config, **loop.as_site())
    eventually(lambda: loop.glideins_left() == 0, timeout=120, pause=1)
    drop_glidein_ads()
