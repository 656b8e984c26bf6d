"""No token takes another's place in line. The tests count calls, and time nothing."""

import asyncio
import json

import msgspec
import pytest
from jsonrpcserver import Success

from glideway.common.errors import RpcError
from glideway.common.messages.glideins import Headroom, Supply
from glideway.server.api import jsonrpc
from glideway.server.auth import share, tokens
from glideway.server.auth.share import Share
from tests.builders import report
from tests.server.api.test_jsonrpc import call


async def until(probe):
    while not probe():
        await asyncio.sleep(0.01)


@pytest.fixture
def work(service):
    """The method `work` queues for one resource, as calls do for the store or the allocator."""

    class Work:
        def __init__(self):
            self.queued, self.done, self.may_run = [], [], asyncio.Event()
            self._resource = asyncio.Lock()

        async def run(self, caller, /):
            self.queued.append(caller.name)
            async with self._resource:
                await self.may_run.wait()
                self.done.append(caller.name)
            return Success(None)

    service.methods["work"] = (made := Work()).run
    return made


async def flood(greedy, how):
    """Sends 8 calls, and returns the futures of their answers."""
    one = call("work", id=1)
    if how == "batch":
        return [asyncio.ensure_future(greedy.ask([one] * 8))]
    if how == "posts":
        return [asyncio.ensure_future(greedy.ask(one)) for _ in range(8)]
    sockets = [await greedy.connect() for _ in range(8)]
    for socket in sockets:
        await socket.write_message(json.dumps(one))
    return [socket.read_message() for socket in sockets]


@pytest.mark.gen_test(timeout=30)
@pytest.mark.parametrize("how", ["batch", "posts", "sockets"])
async def test_another_token_waits_for_one_call(peer, work, how):
    answers = await flood(peer("greedy"), how)
    await until(lambda: work.queued)
    answers.append(asyncio.ensure_future(peer("modest").ask(call("work", id=1))))
    await until(lambda: "modest" in work.queued)
    work.may_run.set()
    await asyncio.gather(*answers)
    assert work.done == ["greedy", "modest"] + ["greedy"] * 7


@pytest.mark.gen_test(timeout=30)
@pytest.mark.parametrize("how", ["batch", "posts"])
async def test_revoking_refuses_the_calls_that_wait(service, store, peer, work, how):
    answers = await flood(peer("greedy"), how)
    await until(lambda: work.queued)
    tokens.revoke(store, "greedy")
    await service.auth.refresh()
    service.connections.close_revoked(service.auth)
    work.may_run.set()
    assert json.dumps(await asyncio.gather(*answers)).count("-32001") == 7
    assert work.done == ["greedy"]


@pytest.mark.gen_test(timeout=30)
async def test_a_batch_stops_at_its_limit_of_bytes(service, peer):
    async def page(*_):
        return Success("x" * (512 << 10))

    service.methods["page"] = page
    response = await peer("greedy").post([call("page", id=n) for n in range(100)])
    assert len(response.body) < jsonrpc.MAX_BATCH_BYTES + (600 << 10)
    replies = json.loads(response.body)
    assert [each["id"] for each in replies] == list(range(100))
    assert [each.get("error", {}).get("code") for each in replies] == [None] * 8 + [-32003] * 92


@pytest.mark.gen_test(timeout=30)
@pytest.mark.parametrize("path", ["/", "/metrics", "/process_data", "/jsonrpc"])
async def test_every_route_is_charged_to_its_token(
    service, peer, http_client, http_port, monkeypatch, path
):
    charged = []
    monkeypatch.setattr(Share, "charge", lambda self, _: charged.append(self))
    headers = peer("grafana", "reader").headers
    post = {"method": "POST", "body": '{"destinations": []}'}
    options = {} if path in ("/", "/metrics") else post
    await http_client.fetch(f"http://127.0.0.1:{http_port}{path}", headers=headers, **options)
    assert charged == [(await service.auth.check_token(headers["Authorization"])).share]


