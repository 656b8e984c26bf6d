"""Checks the bearer token with which HTCondor logs in to a gateway. No message quotes a token."""

import codecs
from pathlib import Path

from msgspec import Struct

from glideway.client.glideins.worker.pool_token import read_claims
from glideway.common.messages.problems import Code, Problem, problem
from glideway.common.text import format_time

_LONGEST_NOTICE = 7 * 86400
_MAX_BYTES = 1 << 16
_FIX = "save a valid token from your issuer in it"


class _Claims(Struct):
    """What a token says of itself. Only the gateway checks its signature."""

    exp: float | None = None
    iat: float | None = None


def find_problem(kind: str, file: Path, now: float) -> Problem | None:
    """Why the token is unusable, or a warning in the last quarter of its life, a week at most."""

    def fault(text: str) -> Problem:
        return problem(Code.GATEWAY_TOKEN, f"{kind} starts no glideins: {text}", kind)

    try:
        if not file.is_file():
            return fault(f"there is no file {file}; put it there, or change `gateway_token_file`")
        with file.open("rb") as stream:
            content, saved_at = stream.read(_MAX_BYTES), file.stat().st_mtime
    except OSError as error:
        return fault(f"cannot read {file} ({error.strerror}); let the client's account read it")
    if content.startswith(codecs.BOM_UTF8):
        return fault(f"HTCondor would send the byte order mark in {file}; save it without one")
    if not (claims := read_claims(content.decode(errors="replace").strip(), _Claims)):
        return fault(f"{file} must hold one bearer token (a JWT) and nothing else; {_FIX}")
    if claims.exp is None:
        return None
    if claims.exp <= now:
        return fault(f"the token in {file} expired at {format_time(max(0, claims.exp))}; {_FIX}")
    if claims.exp - now >= min(_LONGEST_NOTICE, (claims.exp - (claims.iat or saved_at)) / 4):
        return None
    text = f"the gateway token of {kind} in {file} expires at {format_time(claims.exp)}; {_FIX}"
    return problem(Code.GATEWAY_TOKEN_EXPIRES, text, kind)
