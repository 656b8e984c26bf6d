"""Reads our associations and the QOS from sacctmgr. Bad text raises ValueError."""

from collections.abc import Iterator
from typing import NamedTuple

from glideway.client.schedulers.slurm.amounts import (
    parse_time_limit,
    tres_cpus,
    tres_gpus,
    tres_memory_mb,
)
from glideway.client.schedulers.slurm.records import names
from glideway.client.snapshot import Limit

_MAXIMA = ("MaxTRES", "MaxTRESPerNode", "MaxTRESPerUser", "MaxTRESPerAccount", "GrpTRES")
QOS_COLUMNS = ("Name", "Flags", "MaxWall", "MinTRES", *_MAXIMA)
_ASSOCIATION_COLUMNS = (
    *("DefaultAccount", "Account", "Partition", "QOS", "DefaultQOS"),
    *("MaxWall", "MaxTRES", "MaxTRESPerNode", "GrpTRES"),
)

# By Slurm's name for a limit, and the field of `Limits` that it bounds.
Bounds = dict[tuple[str, str], Limit]


class Qos(NamedTuple):
    """A quality of service."""

    flags: frozenset[str]
    bounds: Bounds


NO_QOS = Qos(frozenset(), {})


class Association(NamedTuple):
    """Our user's membership in one of Slurm's accounts."""

    account: str
    lineage: list[str] | None  # the account and those above it; None if they are unknown
    partition: str  # empty if it is for all partitions
    is_default: bool
    qos: list[str]  # those that its jobs may have
    default_qos: str
    bounds: Bounds


class AccountLimits(NamedTuple):
    """What the accounting database holds for our user."""

    associations: list[Association]
    qos: dict[str, Qos]


def association_columns(release: tuple[int, ...]) -> list[str]:
    """Returns the columns to ask of `sacctmgr show user withassoc` in this release."""
    return [*_ASSOCIATION_COLUMNS, *(["Lineage"] if release >= (23, 11) else [])]


def parse_qos(output: str) -> dict[str, Qos]:
    """Reads the values of QOS_COLUMNS."""
    return {
        row["Name"]: Qos(frozenset(names(row["Flags"])), _bounds(row, "the QOS's"))
        for row in _rows(output, list(QOS_COLUMNS))
    }


def parse_associations(output: str, release: tuple[int, ...]) -> list[Association]:
    """Reads the values of `association_columns`."""
    return [
        Association(
            account=row["Account"],
            lineage=_lineage(row, release),
            partition=row["Partition"],
            is_default=row["Account"] == row["DefaultAccount"],
            qos=(qos := names(row["QOS"])),
            default_qos=row["DefaultQOS"] or (qos[0] if len(qos) == 1 else "normal"),
            bounds=_bounds(row, "the association's"),
        )
        for row in _rows(output, association_columns(release))
        if row["Account"]
    ]


def _rows(output: str, columns: list[str]) -> Iterator[dict[str, str]]:
    *lines, rest = output.split("\n")
    if rest:
        raise ValueError("the output is cut off")
    return (dict(zip(columns, line.split("|"), strict=True)) for line in lines)


def _lineage(row: dict[str, str], release: tuple[int, ...]) -> list[str] | None:
    if "Lineage" in row:  # "/physics/icecube/0-user/"
        return ["root", *filter(None, row["Lineage"].partition("/0-")[0].split("/"))]
    return [row["Account"]] if release < (23, 2) else None  # parents count since 23.02


def _bounds(row: dict[str, str], whose: str) -> Bounds:
    amounts = {("MaxWall", "max_walltime"): parse_time_limit(row["MaxWall"])}
    least = row.get("MinTRES", "")
    amounts["MinTRES", "min_cpus"] = tres_cpus(least)
    amounts["MinTRES", "min_gpus"] = tres_gpus(least)
    amounts = {key: amount for key, amount in amounts.items() if amount}
    # A limit on all of our jobs together also bounds each. It may be 0, as for GPUs.
    for column in _MAXIMA:
        entries = {entry.partition("=")[0]: entry for entry in names(row.get(column, ""))}
        for resource, field, read in (
            ("cpu", "max_cpus", tres_cpus),
            ("mem", "max_memory_mb", tres_memory_mb),
            ("gres/gpu", "max_gpus", tres_gpus),
        ):
            if resource in entries:
                amounts[column, field] = read(entries[resource])
    return {key: Limit(amount, f"{whose} {key[0]}") for key, amount in amounts.items()}
