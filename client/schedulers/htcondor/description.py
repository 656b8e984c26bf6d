"""Writes the submit description and the script for a launch of glideins."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from glideway.client.glidein_settings import Kind
from glideway.client.schedulers.htcondor.chirp import RETIRE_TEST
from glideway.client.schedulers.htcondor.gateways import description as gateway
from glideway.client.schedulers.htcondor.messages import RETIRE_ATTRIBUTE
from glideway.client.schedulers.htcondor.quoting import literal
from glideway.client.schedulers.launch import Launch
from glideway.common.errors import RejectedError

_SIZE = (
    "request_cpus = {cpus}",
    "request_memory = {memory_mb}",
    "request_disk = {disk_mb}M",
    "request_gpus = {gpus}",
)
# A site's lines must be `key = value`: a `queue`, an `if` or a continued line could undo ours.
_ASSIGNMENT = re.compile(r"\s*(\+?[A-Za-z_][\w.]*)\s*=\s*(.*?)(?<!\\)", re.ASCII)
# Commands and attributes that the site may not set, as `_plain` spells them.
_RESERVED = re.compile(
    r"glidewaytag|executable|cmd|transferexecutable|initialdir|iwd|output|out|stdout"
    r"|outputdestination|transferout(put.*)?|shouldtransferfiles|whentotransferoutput"
    r"|onexit(remove|hold)|(job)?maxretries|retryuntil|(success)?checkpointexitcode|numjobstarts"
    r"|successexitcode|periodicrelease|leave(job)?inqueue|max(idle|materialize)|(job)?materialize.*"
)
# Commands whose value from the site is joined to ours.
_MERGED = ("requirements", "periodicremove", "transferinputfiles", "transferinput")
_FORBIDS_CHIRP = re.compile(r"\s*(\+|my\.)WantRemoteUpdates\s*=\s*false\s*", re.IGNORECASE)
_GRID_UNIVERSE = re.compile(r"\s*universe\s*=\s*grid\s*", re.IGNORECASE)


def leaves_the_pool(kind: Kind) -> bool:
    """Whether a kind's glideins go to another system, so that this pool's slots do not matter."""
    lines = [*kind.directives, *kind.submit_arguments]
    return bool(kind.gateway) or any(map(_GRID_UNIVERSE.fullmatch, lines))


def retire_test(kind: Kind) -> str | None:
    """The command with which a glidein reads its own ad, unless the site forbids that."""
    if kind.gateway or any(
        map(_FORBIDS_CHIRP.fullmatch, [*kind.directives, *kind.submit_arguments])
    ):
        return None
    return RETIRE_TEST


def script_file(launch: Launch) -> Path:
    return launch.log_dir.absolute() / f"{launch.tag}.sh"


def script(launch: Launch) -> str:
    return f"#!/bin/bash\nexec 2>&1\n{launch.body}"


def describe(launch: Launch, partition_attribute: str | None) -> str:
    """The submit description: defaults, the site's lines, then ours. Later lines win."""
    lines = ["universe = vanilla", "getenv = false", "notification = never"]
    lines.append("stream_output = true")  # else a removed or evicted job leaves no log
    if launch.can_retire:  # unlike want_io_proxy, this opens no files of the submit host
        lines += ["MY.WantRemoteUpdates = true", f"MY.{RETIRE_ATTRIBUTE} = false"]
    if partition_attribute and launch.queue and not launch.kind.gateway:
        quoted = re.sub(r'(["\\])', r"\\\1", launch.queue)
        lines.append(f'MY.{partition_attribute} = "{literal(quoted)}"')
    assignments: Iterable[tuple[str, str]] = _site_assignments(launch)
    if launch.kind.gateway:
        lines += gateway.dialect(launch).lines(launch)
        assignments = gateway.dialect(launch).combine(assignments)
    merged: dict[str, list[str]] = {name: [] for name in _MERGED}
    for key, value in assignments:
        if _plain(key) in merged:
            merged[_plain(key)] += filter(None, [value])
        elif not _RESERVED.fullmatch(_plain(key)):
            lines.append(f"{key} = {value}")
    if launch.kind.gateway:
        lines += gateway.own_lines(launch)
    return "\n".join([*lines, *_own_lines(launch, merged), f"queue {launch.count}\n"])


def _own_lines(launch: Launch, site: dict[str, list[str]]) -> list[str]:
    inputs = [*map(_input, launch.inputs), *site["transferinputfiles"], *site["transferinput"]]
    endings = gateway.endings(launch) if launch.kind.gateway else _endings(launch)
    return [
        f'MY.GlidewayTag = "{launch.tag}"',
        f"initialdir = {literal(launch.log_dir.absolute())}",
        f"executable = {literal(script_file(launch))}",
        f"output = {launch.tag}.$(ClusterId).$(ProcId).log",
        "should_transfer_files = yes",
        "when_to_transfer_output = on_exit",
        *([f"transfer_input_files = {','.join(inputs)}"] if inputs else []),
        'transfer_output_files = ""',
        "on_exit_remove = true",
        _requirements(launch.kind, site["requirements"]),
        "periodic_remove = "
        + " || ".join(f"(({e}) is true)" for e in [*endings, *site["periodicremove"]]),
    ]


def _requirements(kind: Kind, of_site: list[str]) -> str:
    """For a gateway it sets the attribute itself, or HTCondor would add this host's platform.

    HTCondor-CE keeps a job off nodes with GPUs only if its requirements are a plain `true`.
    """
    if kind.gateway:
        return "MY.Requirements = " + (" && ".join(f"({e})" for e in of_site) or "true")
    unstarted = "(MY.NumJobStarts ?: 0) == 0"
    return "requirements = " + " && ".join(f"({e})" for e in [unstarted, *of_site])


def _endings(launch: Launch) -> list[str]:
    """When the schedd removes a glidein: once it has lost its slot, or its walltime is over."""
    endings = ["(JobStatus == 1 || JobStatus == 5) && NumJobStarts > 0"]
    if walltime := launch.shape.walltime:
        endings.append(f"member(JobStatus, {{2, 7}}) && time() - JobCurrentStartDate > {walltime}")
    return endings


def _site_assignments(launch: Launch) -> Iterator[tuple[str, str]]:
    appended = [word for word in launch.kind.submit_arguments if word not in ("-a", "-append")]
    size = _SIZE + (gateway.dialect(launch).size if launch.kind.gateway else ())
    for setting, lines in ("directives", launch.directives(size)), ("submit_arguments", appended):
        for line in map(str.strip, lines):
            if not line or line.startswith("#"):
                continue
            match = _ASSIGNMENT.fullmatch(line)
            if not match or match[1].lower() == "queue":
                raise RejectedError(
                    f"`{setting}` has the line {line!r}; for HTCondor, write each as `key = value`"
                )
            yield match[1], match[2]


def _plain(key: str) -> str:
    """A key in lower case without prefix or underscores, so that its spellings compare equal."""
    return re.sub(r"^\+|^my\.|_", "", key.lower())


def _input(path: Path) -> str:
    if "," in str(path.absolute()):
        raise RejectedError(f"HTCondor cannot transfer {path}, as its path has a comma; move it")
    return literal(path.absolute())
