"""Slurm's notations for tables, task lists and resources. Bad text raises ValueError."""

import functools
import re
import secrets
from collections.abc import Iterable, Iterator

from glideway.common.config.units import parse_size


class Table:
    """Output in chosen columns, between marks that nobody can guess and put in a job's text."""

    def __init__(self, columns: Iterable[str]) -> None:
        *leading, last = columns
        token = secrets.token_urlsafe(6)
        self._width = len(leading) + 1
        self._separator, self._end = f"|{token}", f";{token}"
        marked = [f"{column}:{self._separator}" for column in leading]
        self.option = "--Format=" + ",".join([*marked, f"{last}:{self._end}"])

    def rows(self, output: str) -> Iterator[list[str]]:
        """The rows below the header, which is what tells an empty table from no answer."""
        *lines, rest = output.split(self._end + "\n")
        if not lines or rest:
            raise ValueError("the output is cut off")
        for line in lines[1:]:
            row = line.split(self._separator)
            if len(row) != self._width:
                raise ValueError("a row has the wrong number of columns")
            yield row


def parse_tasks(text: str) -> tuple[int, int | None]:
    """The number of tasks in a list such as "1-40:3,50%5", and how many may run at once."""
    ranges, _, throttle = text.partition("%")
    count = 0
    for part in ranges.split(","):
        match = re.fullmatch(r"(\d+)(?:-(\d+)(?::([1-9]\d*))?)?", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError("not a task list")
        count += (int(match[2] or match[1]) - int(match[1])) // int(match[3] or 1) + 1
    return count, int(throttle or 0) or None


@functools.lru_cache(maxsize=1024)
def parse_time_limit(text: str) -> int:
    """The seconds in "[days-][hours:]minutes:seconds". 0 for a word such as UNLIMITED."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)
    days, hours, minutes, seconds = map(int, match.groups("0")) if match else (0, 0, 0, 0)
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def count_gpus(gres: str) -> int:
    """From a list such as "gpu:t4:1(S:0),gpu:l4:2". Releases differ in prefix and separator."""
    count = 0
    for entry in re.sub(r"\([^()]*\)", "", gres).split(","):
        name, *details = re.split("[:=]", re.sub("^gres[:/]", "", entry))
        if name == "gpu":
            count += int(details[-1]) if details and details[-1].isdecimal() else 1
    return count


def tres_gpus(tres: str) -> int:
    """In "gres/gpu=2,gres/gpu:a100=2" the entry without a model already holds the others."""
    overall = re.search(r"(?:^|,)gres/gpu=(\d+)", tres)
    return int(overall[1]) if overall else count_gpus(tres)


def tres_memory_mb(tres: str) -> int:
    """The whole job's memory: Slurm has resolved per-CPU, per-GPU and whole-node requests."""
    match = re.search(r"(?:^|,)mem=([^,]*)", tres)
    return parse_size(match[1]) if match else 0
