"""The lease and its fence, on a real PostgreSQL."""

import asyncio
import contextlib
import time

import pytest

from glideway.common.config.postgres_url import PostgresUrl
from glideway.common.errors import StateError
from glideway.common.messages.calls import NoParameters
from glideway.common.messages.glideins import Need, Shape
from glideway.server.allocation import coordinator
from glideway.server.api.methods.pyglidein import PyglideinMethods
from glideway.server.service import Service
from glideway.server.settings import ServerSettings
from glideway.server.storage.dialects import term as terms
from glideway.server.storage.dialects.postgres import PostgresDatabase
from glideway.server.storage.dialects.term import Term, TermUrl
from glideway.server.storage.lease import Lease
from tests.relay import Relay
from tests.server.test_coordinator import supply

pytestmark = pytest.mark.postgres
WRITE = "UPDATE disk_probe SET writes = writes + 1"


@pytest.fixture
def shared(postgres, tmp_path, monkeypatch):
    """One database. Its leases run out only when a test says so."""
    monkeypatch.setattr(terms, "_OWN_SECONDS", 3600)
    monkeypatch.setattr("glideway.server.storage.lease._EXTEND", "expires = 'infinity'")

    class Shared:
        url = PostgresUrl(postgres.new_url())

        def lease(self, name):
            (tmp_path / name).mkdir(exist_ok=True)
            return stack.enter_context(contextlib.closing(Lease(self.url, tmp_path / name)))

        def open(self, term):
            database = PostgresDatabase(TermUrl(self.url, term))
            return stack.enter_context(contextlib.closing(database))

        def sql(self, statement):
            return postgres.query(statement, self.url.reveal())

        def run_out(self):
            self.sql("UPDATE glideway_lease SET expires = clock_timestamp()")

    with contextlib.ExitStack() as stack:
        yield Shared()


def write(database):
    with database.transaction():
        database.execute(WRITE)


def test_one_server_holds_the_lease_until_it_runs_out_or_is_released(shared):
    one, two = shared.lease("one"), shared.lease("two")
    first = one.take()
    assert one.renew(first)
    assert not two.take()
    shared.run_out()
    assert not one.renew(first)
    second = two.take()
    one.release(first)  # too late to touch the other's term
    assert not one.take()
    two.release(second)
    assert one.take()


def test_a_restarted_server_takes_back_only_its_own_term(shared):
    crashed = shared.lease("one").take()
    database = shared.open(crashed)
    assert shared.lease("one").take()
    with pytest.raises(StateError):
        write(database)
    shared.run_out()
    assert shared.lease("two").take()
    assert not shared.lease("one").take()


def test_a_write_is_refused_though_our_own_clock_says_that_the_term_holds(shared):
    database = shared.open(term := shared.lease("one").take())
    write(database)
    shared.run_out()
    assert term.holds()
    with pytest.raises(StateError, match="no longer holds"):
        write(database)
    assert shared.sql("SELECT writes FROM disk_probe") == [(1,)]
    with pytest.raises(StateError, match="no longer holds"), database.transaction():
        database.value("SELECT 1")  # so its sinks get no more reports


def test_a_write_that_was_frozen_halfway_is_undone_by_the_takeover(shared):
    database = shared.open(shared.lease("one").take())

    def frozen_write():
        with database.transaction():
            database.execute(WRITE)
            shared.run_out()
            write(shared.open(shared.lease("two").take()))

    with pytest.raises(StateError):
        frozen_write()
    assert shared.sql("SELECT writes FROM disk_probe") == [(1,)]


@pytest.mark.parametrize(("statement", "writes"), [(WRITE, 1), ("BEGIN", 0)])
def test_a_write_whose_commit_is_not_confirmed_ends_the_term(shared, postgres, statement, writes):
    lease, direct = shared.lease("one"), shared.url
    with Relay(postgres.port) as relay:
        shared.url = PostgresUrl(direct.reveal().replace(f":{postgres.port}/", f":{relay.port}/"))
        database, shared.url = shared.open(term := lease.take()), direct
        relay.swallow_reply_with = b"COMMIT"
        with pytest.raises(StateError), database.transaction():
            database.execute(statement)
    assert shared.sql("SELECT writes FROM disk_probe") == [(writes,)]
    assert term.holds() == (not writes)


def test_only_the_holder_migrates(shared):
    shared.lease("one").take()
    with pytest.raises(StateError, match="no longer holds"):
        shared.open(Term())
    assert shared.sql("SELECT to_regclass('reports')") == [(None,)]


def test_a_late_renewal_does_not_revive_a_term(monkeypatch):
    monkeypatch.setattr(terms, "_OWN_SECONDS", 0)
    assert not Term().extend(time.monotonic() + 3600)


@pytest.mark.gen_test(timeout=60)
@pytest.mark.parametrize("asker", ["site", "push", "pyglidein"])
async def test_nothing_is_granted_if_the_lease_is_lost_unnoticed(shared, tmp_path, asker):
    url = TermUrl(shared.url, shared.lease("one").take())
    with contextlib.closing(Service(ServerSettings(state_dir=tmp_path, database=url))) as service:
        rounds, pushed = service.coordinator, asyncio.Queue()
        rounds.set_needs([Need(Shape(), 50)])
        rounds._push = lambda changed: changed and pushed.put_nowait(changed["cedar"])
        running = asyncio.create_task(rounds.run())

        async def granted():
            if asker == "pyglidein":
                methods = PyglideinMethods(service.settings, service.sites, rounds)
                return await methods.get_state(service.auth.anyone(None), NoParameters())
            if asker == "push":
                rounds._take("cedar", supply(), time.time())
            allocation = await (pushed.get() if asker == "push" else rounds.ask("cedar", supply()))
            assert allocation.pause in (None, coordinator.NOT_ACTIVE)
            return allocation.grants

        assert await granted()
        shared.run_out()
        assert not await granted()
        running.cancel()
