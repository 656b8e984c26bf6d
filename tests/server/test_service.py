import asyncio
import json
import time

import pytest
from tornado.httpclient import HTTPClientError
from tornado.tcpclient import TCPClient

from glideway.common.errors import StateError
from glideway.common.messages.calls import MAX_MESSAGE_BYTES, ErrorCode, ReportCall
from glideway.server.api import connections, http
from glideway.server.auth import tokens
from glideway.server.auth.rate_limit import RateLimit
from glideway.server.storage.backup import back_up
from glideway.server.storage.store import Store
from tests.builders import report, request
from tests.databases import settings_of

pytestmark = pytest.mark.gen_test(timeout=30)


def configured(**settings):
    return pytest.mark.parametrize("server_settings", [settings], indirect=True)


def report_call(site="cedar", **fields):
    return request("report", {"site": site, "report": report(**fields)})


async def site_names(caller):
    return [site["site"] for site in (await caller.ask(request("status")))["result"]["sites"]]


async def test_a_report_is_stored_once_and_unknown_fields_are_ignored(peer):
    cedar, call = peer("cedar"), report_call(idle=7)
    call["params"]["later"] = call["params"]["report"]["total"]["later"] = 1
    replies = await asyncio.gather(cedar.ask(call), cedar.ask(call), cedar.ask([call]))
    assert [(r[0] if isinstance(r, list) else r)["result"]["duplicate"] for r in replies].count(
        False
    ) == 1
    history = (await cedar.ask(request("history", ["cedar"])))["result"]
    assert [(r["time"], r["total"]["jobs"]["idle"]) for r in history] == [
        (call["params"]["report"]["time"], 7)
    ]


async def test_a_site_writes_and_reads_only_its_own_data(peer):
    cedar, reader, _ = peer("cedar"), peer("grafana", "reader"), peer("silent")
    assert "result" in await cedar.ask(report_call())
    for caller, call in [
        (cedar, report_call("silent")),
        (cedar, request("history", {"site": "silent"})),
        (reader, report_call("grafana")),
        (peer("root", "admin"), report_call()),
    ]:
        assert (await caller.ask(call))["error"]["code"] == ErrorCode.FORBIDDEN
    assert (await site_names(cedar), await site_names(reader)) == (["cedar"], ["cedar", "silent"])


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer gw_wrong"}])
async def test_no_token_no_entry(peer, headers):
    stranger = peer(**headers)
    assert (await stranger.post(request("status"))).code == 401
    with pytest.raises(HTTPClientError, match="401"):
        await stranger.connect()


async def test_tokens_are_stored_hashed(peer, store, tmp_path):
    secret = peer("cedar").secret
    back_up(settings_of(store), tmp_path / "all.db")
    stored = (tmp_path / "all.db").read_bytes()
    assert tokens.digest(secret).encode() in stored
    assert secret.encode() not in stored


async def test_revoking_closes_the_live_connection(peer, store):
    cedar, other = peer("cedar"), await peer("other").connect()
    socket = await cedar.connect()
    tokens.revoke(store, "cedar")
    assert (await cedar.post(request("status"))).code == 401
    assert (await socket.read_message(), socket.close_code) == (None, 1008)
    await other.write_message(json.dumps(request("hello")))
    assert "result" in json.loads(await other.read_message())


async def test_a_silent_connection_is_closed_unless_it_answers_pings(peer, service, monkeypatch):
    monkeypatch.setattr(connections, "SILENCE_SECONDS", 0.6)
    live, dead = await peer("live").connect(), await peer("dead").connect()
    dead.protocol._write_frame = lambda *_, **__: asyncio.Future()  # so no pong leaves
    sweeping = asyncio.create_task(service.connections.close_dead())
    assert await dead.read_message() is None
    assert dead.close_reason == "a ping went unanswered"
    await live.write_message(json.dumps(request("status")))
    assert "result" in json.loads(await live.read_message())
    sweeping.cancel()
    live.close()


async def test_a_slow_call_is_not_taken_for_silence(peer, service, monkeypatch):
    async def slowly(call):
        await asyncio.sleep(0.8)
        return await accept(call)

    accept = service.sites.accept
    monkeypatch.setattr(service.sites, "accept", slowly)
    monkeypatch.setattr(connections, "SILENCE_SECONDS", 0.3)
    link = await peer("cedar").connect()
    sweeping = asyncio.create_task(service.connections.close_dead())
    await link.write_message(json.dumps(request("report", ReportCall("cedar", report()))))
    assert "result" in (await link.read_message() or link.close_reason)
    link.protocol._write_frame = lambda *_, **__: asyncio.Future()  # so no pong leaves
    assert await link.read_message() is None
    sweeping.cancel()


async def test_an_early_refusal_says_that_the_connection_ends(peer, http_port):
    stream = await TCPClient().connect("127.0.0.1", http_port)
    await stream.write(b"POST /jsonrpc HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\n{}")
    reply = await stream.read_until_close()
    assert reply.startswith(b"HTTP/1.1 401")
    assert b"\r\nConnection: close\r\n" in reply


async def test_the_reply_to_a_post_names_no_server_software(peer):
    for caller, status in (peer("cedar"), 200), (peer(), 401):
        response = await caller.post(report_call())
        assert (response.code, response.headers.get("Server")) == (status, None)


