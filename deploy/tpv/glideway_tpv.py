"""Glideway's rank function for TPV, Galaxy's job router.

docs/integrations/tpv.md says how to use it.

This file is copied into Galaxy's environment, so it needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import codecs
import contextlib
import functools
import http.client
import json
import logging
import math
import re
import socket
import ssl
import threading
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

log = logging.getLogger(__name__)

PAUSE = 30.0  # seconds without calls, after one that the server did not answer
MAX_DATASETS = 1000
MAX_TOOL_ID = 255
MAX_REPLY_BYTES = 4 * 1024 * 1024
# TPV's name, Glideway's name, and how many of the second's units make one of the first's
RESOURCES = (("cores", "cpus", 1), ("mem", "memory_mb", 1024), ("gpus", "gpus", 1))

_paused_until: dict[str, float] = {}  # by server


class RankError(Exception):
    """Why Glideway gave no order. It never leaves this module."""


def rank(
    context: Mapping[str, Any],
    server: str,
    token_file: str | None = None,
    ca_file: str | None = None,
    timeout: float = 0.5,
    walltime: float | None = None,
) -> list[Any]:
    """TPV's candidates, best first. `context` is the rank block's `globals()`."""
    own_order = sorted(
        context["candidate_destinations"], key=lambda d: d.score(context["entity"]), reverse=True
    )
    if not own_order or time.monotonic() < _paused_until.get(server, -math.inf):
        return own_order
    try:
        params = {"job": _describe(context, walltime), "candidates": [d.id for d in own_order]}
        return _reorder(own_order, _Call(server, token_file, ca_file, params).result(timeout))
    except Exception as error:  # a worse order is better than a failed job
        log.warning("Glideway gave no order, so TPV's own is used: %s", _cause(error))
        return own_order


def _describe(context: Mapping[str, Any], walltime: float | None) -> dict[str, Any]:
    job: dict[str, Any] = {"datasets": _datasets(context)}
    if context["tool"].id:
        job["tool_id"] = context["tool"].id[:MAX_TOOL_ID]
    if seconds := _positive(walltime):
        job["walltime"] = math.ceil(seconds)
    for theirs, ours, factor in RESOURCES:
        if amount := _least_given(context, theirs):
            job[ours] = math.ceil(amount * factor)
    return job


def _least_given(context: Mapping[str, Any], resource: str) -> float | None:
    """A destination may cut a job down, and must not be excluded for the job's uncut size."""
    asked = _positive(context.get(resource))  # the entity's own is still an expression
    caps = (getattr(d, f"max_{resource}", None) for d in context["candidate_destinations"])
    return asked and min([asked, *filter(None, map(_positive, caps))])


def _positive(value: Any) -> float | None:
    try:
        return float(value) if 0 < float(value) < math.inf else None
    except (TypeError, ValueError):
        return None


def _datasets(context: Mapping[str, Any]) -> list[dict[str, Any]]:
    sizes: Counter[str | None] = Counter()
    inputs = context["helpers"].get_dataset_attributes(context["job"].input_datasets)
    for dataset in inputs.values():
        sizes[dataset["object_store_id"]] += int(_positive(dataset["size"]) or 0)
    return [
        {"object_store_id": store, "size": size} if store else {"size": size}
        for store, size in sizes.most_common(MAX_DATASETS)
    ]


def _reorder(own_order: list[Any], result: Any) -> list[Any]:
    by_id = {d.id: d for d in own_order}
    ranked = [by_id.pop(each["site"]) for each in result["ranked"] if each["site"] in by_id]
    dropped = {each["site"] for each in result["excluded"] if not each.get("unknown")}
    order = ranked + [d for d in by_id.values() if d.id not in dropped]
    if not order:
        reasons = {each["site"]: each["reason"] for each in result["excluded"]}
        raise RankError(f"every destination is excluded: {reasons}")
    log.debug("Glideway's answer: %s", result)
    return order


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, RankError) else f"{type(error).__name__}: {error}"


