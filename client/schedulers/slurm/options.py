"""Finds the options among a kind's directives that change which limits its glideins meet."""

import shlex
from typing import NamedTuple

from glideway.client.glidein_settings import Kind

_SHORT = {"-p": "partition", "-A": "account", "-q": "qos", "-B": "extra-node-info"}
# sbatch takes any abbreviation that is not ambiguous. These are the shortest.
_LONG = {
    "partition": "part",
    "account": "acco",
    "qos": "qo",
    "reservation": "rese",
    "exclusive": "exclus",
    "time-min": "time-",
    "hint": "hi",
    "threads-per-core": "threads",
    "extra-node-info": "extra-",
}
_ONE_THREAD_HINTS = {"nomultithread", "compute_bound", "memory_bound"}


class Options(NamedTuple):
    """What a job asks of sbatch. Empty text stands for an option that is not given."""

    partition: str = ""  # may list several
    account: str = ""
    qos: str = ""
    reservation: str = ""
    exclusive: bool = False  # for whole nodes; `--exclusive=user` and `=mcs` are not
    time_min: bool = False  # Slurm may shorten the job to fit a limit
    one_thread: bool = False  # of each core, so that each CPU takes a whole core


def kind_options(kind: Kind, queue: str) -> Options:
    """Returns the options with which a kind is submitted. As in sbatch, the last one wins."""
    lines = [*(kind.size_directives or []), *kind.directives]
    words = [word for line in lines for word in _directive_words(line)]
    words += [*([f"--partition={queue}"] if queue else []), *kind.submit_arguments]
    given = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word[:2] in _SHORT:
            given[_SHORT[word[:2]]] = word[2:] or following
        name, equals, value = word.partition("=")
        for option, shortest in _LONG.items():
            if f"--{option}".startswith(name) and name.startswith(f"--{shortest}"):
                given[option] = value if equals or option == "exclusive" else following
    return Options(
        partition=given.get("partition", ""),
        account=given.get("account", "").lower(),
        qos=given.get("qos", "").lower(),
        reservation=given.get("reservation", ""),
        exclusive=given.get("exclusive") in ("", "exclusive", "topo"),
        time_min="time-min" in given,
        one_thread=(
            given.get("threads-per-core") == "1"
            or given.get("extra-node-info", "").split(":")[2:] == ["1"]
            or not _ONE_THREAD_HINTS.isdisjoint(given.get("hint", "").split(","))
        ),
    )


def _directive_words(line: str) -> list[str]:
    if not line.startswith("#SBATCH"):
        return []
    try:
        return shlex.split(line.removeprefix("#SBATCH"), comments=True)
    except ValueError:  # an open quote, which sbatch will refuse
        return []