async def test_a_report_is_stored_though_its_sender_hangs_up(peer, service, http_port):
    stored = asyncio.Event()
    service.sites.reported.subscribe(lambda *_: stored.set())
    body, token = json.dumps(report_call()), peer("cedar").secret
    head = f"POST /jsonrpc HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n"
    stream = await TCPClient().connect("127.0.0.1", http_port)
    await stream.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
    stream.close()
    await stored.wait()
    assert list(service.sites) == ["cedar"]


@pytest.mark.parametrize("method", ["drain", "undrain", "forget"])
async def test_a_site_with_only_a_queue_is_managed_once_it_has_reported(peer, service, method):
    service.pulsar.sites.add("cedar")
    admin, call = peer("operator", "admin"), request(method, {"site": "cedar"})
    assert "no site is named 'cedar'" in (await admin.ask(call))["error"]["data"]
    await service.sites.accept(ReportCall("cedar", report()))
    assert "result" in await admin.ask(call)


async def test_a_body_that_never_ends_is_cut_off(peer, http_port, monkeypatch):
    monkeypatch.setattr(http, "BODY_SECONDS", 0.1)
    token = peer("cedar").secret
    stream = await TCPClient().connect("127.0.0.1", http_port)
    head = f"POST /jsonrpc HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n"
    await stream.write(f"{head}Content-Length: 100\r\n\r\n{{".encode())
    assert await stream.read_until_close() == b""


@configured(allowed_origins=["https://grafana.example.org"])
async def test_foreign_origins_are_refused(peer, http_port):
    foreign = peer("a", Origin="https://other.example.org")
    assert (await foreign.post(request("hello"))).code == 403
    with pytest.raises(HTTPClientError, match="403"):
        await foreign.connect()
    for origin in ("https://grafana.example.org", f"http://127.0.0.1:{http_port}"):
        assert (await peer(origin, Origin=origin).post(request("hello"))).code == 200


@configured(no_auth=True)
async def test_without_tokens_only_loopback_names_are_served(peer):
    assert (await peer().post(report_call())).code == 200
    assert (await peer(Host="rebound.example.org").post(report_call())).code == 403


async def test_an_oversized_message_is_refused_before_it_is_read(peer, http_port):
    cedar = peer("cedar")
    stream = await TCPClient().connect("127.0.0.1", http_port)
    headers = f"Authorization: Bearer {cedar.secret}\r\nContent-Length: {MAX_MESSAGE_BYTES + 1}"
    await stream.write(f"POST /jsonrpc HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\n".encode())
    assert b"413" in await stream.read_until(b"\r\n")
    socket = await cedar.connect()
    await asyncio.gather(
        socket.write_message(" " * (MAX_MESSAGE_BYTES + 1)), return_exceptions=True
    )
    assert await socket.read_message() is None


@configured(max_calls_per_second=0.5)
async def test_one_caller_that_is_too_fast_slows_no_other(peer):
    replies = await peer("cedar").ask([request("hello")] * 4)
    assert [r.get("error", {}).get("code") for r in replies] == [None, None, -32003, -32003]
    assert "result" in await peer("other").ask(request("hello"))


async def test_the_rate_limit_refills():
    now = 0
    limit = RateLimit(10, lambda: now)
    assert sum(limit.allows() for _ in range(100)) == 40
    now = 1
    assert sum(limit.allows() for _ in range(100)) == 10


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda params: params["report"]["total"]["jobs"].update(idle=-1), -32602),
        (lambda params: params["report"].update(total=None), -32602),
        (lambda params: params["report"]["partitions"].update({"p" * 129: {}}), -32602),
        (lambda params: params.update(protocol=99), -32005),
    ],
)
async def test_a_bad_report_is_not_stored(peer, store, change, code):
    call = report_call()
    change(call["params"])
    assert (await peer("cedar").ask(call))["error"]["code"] == code
    assert store.sites() == []


async def test_a_crowd_of_sites_shares_commits(service, monkeypatch):
    groups, append = [], Store.append

    def counted(store, entries, now):
        groups.append(len(entries))
        return append(store, entries, now)

    def send(site):
        return asyncio.create_task(service.sites.accept(ReportCall(site, report())))

    monkeypatch.setattr(Store, "append", counted)
    await asyncio.gather(*map(send, ["a", "b", "c", "a"]))
    assert groups == [3, 1]


async def test_subscribers_hear_of_each_new_report_and_of_a_forgotten_site(service):
    heard, first, late = [], report(time=time.time()), report(time=time.time() - 600)
    service.sites.reported.subscribe(lambda record, sent: heard.append((record.latest.id, sent.id)))
    service.sites.forgotten.subscribe(heard.append)
    for each in (first, first, late):
        await service.sites.accept(ReportCall("cedar", each))
    await service.sites.forget("cedar")
    assert heard == [(first.id, first.id), (first.id, late.id), "cedar"]
    assert "cedar" not in service.sites


async def test_a_full_disk_acknowledges_nothing(peer, monkeypatch):
    def fail(*_):
        raise StateError("disk full")

    cedar, call = peer("cedar"), report_call()
    with monkeypatch.context() as patch:
        patch.setattr(Store, "append", fail)
        assert (await cedar.ask(call))["error"]["code"] == ErrorCode.UNAVAILABLE
    assert (await cedar.ask(call))["result"]["duplicate"] is False


@configured(retention=1)
async def test_history_ends_and_the_latest_state_stays(peer):
    cedar = peer("cedar")
    await cedar.ask(report_call(idle=3, time=time.time()))
    while (await cedar.ask(request("history", ["cedar"])))["result"]:
        await asyncio.sleep(0.1)
    assert (await cedar.ask(request("status")))["result"]["sites"][0]["total"]["jobs"]["idle"] == 3