class _Call(threading.Thread):
    """In a thread, since a socket's time-out bounds neither a DNS look-up nor a slow reply."""

    def __init__(
        self, server: str, token_file: str | None, ca_file: str | None, params: object
    ) -> None:
        super().__init__(name="glideway-rank", daemon=True)
        self._server, self._token_file, self._ca_file = server, token_file, ca_file
        self._body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "rank", "params": params})
        self._token = ""
        self._socket: socket.socket | None = None
        self._abandoned = False
        self._reply: dict[str, Any] | None = None
        self._failure: str | None = None

    def result(self, timeout: float) -> Any:
        self._timeout = timeout
        self.start()
        self.join(timeout)
        reply, failure = self._reply, self._failure
        if reply is None:
            self._abandon()
            _paused_until[self._server] = time.monotonic() + PAUSE
            cause = self._loggable(failure or f"no answer within {timeout} s")
            raise RankError(f"{cause}; not asking again for {PAUSE:g} s")
        if "error" in reply:  # the server is well, and may rank the next job
            raise RankError(self._loggable(f"the server refused: {reply['error']}"))
        return reply["result"]

    def run(self) -> None:
        try:
            self._reply = self._exchange()
        except socket.timeout:
            pass  # result() says so
        except Exception as error:
            self._failure = _cause(error)

    def _exchange(self) -> dict[str, Any] | None:
        headers = {"Content-Type": "application/json"}
        if self._token_file:
            self._token = _read_token(self._token_file)
            headers["Authorization"] = f"Bearer {self._token}"
        connection, path = _connection(self._server, self._ca_file, self._timeout)
        with contextlib.closing(connection):
            connection.connect()
            self._socket = connection.sock
            if self._abandoned:  # the server would count on a job that went elsewhere
                return None
            connection.request("POST", path, self._body.encode(), headers)
            with connection.getresponse() as response:
                return _read_reply(response)

    def _abandon(self) -> None:
        self._abandoned = True
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _loggable(self, text: str) -> str:
        text = text.replace(self._token, "<token>") if self._token else text
        return " ".join(text[:500].split())


def _read_token(file: str) -> str:
    """Returns the token in a file, by the rule of Glideway's commands."""
    data = Path(file).read_bytes()
    encoding = "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    lines = (line.strip() for line in re.split("[\r\n]", data.decode(encoding, "replace")))
    words = [line for line in lines if line and not line.startswith("#")]
    if len(words) != 1 or not re.fullmatch(r"[!-~]+", words[0]):
        raise RankError(f"{file} must hold just a token, as `glideway token add` prints it")
    return words[0]


def _connection(
    server: str, ca_file: str | None, timeout: float
) -> tuple[http.client.HTTPConnection, str]:
    """Unlike urllib, http.client follows no redirect, which would take the token elsewhere."""
    url = urlsplit(server)
    if url.scheme not in ("http", "https", "ws", "wss") or not url.hostname or "@" in url.netloc:
        raise RankError("`server` must look like https://HOST:PORT/jsonrpc")
    path = url.path if url.path.strip("/") else "/jsonrpc"
    if url.scheme in ("http", "ws"):
        return http.client.HTTPConnection(url.netloc, timeout=timeout), path
    tls = _tls(ca_file, Path(ca_file).stat().st_mtime_ns if ca_file else 0)
    return http.client.HTTPSConnection(url.netloc, timeout=timeout, context=tls), path


@functools.lru_cache(maxsize=8)  # loading the system's certificates takes longer than a call
def _tls(ca_file: str | None, _changed_at: int) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=ca_file)


def _read_reply(response: http.client.HTTPResponse) -> dict[str, Any]:
    if response.status != 200:
        setting = "`token_file`" if response.status in (401, 403) else "`server`"
        raise RankError(f"the server answered HTTP {response.status}; check {setting}")
    with contextlib.suppress(ValueError):
        reply = json.loads(response.read(MAX_REPLY_BYTES))
        if isinstance(reply, dict) and ("result" in reply or "error" in reply):
            return reply
    raise RankError("the answer is not JSON-RPC of at most 4 MiB; check `server`")
