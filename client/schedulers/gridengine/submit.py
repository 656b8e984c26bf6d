"""Builds the qsub command and the job script, and reads qsub's answers."""

import math
import re
from itertools import pairwise

from glideway.client.glidein_settings import Kind
from glideway.client.schedulers.command import forbidden_option
from glideway.client.schedulers.gridengine.parse import Complexes
from glideway.client.schedulers.launch import Launch
from glideway.common.errors import RejectedError
from glideway.common.runner import CommandError

_HEAD = ("#!/bin/bash", "#$ -wd /tmp", "#$ -notify")  # -notify sends a warning before SIGKILL
# No later option undoes these: they add jobs, hide options from us, or queue nothing.
_FORBIDDEN = re.compile(r"(?<!\S)(-t|-@|-C|-verify|-help|--|-w\s+[vp])(?!\S)")
_VALUES_TAKEN = {  # every other option takes one
    **dict.fromkeys(["-clear", "-cwd", "-h", "-hard", "-notify", "-soft", "-terse", "-V"], 0),
    "-pe": 2,
    "-binding": 2,
    "-clears": 2,
    "-adds": 3,
    "-mods": 3,
}
JOB_ID = re.compile(r"^(?:Your job(?:-array)? )?(\d+)(?:\.[\d:-]+)?(?: \(.*)?$", re.MULTILINE)
# "Unable to run job" alone is not enough: qsub also says that when it loses the reply.
_REFUSAL = re.compile(
    r"job (was )?rejected|unknown resource|no suitable queues|denied:|invalid option"
    r"|unknown option|only \d+ jobs are allowed|unable to read script file",
    re.IGNORECASE,
)
# `qsub -w v` imagines an empty cluster, in which no host reports its load.
_LOAD_VALUE = re.compile(r"unknown resource \W*((?:mem|swap|virtual)_(?:free|used)|\w*load_\w+)")


def script(launch: Launch, parallel_environment: str, complexes: Complexes) -> str:
    """Returns the job script. Raises RejectedError for a directive that would lose glideins."""
    directives = launch.directives(_size_directives(launch, parallel_environment, complexes))
    text = "\n".join([*_HEAD, *directives, "unset LC_ALL", launch.body])  # set for qsub only
    for line in re.findall(r"^#\$(.*)", text, re.MULTILINE):  # qsub heeds them anywhere
        _check(re.sub("[\"']", "", line), "directives")
    return text


def command(launch: Launch) -> list[str]:
    """Returns the qsub command. Our options come last, so they override the site's."""
    arguments = launch.kind.submit_arguments
    _check(" ".join(arguments), "submit_arguments")
    _check_for_a_script(arguments)
    return [
        "qsub",
        *(["-q", launch.queue] if launch.queue else []),
        *arguments,
        *("-terse", "-b", "n", "-sync", "n", "-r", "n", "-S", "/bin/bash", "-N", launch.tag),
        *("-j", "y", "-o", _log_pattern(launch)),
        *(["-t", f"1-{launch.count}"] if launch.count > 1 else []),
    ]


def is_refusal(error: CommandError) -> bool:
    """Returns whether qsub exited with a known refusal and printed no job id."""
    failed = error.code is not None and not JOB_ID.search(error.stdout)
    return failed and bool(_REFUSAL.search(error.stderr))


def verdict(answer: str) -> str | None:
    """Returns a few words on the answer of `qsub -w v`, or None if it holds no verdict.

    Raises RejectedError if no queue could run the job.
    """
    if found := re.search("verification: (found .*)", answer):
        return f"qsub -w v {found[1]}"
    if "no suitable queues" not in answer:
        return None
    if found := _LOAD_VALUE.search(answer):
        return f"qsub -w v cannot judge a request for the load value {found[1]}"
    lines = dict.fromkeys(re.sub(r"^.*?\b[Jj]ob \d+ ", "", line) for line in answer.splitlines())
    reasons = [line for line in lines if line and not re.match("verification|Exiting", line)]
    raise RejectedError("; ".join(["qsub -w v found no suitable queue", *reasons[:3]]))


def site_options(kind: Kind, option: str) -> list[str]:
    """Returns the items that a kind's own directives and arguments give to an option, as `-q`.

    Those after `-soft` are only wishes, and are left out.
    """
    items, is_hard = [], True
    text = " ".join([*(kind.size_directives or ()), *kind.directives, *kind.submit_arguments])
    for word, value in pairwise(re.sub("[\"']", "", text).split()):
        is_hard = {"-hard": True, "-soft": False}.get(word, is_hard)
        if word == option and (is_hard or option == "-pe"):
            items += value.split(",")
    return items


def _size_directives(launch: Launch, parallel_environment: str, complexes: Complexes) -> list[str]:
    memory, gpus = complexes.sizes
    megabytes = "{memory_per_cpu_mb}" if memory.per == "slot" else "{memory_mb}"
    share = launch.shape.gpus / (launch.shape.cpus if gpus.per == "slot" else 1)
    return [
        f"#$ -pe {parallel_environment} {{cpus}}{{if_multicore}}",
        f"#$ -l {memory.name}={megabytes}M",
        *([f"#$ -l {gpus.name}={math.floor(share * 1e5) / 1e5:g}"] if share else []),
        "#$ -l h_rt={walltime_hms}",
    ]


def _check(options: str, setting: str) -> None:
    if found := _FORBIDDEN.search(options):
        raise forbidden_option(found[0], setting)


def _check_for_a_script(arguments: list[str]) -> None:
    """Refuses a word that is no option's value, since qsub would take it for the script."""
    expected = 0
    for word in arguments:
        if re.match("-[A-Za-z]", word):
            expected = _VALUES_TAKEN.get(word, 1)
        elif (expected := expected - 1) < 0:
            raise RejectedError(
                f"qsub would run {word!r} in place of the glidein's script; "
                "remove it from `submit_arguments`"
            )


def _log_pattern(launch: Launch) -> str:
    folder = str(launch.log_dir.absolute())
    if re.search("[,:$\n]", folder):
        raise RejectedError("Grid Engine cannot log to a path with , : or $; change `log_dir`")
    return f"{folder}/{launch.tag}.$JOB_ID.$TASK_ID.log"
