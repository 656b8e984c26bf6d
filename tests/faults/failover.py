"""Two servers on one PostgreSQL, and the faults after which one of them must be ready again."""

import contextlib
import http.client
import json
import signal
import threading
import time
from typing import NamedTuple

import click
import msgspec

from glideway.client.glidein_settings import Kind
from glideway.common.messages.glideins import Headroom, Offer, Supply
from tests.faults import evidence
from tests.faults.evidence import await_reports, settle
from tests.faults.world import PATIENCE, Carbon, Part, Site, World, wait_for
from tests.postgres import Postgres
from tests.relay import Relay
from tests.support import free_port

READY_SECONDS = 30
LATE = f"takeovers later than {READY_SECONDS} s"
AT_ONCE = "grants while another server had the lease"
# The database itself notes when each term begins, by the clock that the probes use too.
_AUDIT = """
CREATE TABLE terms AS SELECT holder, 0::float8 AS began FROM glideway_lease;
CREATE FUNCTION note_term() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO terms VALUES (new.holder, extract(epoch FROM clock_timestamp()));
    RETURN NULL;
END $$;
CREATE TRIGGER note_term AFTER UPDATE OF term ON glideway_lease
    FOR EACH ROW EXECUTE FUNCTION note_term()
"""
_OFFERS = [Offer("main", Kind(walltime=3600).sizing, room=1)]
_SUPPLY = Supply(ledger="probe", serial=0, room=Headroom(1, 1, 0), offers=_OFFERS)
_PROBES = [
    {"jsonrpc": "2.0", "id": 1, "method": "allocation", "params": ["probe", _SUPPLY]},
    {"jsonrpc": "2.0", "id": 2, "method": "get_state"},
]


class Granted(NamedTuple):
    """A process granted glideins, or showed demand, at some instant between two times."""

    pid: int
    asked: float
    answered: float


