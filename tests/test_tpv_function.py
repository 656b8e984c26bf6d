"""deploy/tpv's rank function with stand-ins for TPV's objects. tests/system has the real ones."""

import ast
import contextlib
import json
import runpy
import socket
import ssl
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import msgspec
import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

from glideway.common.config.loader import read_secret
from glideway.common.errors import ConfigError
from glideway.common.messages.ranking import RankCall
from tests.support import ROOT, eventually, free_port, glideway

SOURCE = ROOT / "deploy" / "tpv" / "glideway_tpv.py"
TOKEN = "a-secret-token"
OWN_ORDER = ["c", "a", "b", "d"]  # c has a preferred tag
PATIENT = 60  # seconds, where the deadline is not under test


def context(ids="abcd", datasets=(), tool_id="bwa", caps=None, **variables):
    inputs = {n: {"object_store_id": s, "size": size} for n, (s, size) in enumerate(datasets)}
    return variables | {
        "candidate_destinations": [
            SimpleNamespace(id=name, score=lambda _, name=name: name == "c", **(caps or {}))
            for name in ids
        ],
        "entity": SimpleNamespace(mem="cores * 4"),
        "tool": SimpleNamespace(id=tool_id),
        "job": SimpleNamespace(input_datasets=inputs),
        "helpers": SimpleNamespace(get_dataset_attributes=dict),
    }


def ranking(ranked="", excluded="", unknown=""):
    out = [{"site": s, "reason": "offline", "unknown": s in unknown} for s in [*excluded, *unknown]]
    return {"result": {"ranked": [{"site": site} for site in ranked], "excluded": out}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.params = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["params"]
        self.server.calls.append(self)
        with contextlib.suppress(OSError):
            answer = self.server.answer
            answer(self) if callable(answer) else self.send(json.dumps(answer))

    def do_GET(self):
        self.server.calls.append(self)

    def send(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def mock():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.answer, server.ended = [], ranking("badc"), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.ended.set()
        server.shutdown()


@pytest.fixture
def module():
    """A fresh copy, which remembers no failure."""
    return runpy.run_path(str(SOURCE))["rank"].__globals__


@pytest.fixture
def rank(module, mock, tmp_path, caplog):
    (tmp_path / "token").write_bytes(f"\ufeff{TOKEN}\r\n".encode())

    def rank(seen=None, **options):
        defaults = {"server": mock.url, "token_file": tmp_path / "token", "timeout": PATIENT}
        return [d.id for d in module["rank"](seen or context(), **defaults | options)]

    yield rank
    assert not [each for each in caplog.get_records("call") if TOKEN in each.getMessage()]


def no_call_is_left():
    return not [thread for thread in threading.enumerate() if thread.name == "glideway-rank"]


def test_it_needs_only_the_standard_library_and_the_syntax_of_python_3_8():
    nodes = list(ast.walk(ast.parse(SOURCE.read_text(), feature_version=(3, 8))))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    assert {name.split(".")[0] for name in modules} <= sys.stdlib_module_names


def test_it_describes_the_job_in_our_units(rank, mock):
    datasets = [("s3", 1000.0)] * 5000 + [(None, 7.0), ("nfs", None)]
    assert rank(context(datasets=datasets, cores=1.5, mem=3.8, gpus="1"), walltime=60) == [*"badc"]
    [call] = mock.calls
    assert (call.path, call.headers["Authorization"]) == ("/jsonrpc", f"Bearer {TOKEN}")
    stores = [
        {"object_store_id": "s3", "size": 5_000_000},
        {"size": 7},
        {"object_store_id": "nfs", "size": 0},
    ]
    job = {"tool_id": "bwa", "cpus": 2, "memory_mb": 3892, "gpus": 1, "walltime": 60}
    assert call.params == {"job": job | {"datasets": stores}, "candidates": OWN_ORDER}
    msgspec.convert(call.params, RankCall)


@pytest.mark.parametrize("value", [None, "cores * 4", -1, float("nan"), float("inf"), [2]])
def test_what_is_no_amount_is_left_out(rank, mock, value):
    assert rank(context(tool_id=None, mem=value, gpus=value)) == [*"badc"]
    assert mock.calls[0].params["job"] == {"datasets": []}


def test_a_job_is_as_small_as_a_destination_would_make_it(rank, mock):
    rank(context(cores=64, mem=2, caps={"max_cores": 16, "max_mem": 8, "max_gpus": 1}))
    job = {"tool_id": "bwa", "cpus": 16, "memory_mb": 2048, "datasets": []}
    assert mock.calls[0].params["job"] == job


def test_of_too_many_stores_the_largest_are_sent(rank, mock):
    rank(context(datasets=[(f"store{size}", size) for size in range(1200)]))
    sizes = [each["size"] for each in mock.calls[0].params["job"]["datasets"]]
    assert sorted(sizes) == list(range(200, 1200))


def test_the_excluded_are_dropped_and_the_unknown_come_last(rank, mock):
    mock.answer = ranking("d", excluded="b", unknown="ac")
    assert rank() == ["d", "c", "a"]


def test_with_all_excluded_the_job_still_goes_somewhere(rank, mock, caplog):
    mock.answer = ranking(excluded="abcd")
    assert rank() == OWN_ORDER
    assert "'a': 'offline'" in caplog.text


def test_without_candidates_nobody_is_asked(rank, mock):
    assert (rank(context(ids="")), mock.calls) == ([], [])


def test_any_answer_gives_some_of_the_candidates_once_each(rank, mock):
    names = st.text("abcdx", max_size=6)

    @given(st.builds(ranking, names, names, names))
    def check(answer):
        mock.answer = answer
        order = rank()
        assert order and len(order) == len(set(order) & set("abcd"))

    check()


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda call: call.send(TOKEN, 401), "HTTP 401; check `token_file`"),
        (lambda call: call.send("", 302, Location="/elsewhere"), "HTTP 302"),
        (lambda call: call.send("", 307, Location="/elsewhere"), "HTTP 307"),
        (lambda call: call.send("<html>"), "not JSON-RPC"),
        (lambda call: call.send(" " * 5_000_000 + json.dumps(ranking("a"))), "at most 4 MiB"),
        (lambda call: call.wfile.write(f"{TOKEN}\r\n".encode()), "BadStatusLine: <token>"),
        (lambda call: None, "closed connection"),
        ([], "not JSON-RPC"),
        ({"result": None}, "TypeError"),
        ({"error": {"code": -32602, "data": f"bad {TOKEN}"}}, "bad <token>"),
    ],
)
def test_a_bad_answer_gives_tpvs_order_and_its_cause(rank, mock, caplog, answer, cause):
    mock.answer = answer
    assert rank() == OWN_ORDER
    assert cause in caplog.text
    assert len(mock.calls) == 1


