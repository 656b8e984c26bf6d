"""Calls to the server, for commands such as `status` and `drain`."""

import time
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from glideway.client.delivery.rpc_client import call
from glideway.client.settings import ClientSettings
from glideway.common.config.loader import load
from glideway.common.errors import RpcError
from glideway.common.messages.calls import ErrorCode
from glideway.common.retry import Backoff

T = TypeVar("T")
_RETRIES = 7  # about a minute in all


def ask(
    config: Path | None, flags: dict[str, object], method: str, params: object, result: type[T]
) -> T:
    """Makes one call. `site` is ignored, so the server does not take us for that site's client."""
    return call(replace(load(ClientSettings, config, flags), site=None), method, params, result)


def ask_patiently(
    config: Path | None, flags: dict[str, object], method: str, params: object, result: type[T]
) -> T:
    """Like `ask`, but waits and tries again when the server says that calls come too fast."""
    backoff = Backoff(first=1, longest=20)
    for _ in range(_RETRIES):
        try:
            return ask(config, flags, method, params, result)
        except RpcError as error:
            if error.code != ErrorCode.TOO_FAST:
                raise
        time.sleep(backoff.pause())
    return ask(config, flags, method, params, result)
