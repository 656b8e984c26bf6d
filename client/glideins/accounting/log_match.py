"""Finds each glidein's log among those of its submission."""

import re
from collections.abc import Iterator
from pathlib import Path

from glideway.client.glideins.accounting.records import UNNAMED
from glideway.client.glideins.ledger import Bill
from glideway.client.glideins.logs import Ending, read_log


def find_logs(
    tag: str, bill: Bill, names: list[str], files: list[Path]
) -> Iterator[tuple[str, Ending]]:
    """Yields those of the named glideins that have a log, each with what it shows.

    A file's name has its job's numbers, wherever the scheduler can put them there. That spares
    reading an array's other logs, and holds behind a gateway, where a job has another id. Other
    files go by the job that they name, and the rest to glideins that can have no other.
    """
    if not files:
        return
    known, wanted = {_numbers(name): name for name in bill.runs if name[0] != UNNAMED}, set(names)
    others = []
    for file in files:
        name = known.get(_numbers(file.name.removeprefix(tag)))
        if name is None:
            others.append(file)
        elif name in wanted and (ending := read_log(file)):
            wanted.remove(name)
            yield name, ending
    alone = len(bill.runs) + len(bill.guesses) + bill.waiting == 1
    takers = sorted(name for name in wanted if alone or name.startswith(UNNAMED))
    for ending in filter(None, map(read_log, others if wanted else ())):
        if ending.job in wanted:
            yield ending.job, ending
        elif takers and ending.job not in bill.runs:
            yield takers.pop(), ending


def _numbers(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\d+", text))
