"""For the commands that only call a server."""

import time
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from glideway.client.delivery.rpc_client import call
from glideway.client.settings import ClientSettings
from glideway.common.config.loader import load
from glideway.common.errors import RpcError
from glideway.common.messages.calls import ErrorCode

T = TypeVar("T")


def ask(
    config: Path | None, flags: dict[str, object], method: str, params: object, result: type[T]
) -> T:
    """A site's own settings will do, but we do not call as its client."""
    return call(replace(load(ClientSettings, config, flags), site=None), method, params, result)


def ask_patiently(
    config: Path | None, flags: dict[str, object], method: str, params: object, result: type[T]
) -> T:
    """For one of many calls in a row, which may meet the server's limit on their rate."""
    for pause in (0.5, 1, 2, 4, 8, 20):
        try:
            return ask(config, flags, method, params, result)
        except RpcError as error:
            if error.code != ErrorCode.TOO_FAST:
                raise
        time.sleep(pause)
    return ask(config, flags, method, params, result)
