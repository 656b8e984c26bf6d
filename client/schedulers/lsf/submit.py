"""Builds the bsub command and the job script, and reads bsub's answers."""

import re
from itertools import pairwise

from glideway.client.glidein_settings import Kind
from glideway.client.schedulers.command import forbidden_option
from glideway.client.schedulers.launch import Launch
from glideway.common.errors import RejectedError
from glideway.common.runner import CommandError

# Each is left out where the site's own options match its pattern, so their order never matters.
_SIZE = {
    "#BSUB -n {cpus}": r" -n ",
    '#BSUB -R "span[hosts=1]"': r"span\[",
    '#BSUB -R "rusage[mem={memory_mb}MB/host]"': r"rusage\[[^]]*\bmem *=",
    "#BSUB -M {memory_mb}MB": r" -M ",
    '#BSUB -gpu "num={gpus}:j_exclusive=yes"': r" -gpu |ngpus_",
    "#BSUB -W {walltime_minutes}": r" -W ",
}
_OURS_WITH_VALUE = ("-J", "-o", "-oo", "-e", "-eo")
# These block, run a glidein again, or queue something other than our script.
_FORBIDDEN = re.compile(r"-(I[SXps]*|K|Q|h|V|pack|json|yaml|jsdl\w*)")
# "Job not submitted" alone proves nothing: bsub also says so when it loses the reply.
_REFUSAL = re.compile(
    r"(no such queue|queue has been closed|cannot use the queue|aborted by esub|cannot exceed"
    r"|too (many|few) (processors|tasks)|bad (resource requirement|host name|job name|argument)"
    r"|job array index too large|pending job threshold reached|permission denied)"
    r".*job not submitted|(illegal|invalid) option",
    re.IGNORECASE,
)
_DOUBT = re.compile(r"time.?d? ?out|connect|please wait|still trying|is submitted", re.IGNORECASE)


def script(launch: Launch) -> str:
    """Returns the job script. Raises RejectedError for a directive that would lose glideins."""
    own = site_options(launch.kind)
    directives = launch.directives([line for line in _SIZE if not re.search(_SIZE[line], own)])
    _check(_options(directives), "directives")
    if " -cwd " not in own:
        directives.append("#BSUB -cwd /tmp")
    return "\n".join(["#!/bin/bash", *directives, "unset LC_ALL LSB_NTRIES", launch.body])


def command(launch: Launch) -> list[str]:
    """Returns the bsub command. Its options override the script's directives."""
    arguments = _site_arguments(launch.kind.submit_arguments)
    queue = ["-q", launch.queue] if launch.queue and "-q" not in arguments else []
    name = launch.tag + (f"[1-{launch.count}]" if launch.count > 1 else "")
    log = _log_pattern(launch)
    return ["bsub", *queue, *arguments, "-rn", "-J", name, "-o", log, "-e", log]


def is_refusal(error: CommandError) -> bool:
    """Returns whether bsub's words prove a refusal. Its exit code, 255, is also ssh's own."""
    return bool(_REFUSAL.search(error.stderr)) and not _DOUBT.search(error.stderr + error.stdout)


def site_options(kind: Kind) -> str:
    """Returns the words of a kind's own options, each with a space on both sides."""
    return " ".join(["", *_options(kind.directives), *kind.submit_arguments, ""])


def is_exclusive(kind: Kind) -> bool:
    """Returns whether a kind asks to have its hosts to itself."""
    return " -x " in site_options(kind) or "-x" in _options(kind.size_directives or [])


def queues(kind: Kind, queue: str) -> list[str]:
    """Returns the queues that a kind's glideins are submitted to, or none for LSF's default."""
    if given := [name for flag, name in pairwise(kind.submit_arguments) if flag == "-q"]:
        return given[-1].split()
    directed = " ".join(["", *_options([*(kind.size_directives or []), *kind.directives])])
    found = re.search(r""" -q ("[^"]*"|'[^']*'|\S+)""", directed)
    return (queue or (found[1].strip("\"'") if found else "")).split()


def _options(directives: list[str]) -> list[str]:
    lines = [line.split() for line in directives]
    return [word for words in lines if words[:1] == ["#BSUB"] for word in words[1:]]


def _site_arguments(arguments: list[str]) -> list[str]:
    """Returns the site's `submit_arguments` without the options that we set ourselves."""
    _check(arguments, "submit_arguments")
    kept = []
    for previous, word in pairwise(["", *arguments]):
        if not word.startswith("-") and not previous.startswith("-"):
            raise RejectedError(
                f"bsub would run {word!r} in place of the glidein's script; "
                "remove it from `submit_arguments`"
            )
        if previous not in _OURS_WITH_VALUE and word not in (*_OURS_WITH_VALUE, "-r", "-rn"):
            kept.append(word)
    return kept


def _check(words: list[str], setting: str) -> None:
    for word in filter(_FORBIDDEN.fullmatch, words):
        raise forbidden_option(word, setting)


def _log_pattern(launch: Launch) -> str:
    folder = str(launch.log_dir.absolute())
    if "%" in folder:
        raise RejectedError("LSF cannot log to a path with a percent sign; change `log_dir`")
    return f"{folder}/{launch.tag}.%J.%I.log"
