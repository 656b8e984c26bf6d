"""How the child processes find the site's schedd, log in to it, and select our own jobs."""

import re
from collections.abc import Callable
from typing import TypeVar

import classad2
import htcondor2

from glideway.client.schedulers.htcondor.messages import ReadRequest
from glideway.common.errors import SchedulerError
from glideway.common.htcondor.queries import FAILURES

T = TypeVar("T")
_CHANNEL_BINDING = "SEC_FS_ENFORCE_CHANNEL_BINDING"
# The bindings give no cause for a failed query, removal or edit; all are safe to repeat.
_LOGIN_FAILED = re.compile(
    r"AUTHENTICATE|communication with collector|when performing action"
    r"|^Failed to connect to schedd\.$"
)


def find_schedd(request: ReadRequest) -> htcondor2.Schedd:
    """The schedd that the settings name, or else this machine's."""
    if not request.schedd:
        return htcondor2.Schedd()  # by its address file, which needs no collector
    if (found := find_schedd_ad(request.collector, request.schedd)) is None:
        raise SchedulerError(
            f"the collector knows no schedd {request.schedd!r}; "
            "set `htcondor.schedd` to a name that `condor_status -schedd` lists"
        )
    return htcondor2.Schedd(found)


def find_schedd_ad(collector: str | None, name: str) -> classad2.ClassAd | None:
    """Where a collector says that a schedd is. Not by `locate`, which leaves the name unquoted."""
    named, wanted = f"Name == {classad2.quote(name)}", ["MyType", "MyAddress", "CondorVersion"]
    found = htcondor2.Collector(collector).query(htcondor2.AdType.Schedd, named, wanted)
    return found[0] if found else None


def owned_by(account: str) -> str:
    """The constraint that selects an account's jobs."""
    return f"Owner is {classad2.quote(account)}"


def with_login_retry(call: Callable[[], T]) -> T:
    """Makes the call, and repeats it without channel binding if an older schedd needs that.

    New bindings demand channel binding in FS authentication, which older daemons cannot give.
    It is waived only after a refusal, only if this host's schedd is older than the bindings,
    and never against the site's own HTCondor configuration. The server never waives it.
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
