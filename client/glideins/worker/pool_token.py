"""Checks the pool token and the other files that a glidein needs, before any is submitted.

A fault here would make every glidein fail. No message ever quotes a token.
"""

import base64
import os
import re
from pathlib import Path
from typing import TypeVar

import msgspec

from glideway.client.glidein_settings import GlideinSettings
from glideway.client.glideins.worker.job_script import needed_files
from glideway.common.config.loader import read_text
from glideway.common.errors import ConfigError
from glideway.common.messages.problems import Code, Problem, problem
from glideway.common.text import format_time

T = TypeVar("T")
_JWT = re.compile(r"[\w-]+\.([\w-]+)\.[\w-]+", re.ASCII)
_FIX = "ask the pool's operator for a token from `condor_token_create`"

_WEEK = 7 * 86400


class _Claims(msgspec.Struct):
    """What a token says of itself. Its signature is not checked: only the pool has the key."""

    iss: str
    sub: str
    exp: float | None = None
    scope: str | None = None

    @property
    def may_advertise(self) -> bool:
        rights = {"condor:/ADVERTISE_STARTD", "condor:/DAEMON"}
        return self.scope is None or not rights.isdisjoint(self.scope.split())


def check(settings: GlideinSettings, now: float) -> None:
    """Raises ConfigError if a file is unreadable, or the token would not let a worker join."""
    if faults := find_faults(settings, now):
        raise ConfigError(faults[0].message)


def find_faults(settings: GlideinSettings, now: float) -> list[Problem]:
    """A problem for each file that is unreadable, and for a token with which no worker can join."""
    faults = []
    for setting, path in needed_files(settings):
        code = Code.POOL_TOKEN if setting == "pool_token_file" else Code.MISSING_FILE
        if _JWT.fullmatch(path.name) and path.name.startswith("eyJ"):
            text = f"`{setting}` takes the name of a file, not a token; save it in one"
            faults.append(problem(code, text))
        elif not os.access(path, os.R_OK) or not path.is_file():
            text = f"cannot read the file {path}; put it there, or change `{setting}`"
            faults.append(problem(code, text))
    if not any(fault.code == Code.POOL_TOKEN for fault in faults):
        try:
            _check_authentication(settings, now)
        except ConfigError as error:
            faults.append(problem(Code.POOL_TOKEN, str(error)))
    return faults


def expiry_warning(
    settings: GlideinSettings, now: float, lifetime: float | None, *, shares_files: bool
) -> Problem | None:
    """A problem if the token expires within a week, or before a new glidein would end.

    `lifetime` is how long the token was valid for when it replaced another. A site that renews
    short tokens is warned only in the last quarter of that, unless its glideins keep the token
    that they were sent with.
    """
    if (end := expiry(settings)) is None or end <= now + settings.join_timeout:
        return None  # in the second case, `find_faults` has more to say
    walltime = max(kind.walltime for kind in settings.partitions.values())
    notice = min(max(_WEEK, walltime), lifetime / 4) if lifetime else max(_WEEK, walltime)
    if end - now >= max(notice, 0 if shares_files else walltime):
        return None
    soon = ", before a glidein that starts now would end" if end - now < walltime else ""
    text = f"the pool token in {settings.pool_token_file} expires at {format_time(end)}{soon}"
    return problem(Code.POOL_TOKEN_EXPIRES, f"{text}; to renew it, {_FIX}")


def _check_authentication(settings: GlideinSettings, now: float) -> None:
    if file := settings.pool_token_file:
        _check_token(file, now, settings.join_timeout)
    elif not settings.start_script and not _has_own_authentication(settings):
        raise ConfigError(f"a worker needs a token to join; {_FIX}, and set `pool_token_file`")


def expiry(settings: GlideinSettings) -> float | None:
    """When the token expires, or None if it never does or cannot be read."""
    try:
        return _expiry(_read(settings.pool_token_file)) if settings.pool_token_file else None
    except ConfigError:
        return None


def _check_token(file: Path, now: float, join_timeout: float) -> None:
    tokens = _read(file)
    if not any(token.may_advertise for token in tokens):
        raise ConfigError(f"the token in {file} lacks the right ADVERTISE_STARTD; {_FIX}")
    end = _expiry(tokens)
    if end is not None and end <= now + join_timeout:
        when = format_time(max(0, end))
        state = f"expired at {when}" if end <= now else f"expires at {when}, too soon to join"
        raise ConfigError(f"the token in {file} {state}; {_FIX}")


def _has_own_authentication(settings: GlideinSettings) -> bool:
    return any(name.upper().endswith("AUTHENTICATION_METHODS") for name in settings.condor_config)


def _expiry(tokens: list[_Claims]) -> float | None:
    """The earliest expiry, because HTCondor uses the first suitable token, expired or not."""
    return min((token.exp for token in tokens if token.exp is not None), default=None)


def _read(file: Path) -> list[_Claims]:
    lines = [line.strip() for line in read_text(file).split("\n")]
    tokens = [read_claims(line, _Claims) for line in lines if line and not line.startswith("#")]
    if not tokens or None in tokens:
        raise ConfigError(f"{file} does not hold an HTCondor IDTOKEN; {_FIX}")
    return [token for token in tokens if token]


def read_claims(line: str, claims: type[T]) -> T | None:
    """What a JWT says of itself, or None if the line is not one with such claims."""
    if not (found := _JWT.fullmatch(line)):
        return None
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(found[1] + "=="), type=claims)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
