"""Lets new bindings log in to an older HTCondor on this host, as its own tools do."""

import re
from collections.abc import Callable
from typing import TypeVar

import htcondor2

T = TypeVar("T")
FAILURES = (htcondor2.HTCondorException, OSError, RuntimeError, ValueError)
_CHANNEL_BINDING = "SEC_FS_ENFORCE_CHANNEL_BINDING"
# The bindings give no cause for a failed query or removal; both are safe to repeat.
_LOGIN_FAILED = re.compile("AUTHENTICATE|communication with collector|when performing action")


def logged_in(call: Callable[[], T]) -> T:
    """Old daemons cannot bind FS authentication to their address, which new bindings demand.

    We waive that only after a refusal, and never against the site's own configuration.
    """
    try:
        return call()
    except FAILURES as error:
        waivable = _LOGIN_FAILED.search(str(error)) and _CHANNEL_BINDING not in htcondor2.param
        if not waivable or not _local_release_is_older():
            raise
    htcondor2.param[_CHANNEL_BINDING] = "false"
    return call()


def _local_release_is_older() -> bool:
    try:
        schedd = htcondor2.Collector().locate(htcondor2.DaemonType.Schedd)  # by its address file
    except FAILURES:
        return False
    return bool(schedd) and _release(schedd["CondorVersion"]) < _release(htcondor2.version())


def _release(version: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", version)[:3]))
