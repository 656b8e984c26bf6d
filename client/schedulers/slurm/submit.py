"""Builds the sbatch command and the job script, and lists what sbatch may answer."""

import re
from itertools import pairwise

from glideway.client.schedulers.command import forbidden_option
from glideway.client.schedulers.launch import Launch
from glideway.common.errors import RejectedError

_SIZE = (
    "#SBATCH --nodes=1",
    "#SBATCH --ntasks=1",
    "#SBATCH --cpus-per-task={cpus}",
    "#SBATCH --mem={memory_mb}M",
    "#SBATCH --gres=gpu:{gpus}",
    "#SBATCH --time={walltime_minutes}",
)
# No later option undoes these: they add jobs, or queue them where we do not look, or not at all.
_FORBIDDEN = ("array", "clusters", "uid", "wrap", "wait", "test-only")
_FORBIDDEN_WORD = re.compile(r"-[HOQsv]*[aMW].*|--|:|hetjob|packjob")
JOB_ID = re.compile(r"^(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+| [\w.-]+)? *$", re.M)
# Errors that Slurm gives only before a job exists. After any other, the job may have been queued.
REFUSAL = re.compile(
    r"invalid (partition|account|qos|generic resource|feature|license|wckey|directive|numeric|--)"
    r"|unrecognized option|invalid option|requires an argument|is ambiguous|mutually exclusive"
    r"|job violates accounting/qos policy|invalid job array specification"
    r"|requested (node|partition) configuration (is )?not available"
    r"|requested time limit is invalid|requested reservation is invalid"
    r"|more processors requested than permitted|memory specification can not be satisfied"
    r"|required partition not available|no partition specified|not permitted to use this partition"
    r"|access/permission denied|unable to open file",
    re.IGNORECASE,
)
DOUBT = re.compile(r"timed out|zero bytes|connect|socket|retrying", re.IGNORECASE)


def script(launch: Launch) -> str:
    """Returns the job script. Raises RejectedError for a directive that would lose glideins."""
    directives = launch.directives(_SIZE)
    for line in directives:
        if line.lstrip().startswith(("#SBATCH", "#SLURM")):
            _check(re.sub(r"[\"'\\]", "", line).split()[1:], "directives")
    # LC_ALL was set for sbatch only. As the first command, `unset` also ends the directives.
    lines = ["#!/bin/bash", "#SBATCH --chdir=/tmp", *directives, "unset LC_ALL", launch.body]
    return "\n".join(lines)


def command(launch: Launch, cluster: str) -> list[str]:
    """Returns the sbatch command. Our options come last, so they override the site's.

    `cluster` names the only member of a federation that may run the glideins, if there is one.
    """
    arguments = launch.kind.submit_arguments
    _check(arguments, "submit_arguments")
    for previous, word in pairwise(["", *arguments]):
        if not word.startswith("-") and (not previous.startswith("-") or "=" in previous):
            raise RejectedError(
                f"sbatch would run {word!r} in place of the glidein's script; "
                "remove it from `submit_arguments`"
            )
    log = _log_pattern(launch)
    return [
        "sbatch",
        *([f"--partition={launch.queue}"] if launch.queue else []),
        *arguments,
        *("--parsable", "--ignore-pbs", "--no-requeue", f"--job-name={launch.tag}"),
        *(f"--output={log}", f"--error={log}"),
        *([f"--clusters={cluster}"] if cluster else []),
        *([f"--array=0-{launch.count - 1}"] if launch.count > 1 else []),
    ]


def _check(words: list[str], setting: str) -> None:
    for word in words:
        name = word[2:].partition("=")[0] if word.startswith("--") else ""
        abbreviates = name and any(option.startswith(name) for option in _FORBIDDEN)
        if abbreviates or _FORBIDDEN_WORD.fullmatch(word):
            raise forbidden_option(word, setting)


def _log_pattern(launch: Launch) -> str:
    folder = str(launch.log_dir.absolute())
    if "\\" in folder:
        raise RejectedError("Slurm cannot log to a path with a backslash; change `log_dir`")
    return f"{folder.replace('%', '%%')}/{launch.tag}.%j.log"