class Clocks:
    def __init__(self):
        self.now = self.cpu = 100.0
        self.share = Share(lambda: self.now, lambda: self.cpu)

    def call(self, cpu, waiting=0):
        self.now += self.share.rest()
        began = self.cpu
        self.now, self.cpu = self.now + cpu + waiting, self.cpu + cpu
        self.share.charge(began)


@pytest.mark.parametrize("cost", [0.05, 0.3, 5])
def test_costly_calls_get_half_of_the_time(cost):
    clocks = Clocks()
    while clocks.now < 1000:
        clocks.call(cost)
    assert (clocks.cpu - 100) / (clocks.now - 100) == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(("cpu", "waiting"), [(0.0009, 0), (0.01, 30), (1.5, 60)])
def test_cheap_slow_or_rare_calls_never_rest(cpu, waiting):
    clocks = Clocks()
    for _ in range(10_000):
        clocks.call(cpu, waiting)
        assert not clocks.share.rest()


def test_pages_in_work_at_once_pay_once():
    clocks = Clocks()
    clocks.call(5)
    rest = clocks.share.rest()
    clocks.share.charge(100)
    assert clocks.share.rest() == rest > 0


@pytest.mark.gen_test(timeout=30)
async def test_a_token_that_owes_rest_waits_for_it():
    clocks = Clocks()
    clocks.call(share.CREDIT_SECONDS + 0.02)
    waiting = asyncio.ensure_future(clocks.share.begin())
    await asyncio.sleep(0.05)
    assert not waiting.done()
    clocks.now += 1
    await waiting


@pytest.mark.gen_test(timeout=30)
async def test_only_so_many_messages_wait():
    ours, may_run = Share(), asyncio.Event()
    waiting = [asyncio.ensure_future(ours.in_turn(may_run.wait)) for _ in range(share.MAX_WAITING)]
    await asyncio.sleep(0)
    with pytest.raises(RpcError, match="still waiting"):
        await ours.in_turn(may_run.wait)
    may_run.set()
    await asyncio.gather(*waiting)
    assert await ours.in_turn(may_run.wait)


@pytest.mark.gen_test(timeout=60)
@pytest.mark.parametrize("method", ["add_jobs", "history"])
async def test_a_report_passes_a_flood_of_real_calls(service, peer, method):
    job = {"id": 1, "destination": "greedy", "queue_time": 1, "run_time": 1}
    params = {"jobs": [job]} if method == "add_jobs" else {"site": "greedy"}
    greedy, modest = [
        await service.auth.check_token(peer(name).headers["Authorization"])
        for name in ("greedy", "modest")
    ]
    order = []

    def noted(real):
        async def run(caller, /, **given):
            answer = await real(caller, **given)
            order.append(caller.name)
            return answer

        return run

    methods = {name: noted(service.methods[name]) for name in (method, "report")}
    reporting = call("report", {"site": "modest", "report": report()}, 1)
    many = [(greedy, call(method, params, 1))] * 30
    answers = await asyncio.gather(
        *(
            jsonrpc.respond(methods, caller, msgspec.json.encode(message))
            for caller, message in [*many, (modest, reporting)]
        )
    )
    assert all(b'"result"' in answer for answer in answers)
    assert order.index("modest") < 15


@pytest.mark.gen_test(timeout=60)
async def test_a_batch_of_dry_runs_queues_one_at_a_time(service, peer, monkeypatch):
    real, inside, most = service.coordinator.dry_run, [], []

    async def dry_run(*arguments):
        inside.append(None)
        most.append(len(inside))
        await asyncio.sleep(0)
        return (await real(*arguments), inside.pop())[0]

    monkeypatch.setattr(service.coordinator, "dry_run", dry_run)
    supply = msgspec.to_builtins(Supply(ledger="a", serial=1, room=Headroom(1, 1, 0), offers=[]))
    one = call("allocation", {"site": "greedy", "supply": supply, "dry_run": True}, 1)
    assert all("result" in each for each in await peer("greedy").ask([one] * 30))
    assert most == [1] * 30
