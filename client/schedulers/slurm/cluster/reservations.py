"""Reads reservations, and works out when they keep our jobs off which nodes."""

import re
import time
from collections.abc import Callable, Collection, Iterator
from itertools import count, islice
from typing import NamedTuple

from glideway.client.schedulers.slurm.amounts import tres_gpus
from glideway.client.schedulers.slurm.records import hosts, names, numbers, parse_record
from glideway.client.snapshot import Outage

_DAY = 86400
_PERIODS = {"HOURLY": 3600, "DAILY": _DAY, "WEEKDAY": _DAY, "WEEKEND": _DAY, "WEEKLY": 7 * _DAY}
_OCCURRENCES = 4  # of a reservation that recurs


class Reservation(NamedTuple):
    """One reservation. If it recurs, the times are those of its present or next occurrence."""

    name: str
    start: int
    end: int
    flags: frozenset[str]
    nodes: list[str]
    cores: dict[str, set[str]]  # their ids, for the nodes of which it has only a part
    gpus: int  # over all of its nodes, and only where Slurm accounts for GPUs
    users: list[str]  # in these three, a leading "-" bars the name and admits all others
    groups: list[str]
    accounts: list[str]

    def is_active(self, now: float) -> bool:
        return self.start <= now < self.end

    def outages(self) -> Iterator[Outage]:
        """Yields this occurrence, and the next few if it recurs."""
        yield Outage(self.start, self.end)
        for flag in self.flags & _PERIODS.keys():
            starts = count(self.start + _PERIODS[flag], _PERIODS[flag])
            for start in islice((s for s in starts if _recurs_at(flag, s)), _OCCURRENCES - 1):
                yield Outage(start, start + self.end - self.start)

    def attracts(
        self, user: str, groups: Callable[[], Collection[str]], accounts: Collection[str]
    ) -> bool:
        """Returns whether a job of ours can run anywhere in it without asking for it."""
        return (
            "MAGNETIC" in self.flags
            and not self.cores  # a job cannot have cores both inside and outside
            and _admits(self.users, [user])
            and _admits(self.accounts, accounts)
            and (not self.groups or _admits(self.groups, groups()))
        )


def parse_reservation(text: str) -> Reservation:
    """Reads one record of `scontrol show reservation`."""
    record = parse_record(text)
    flags = frozenset(names(record.get("Flags", "")))
    # Maintenance on some of a node's cores can stop all of its jobs.
    parts = [] if "MAINT" in flags else re.findall(r" NodeName=(\S+) CoreIDs=(\d\S*)", text)
    return Reservation(
        name=record["ReservationName"],
        start=int(record["StartTime"]),
        end=int(record["EndTime"]),
        flags=flags,
        nodes=hosts(record.get("Nodes", "")),
        cores={node: set(numbers(ids)) for node, ids in parts},
        gpus=tres_gpus(record.get("TRES", "")),
        users=names(record.get("Users", "")),
        groups=names(record.get("Groups", "")),
        accounts=names(record.get("Accounts", "")),
    )


def _recurs_at(flag: str, start: int) -> bool:
    on_weekend = time.localtime(start).tm_wday >= 5
    return {"WEEKDAY": not on_weekend, "WEEKEND": on_weekend}.get(flag, True)


def _admits(listed: list[str], ours: Collection[str]) -> bool:
    if listed and listed[0].startswith("-"):
        return not any(f"-{name}" in listed for name in ours)
    return not listed or any(name in listed for name in ours)
