"""Reads LSF's queues from `bqueues -l`: their state, their hosts and what they allow a job."""

import re
from collections.abc import Iterator, Mapping, Set
from typing import NamedTuple

from glideway.client.schedulers.lsf.parse import MEGABYTES, NUMBER, parse_seconds
from glideway.client.snapshot import Limit, Limits
from glideway.common.messages.limits import lowest_limit

_STATUS = re.compile(r"^ *\d+ +-?\d+ +((?:Open|Closed):\w+)(?: +(\S+) +(\S+))?", re.MULTILINE)
# A row of names such as "CORELIMIT MEMLIMIT", and the row of their values.
_LIMIT_ROWS = re.compile(r"^((?: +[A-Z]+LIMIT)+) *\n(.*)", re.MULTILINE)


class LsfQueue(NamedTuple):
    """One queue in the output of `bqueues -l`."""

    name: str
    status: str  # such as "Open:Active"; empty if it could not be read
    hosts: list[str]  # as configured: hosts, groups and keywords
    for_everyone: bool  # its USERS leaves nobody out
    only_interactive: bool
    slots: dict[str, str]  # its MAX and JL/U
    maxima: dict[str, str]  # such as RUNLIMIT, as printed

    def limits(self, parameters: Mapping[str, str], ours: Set[str] | None) -> Limits:
        """Returns its limits. `ours` holds the queues that accept our account, if that is known."""
        tasks = "TASKLIMIT" if "TASKLIMIT" in self.maxima else "PROCLIMIT"
        counts = self.maxima.get(tasks, "").split()  # [minimum [default]] maximum
        bounds = self.slots | {tasks: "".join(counts[-1:])}
        most = (_limit(int(n), name) for name, n in bounds.items() if n.isdecimal())
        least = int(counts[0]) if len(counts) > 1 and counts[0].isdecimal() else 1
        return Limits(
            denied=self._denial(ours),
            max_walltime=self._walltime(is_set(parameters, "ABS_RUNLIMIT")),
            max_cpus=lowest_limit(most),
            min_cpus=_limit(least, tasks) if least > 1 else None,
            max_memory_mb=None if reserves_per_task(parameters) else self._memory(),
        )

    def _denial(self, ours: Set[str] | None) -> str:
        if self.status.startswith("Closed"):
            return "the queue is closed"
        if self.only_interactive:
            return "the queue takes only interactive jobs"
        if not self.for_everyone and ours is not None and self.name not in ours:
            return "the queue's USERS leaves our account out"
        return ""

    def _walltime(self, absolute: bool) -> Limit | None:
        """A limit such as "60.0 min of n1" is scaled by CPU factors, and so is no plain bound."""
        found = re.fullmatch(rf"({NUMBER}) min( of \S+)?", self.maxima.get("RUNLIMIT", ""))
        if not found or (found[2] and not absolute):
            return None
        return _limit(parse_seconds(found[1], unit=60), "RUNLIMIT")

    def _memory(self) -> Limit | None:
        """LSF prints one decimal at most, so the true limit may be up to a tenth higher."""
        if not (found := re.fullmatch(rf"({NUMBER}) ([KMGTPE])", self.maxima.get("MEMLIMIT", ""))):
            return None
        amount = float(found[1]) + (0.1 if "." in found[1] else 0)
        return _limit(int(amount * MEGABYTES[found[2]]), "MEMLIMIT")


def is_set(parameters: Mapping[str, str], name: str) -> bool:
    """Returns whether `bparams -a` shows a parameter as switched on."""
    return parameters.get(name) in ("Y", "y")


def reserves_per_task(parameters: Mapping[str, str]) -> bool:
    return any(is_set(parameters, f"RESOURCE_RESERVE_PER_{each}") for each in ("TASK", "SLOT"))


def parse_queues(output: str) -> list[LsfQueue]:
    """Reads the output of `bqueues -l`. Raises ValueError if no queue can be read."""
    queues = list(map(_queue, re.split(r"^QUEUE: *(?=\S)", output, flags=re.MULTILINE)[1:]))
    if not any(queue.status for queue in queues) or not output.endswith("\n"):
        raise ValueError("the output is cut off")
    return queues


def _queue(block: str) -> LsfQueue:
    def words(heading: str) -> list[str]:
        line = re.search(rf"^{heading}:(.*)", block, re.MULTILINE)
        return line[1].split() if line else []

    status, users = _STATUS.search(block), words("USERS")
    # The heading "MAXIMUM LIMITS" is there only if default limits come before it.
    maxima = re.sub(r"(?ms)^DEFAULT LIMITS:.*?(^MAXIMUM LIMITS:|\Z)", "", block)
    return LsfQueue(
        name=block.split()[0],
        status=status[1] if status else "",
        hosts=words("HOSTS"),  # a forwarding queue may have none
        for_everyone=users in ([], ["all"], ["all", "users"]),
        only_interactive="ONLY_INTERACTIVE" in words("SCHEDULING POLICIES"),
        slots={"MAX": status[2], "JL/U": status[3]} if status and status[2] else {},
        maxima=dict(_limit_values(maxima)),
    )


def _limit_values(text: str) -> Iterator[tuple[str, str]]:
    for heading, row in _LIMIT_ROWS.findall(text):
        names = heading.split()
        values = re.findall(rf"{NUMBER}(?: [KMGTPE]\b)?", row) if names[1:] else [row]
        if len(names) == len(values):
            yield from zip(names, (" ".join(value.split()) for value in values), strict=True)


def _limit(amount: int, name: str) -> Limit:
    return Limit(amount, f"the queue's {name}")