def test_a_bad_set_up_gives_tpvs_order_and_its_cause(rank, module, mock, tmp_path, caplog):
    module["PAUSE"] = 0
    (tmp_path / "two").write_text(f"{TOKEN}\n{TOKEN}\n")
    for options, cause in [
        ({"server": f"http://127.0.0.1:{free_port()}"}, "refused"),
        ({"server": "127.0.0.1:1"}, "must look like"),
        ({"server": f"http://me:{TOKEN}@127.0.0.1"}, "must look like"),
        ({"token_file": tmp_path / "absent"}, "absent"),
        ({"token_file": tmp_path / "two"}, "must hold just a token"),
        ({"server": mock.url.replace("http", "https"), "ca_file": tmp_path / "no.pem"}, "no.pem"),
    ]:
        assert rank(**options) == OWN_ORDER
        assert cause in caplog.messages[-1]
    assert not mock.calls


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("text", "token"),
    [
        ("# für Galaxy\r\n\r\n  gw_a \r\n", "gw_a"),
        ("gw_a\r# old: gw_b", "gw_a"),
        ("gw_a\ngw_b\n", None),
        ("gw_a # Galaxy", None),
        ("# gw_a", None),
    ],
)
def test_a_token_file_reads_as_for_the_commands(module, tmp_path, text, token, encoding):
    (file := tmp_path / "token").write_bytes(text.encode(encoding))
    for read, error in (read_secret, ConfigError), (module["_read_token"], module["RankError"]):
        with contextlib.nullcontext() if token else pytest.raises(error):
            assert read(file) == token


def be_silent(call):
    call.server.ended.wait()


def drip(call):
    call.send("")
    while not call.server.ended.wait(0.01):
        call.wfile.write(b" ")


@pytest.mark.parametrize("answer", [be_silent, drip])
def test_an_endless_answer_is_given_up(rank, mock, caplog, answer):
    mock.answer = answer
    assert rank(timeout=0.3) == OWN_ORDER
    assert "no answer within 0.3 s" in caplog.text
    eventually(no_call_is_left)


def test_a_hung_look_up_is_given_up_and_asks_nothing_later(rank, mock, monkeypatch):
    look_up, released = socket.getaddrinfo, threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *a: released.wait(PATIENT) and look_up(*a))
    assert rank(timeout=0.1) == OWN_ORDER
    assert not no_call_is_left()
    released.set()
    eventually(no_call_is_left)
    assert not mock.calls


def test_a_failed_server_is_left_alone_for_a_while(rank, module, mock, caplog):
    module["time"] = SimpleNamespace(monotonic=lambda: now)
    now, mock.answer = 0, lambda call: call.send("", 502)
    assert rank() == OWN_ORDER
    now, mock.answer = 29, ranking("badc")
    assert (rank(), len(mock.calls), len(caplog.messages)) == (OWN_ORDER, 1, 1)
    now = 31
    assert rank() == [*"badc"]


def test_one_refused_job_does_not_affect_the_next(rank, mock):
    mock.answer = {"error": {"code": -32003, "message": "Too many calls"}}
    assert rank() == OWN_ORDER
    mock.answer = ranking("badc")
    assert rank() == [*"badc"]


def test_the_real_server_over_tls(rank, module, start_server, tmp_path, caplog):
    module["PAUSE"] = 0
    authority, ca_file, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "server.pem"
    authority.cert_pem.write_to_path(ca_file)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    server = start_server("--tls-cert", pem)
    url = server.url.replace("ws:", "wss:")

    rank(server=url)
    assert ssl.SSLCertVerificationError.__name__ in caplog.messages[-1]
    rank(server=url, ca_file=ca_file)
    assert "HTTP 401" in caplog.messages[-1]

    added = glideway("token", "add", "galaxy", "--role", "reader", "--state-dir", server.state_dir)
    (tmp_path / "token").write_text(added.stdout)
    caplog.set_level("DEBUG")
    seen = context(datasets=[("s3", 5.0), (None, 1.0)], cores=2, mem=7.6)
    assert rank(seen, server=url, ca_file=ca_file) == OWN_ORDER
    assert caplog.messages[-1].count("'unknown': True") == 4
