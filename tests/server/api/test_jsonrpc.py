"""The cases of section 7 of the JSON-RPC 2.0 specification, and our limits, on both transports."""

import asyncio
import gc
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonrpcserver import Success

from glideway.common.messages.calls import Hello
from glideway.server.api import jsonrpc
from glideway.server.auth.caller import Caller
from glideway.server.auth.rate_limit import RateLimit

MISSING = object()


def call(method, params=MISSING, id=MISSING):
    members = {"jsonrpc": "2.0", "method": method, "params": params, "id": id}
    return {key: value for key, value in members.items() if value is not MISSING}


def result(value, id):
    return {"jsonrpc": "2.0", "result": value, "id": id}


def error(code, id=None):
    titles = {
        -32700: "Parse error",
        -32600: "Invalid Request",
        -32601: "Method not found",
        -32602: "Invalid params",
        -32603: "Internal error",
    }
    return {"jsonrpc": "2.0", "error": {"code": code, "message": titles[code]}, "id": id}


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


SPECIFICATION = {
    "by position": (call("subtract", [42, 23], 1), result(19, 1)),
    "by position, reversed": (call("subtract", [23, 42], 2), result(-19, 2)),
    "by name": (call("subtract", {"subtrahend": 23, "minuend": 42}, 3), result(19, 3)),
    "by name, reversed": (call("subtract", {"minuend": 42, "subtrahend": 23}, 4), result(19, 4)),
    "notification": (call("update", [1, 2, 3, 4, 5]), None),
    "notification of no method": (call("foobar"), None),
    "no such method": (call("foobar", id="1"), error(-32601, "1")),
    "bad JSON": ('{"jsonrpc": "2.0", "method": "foobar, "params": "bar", "baz]', error(-32700)),
    "bad request": (call(1, "bar"), error(-32600)),
    "batch of bad JSON": (
        f'[{json.dumps(call("sum", [1, 2, 4], "1"))}, {{"jsonrpc": "2.0", "method"]',
        error(-32700),
    ),
    "empty batch": ([], error(-32600)),
    "batch of one bad member": ([1], [error(-32600)]),
    "batch of bad members": ([1, 2, 3], [error(-32600)] * 3),
    "mixed batch": (
        [
            call("sum", [1, 2, 4], "1"),
            call("notify_hello", [7]),
            call("subtract", [42, 23], "2"),
            {"foo": "boo"},
            call("foo.get", {"name": "myself"}, "5"),
            call("get_data", id="9"),
        ],
        [
            result(7, "1"),
            result(19, "2"),
            error(-32600),
            error(-32601, "5"),
            result(["hello", 5], "9"),
        ],
    ),
    "batch of notifications": ([call("notify_sum", [1, 2, 4]), call("notify_hello", [7])], None),
}
OURS = {
    "null id": (call("sum", [1], None), result(1, None)),
    "boolean id": (call("sum", [1], True), error(-32600)),
    "null params": (call("sum", None, 1), error(-32600)),
    "old version": ({**call("sum", [1], 1), "jsonrpc": "1.0"}, error(-32600)),
    "unknown member": ({**call("sum", [1], 1), "later": 1}, result(1, 1)),
    "NaN": (call("sum", [float("nan")], 1), error(-32700)),
    "wrong type": (call("status", {"site": 5}, 1), error(-32602, 1)),
    "too many parameters": (call("status", [None] * 9, 1), error(-32602, 1)),
    "deepest nesting": (call("update", nested(31), 1), result(None, 1)),
    "deeper nesting": (call("update", nested(32), 1), error(-32600)),
    "endless nesting": ("[" * 500_000, error(-32600)),
    "long batch": ([call("sum", [1], 1)] * 101, error(-32600)),
    "failing method": (call("fail", id=1), error(-32603, 1)),
}
CASES = SPECIFICATION | OURS


@pytest.fixture
def reader(service, peer):
    def method(function):
        async def run(_, /, *args, **kwargs):
            return Success(function(*args, **kwargs))

        return run

    async def fail(*_):
        raise RuntimeError("an inner secret")

    service.methods |= dict.fromkeys(
        ["update", "notify_hello", "notify_sum"], method(lambda *_: None)
    )
    service.methods |= {
        "subtract": method(lambda minuend, subtrahend: minuend - subtrahend),
        "sum": method(lambda *numbers: sum(numbers)),
        "get_data": method(lambda: ["hello", 5]),
        "fail": jsonrpc.typed(fail, Hello),
    }
    return peer("grafana", "reader")


def without_data(reply):
    assert "secret" not in json.dumps(reply)
    for each in reply if isinstance(reply, list) else [reply or {}]:
        each.get("error", {}).pop("data", None)
    return reply


@pytest.mark.gen_test(timeout=30)
@pytest.mark.parametrize("case", CASES)
async def test_by_post(reader, case):
    message, expected = CASES[case]
    assert without_data(await reader.ask(message)) == expected


@pytest.mark.gen_test(timeout=30)
@pytest.mark.parametrize("case", CASES)
async def test_by_websocket(reader, case):
    message, expected = CASES[case]
    socket = await reader.connect()
    await socket.write_message(message if isinstance(message, str) else json.dumps(message))
    await socket.write_message(json.dumps(call("sum", [0], "last")))
    replies = []
    while (reply := json.loads(await socket.read_message())) != result(0, "last"):
        replies.append(without_data(reply))
    assert replies == ([] if expected is None else [expected])


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["2.0", "hello"]),
    lambda inner: (
        st.lists(inner)
        | st.dictionaries(st.sampled_from(["jsonrpc", "method", "params", "id", "site"]), inner)
    ),
)
_CALLS = st.builds(call, st.just("hello"), _JSON, _JSON)


@given(st.binary() | (_JSON | _CALLS | st.lists(_CALLS)).map(json.dumps))
def test_any_message_gets_a_proper_answer(message):
    async def hello(_, params):
        return params.site

    caller = Caller("reader", "r", RateLimit(1000))
    loop = asyncio.new_event_loop()
    answer = loop.run_until_complete(
        jsonrpc.respond({"hello": jsonrpc.typed(hello, Hello)}, caller, message)
    )
    loop.close()
    replies = json.loads(answer or "[]")
    for reply in replies if isinstance(replies, list) else [replies]:
        assert reply.keys() in ({"jsonrpc", "id", "result"}, {"jsonrpc", "id", "error"})
        assert reply.get("error", {}).get("code") in (None, -32700, -32600, -32601, -32602)


@pytest.mark.gen_test(timeout=30)
@pytest.mark.parametrize("message", ["[" * 40 + "]" * 40, "[" * 100_000, "[", "[]", "{}"], ids=len)
async def test_a_refused_message_is_freed_at_once(message):
    """The collector counts objects, not bytes, so cycles could hold gigabytes of messages."""
    gc.collect()
    assert b"error" in await jsonrpc.respond({}, Caller("reader", "r", RateLimit(10)), message)
    assert gc.collect() == 0