class Server(Part):
    """A server with a link of its own to the database."""

    def __init__(self, folder, stack, postgres, carbon):
        super().__init__(folder, "server", "--config", folder / "server.toml")
        self.name, self.port = folder.name, free_port()
        self.link = stack.enter_context(Relay(postgres.port))
        (folder / "server.toml").write_text(f"""
            database = "{postgres.url(port=self.link.port)}"
            listen = "127.0.0.1:{self.port}"
            carbon = "127.0.0.1:{carbon.server_address[1]}"
            state_dir = "."
            no_auth = true
            max_calls_per_second = 1000
        """)
        stack.callback(self.kill)

    def request(self, path, body=None, timeout=2):
        """Returns the JSON of the answer, or {} if there is none."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=timeout)
        with contextlib.closing(connection):
            try:
                connection.request("POST" if body else "GET", path, body)
                return json.load(connection.getresponse())
            except (OSError, http.client.HTTPException):
                return {}

    def is_ready(self):
        return self.request("/ready").get("ready")

    def says(self, words):
        return words in (self.request("/ready").get("cause") or "")


class Pair(World):
    """Like World, with two servers. Probes keep asking both of them for glideins."""

    def __init__(self, folder, stack, plant=""):
        """`plant` is code that the first server runs as it starts."""
        self.postgres = postgres = stack.enter_context(Postgres(durable=True))
        self.carbon, self.sql = stack.enter_context(Carbon()), postgres.query
        self.servers = [
            Server(folder / name, stack, postgres, self.carbon) for name in ("one", "two")
        ]
        self.server, self.granted = self.servers[0], []
        with (self.server.folder / "sitecustomize.py").open("a") as file:
            file.write(plant)
        self.server.start()
        wait_for("the first server", self.server.is_ready)
        self.sql(_AUDIT)
        self.other.start()
        self.sites = [self._site(folder / each, stack) for each in ("websocket", "post")]
        self.parts = [*self.servers, *self.sites]
        stack.callback((ended := threading.Event()).set)
        threading.Thread(target=self._keep_probing, args=[ended], daemon=True).start()

    @property
    def other(self):
        return next(each for each in self.servers if each is not self.server)

    @property
    def port(self):
        return self.server.port

    def await_ready(self, candidates, since):
        """Returns the seconds until one of the servers is ready. It is then `server`."""
        self.server = wait_for("a ready server", lambda: [s for s in candidates if s.is_ready()])[0]
        took = time.monotonic() - since
        self.set_demand(100)
        return took

    def await_grants(self):
        since, pid = time.time(), self.server.process.pid
        wait_for("grants", lambda: any(g.pid == pid and g.asked > since for g in self.granted))

    def _site(self, folder, stack):
        first, second = (stack.enter_context(Relay(each.port)) for each in self.servers)
        second.transcripts = first.transcripts
        site = Site(folder, folder.name, first)
        site.arguments += ("--server", first.url, "--server", second.url, "--interval", "1")
        stack.callback(site.end_glideins)
        stack.callback(site.kill)
        site.start()
        return site

    def _keep_probing(self, ended):
        """Each probe has a thread, so that they pile up before a frozen server."""
        while not ended.wait(0.5):
            for server in self.servers:
                threading.Thread(target=self._probe, args=[server], daemon=True).start()

    def _probe(self, server):
        process, asked = server.process, time.time()
        replies = server.request("/jsonrpc", msgspec.json.encode(_PROBES), PATIENCE)
        if isinstance(replies, list) and process is server.process:
            allocation, demand = (each.get("result") for each in replies)
            if demand or (allocation and not allocation["pause"]):
                self.granted.append(Granted(process.pid, asked, time.time()))


def count(pair):
    """What happened, and the harm done. Terms never overlap, so neither do grants within them."""
    seen, harm = evidence.count(pair)
    rows = pair.sql("SELECT holder, began FROM terms ORDER BY began")
    ends = [began for _, began in rows[1:]] + [float("inf")]

    def is_in_a_term(grant):
        return any(
            f"(process {grant.pid}," in holder and began <= grant.answered and grant.asked <= ended
            for (holder, began), ended in zip(rows, ends, strict=True)
        )

    granted = list(pair.granted)
    seen.update({"terms of the lease": len(rows), "probes that were granted": len(granted)})
    harm[AT_ONCE] = sum(not is_in_a_term(g) for g in granted)
    return seen, harm


def kill_server(pair):
    victim, since = pair.server, time.monotonic()
    victim.kill()
    took = pair.await_ready([pair.other], since)
    victim.start()
    return took, f"signal 9 ended {victim.name}"


def freeze_server(pair):
    """Holding a table stops the server in a write, so that it is frozen with the turn to write."""
    victim = pair.server
    writes = "SELECT 1 FROM pg_stat_activity WHERE query LIKE 'INSERT INTO sites%'"
    with pair.postgres.connect() as database, database.transaction():
        database.execute("LOCK sites IN EXCLUSIVE MODE")
        wait_for("a write", lambda: pair.sql(f"{writes} AND wait_event_type = 'Lock'"))
        victim.process.send_signal(signal.SIGSTOP)
        since = time.monotonic()
    wait_for("its open write", lambda: pair.sql(f"{writes} AND state = 'idle in transaction'"))
    took = pair.await_ready([pair.other], since)
    pair.await_grants()
    victim.process.send_signal(signal.SIGCONT)
    return took, f"{victim.name} froze in a write, and woke after the takeover"


def cut_database_link(pair):
    victim, since = pair.server, time.monotonic()
    victim.link.dead_through = float("inf")
    took = pair.await_ready([pair.other], since)
    wait_for("the cause", lambda: victim.says("cannot reach its database"))
    pair.await_grants()
    victim.link.dead_through = len(victim.link.openings)
    return took, f"{victim.name} said that it cannot reach its database"


def restart_database(pair):
    """The database stops as in a crash. The time counts from when it is started again."""
    logs = [(site, len(site.log)) for site in pair.sites]
    pair.postgres.stop(crash=True)
    for server in pair.servers:
        wait_for("the cause", lambda server=server: server.says("cannot reach its database"))
    wait_for("spooling", lambda: all("spool" in "".join(site.log[at:]) for site, at in logs))
    since = time.monotonic()
    pair.postgres.start()
    return pair.await_ready(pair.servers, since), "both servers said why, and the sites spooled"


def stop_server(pair):
    victim, since = pair.server, time.monotonic()
    victim.process.terminate()
    took = pair.await_ready([pair.other], since)
    assert victim.process.wait(PATIENCE) == 0
    victim.start()
    return took, f"{victim.name} stopped cleanly"


FAULTS = [kill_server, freeze_server, cut_database_link, restart_database, stop_server]


def run(pair, chance, rounds):
    late = 0
    for fault in [each for _ in range(rounds) for each in chance.sample(FAULTS, len(FAULTS))]:
        wait_for("the other server to wait", lambda: pair.other.says("another holds"))
        pair.set_demand(0)  # waiting glideins are cancelled, so the fault meets new submissions
        await_reports(*pair.sites)
        pair.set_demand(100)
        await_reports(*pair.sites, count=1)
        time.sleep(chance.uniform(0, 0.5))
        took, sign = fault(pair)
        late += took > READY_SECONDS
        click.echo(f"{fault.__name__.replace('_', ' '):<20}struck: {sign}; ready in {took:.1f} s")
        pair.await_grants()
    settle(pair)
    seen, harm = count(pair)
    harm[LATE] = late
    return seen, harm
