"""Combines partitions, associations, QOS and reservations into the limits that a job meets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from glideway.client.schedulers.slurm.cluster.accounting import (
    NO_QOS,
    AccountLimits,
    Association,
    Qos,
)
from glideway.client.schedulers.slurm.cluster.partitions import Partition
from glideway.client.schedulers.slurm.cluster.reservations import Reservation
from glideway.client.schedulers.slurm.controller import Controller
from glideway.client.schedulers.slurm.options import Options
from glideway.client.schedulers.slurm.records import names
from glideway.client.snapshot import Limit, Limits

_BOUNDS = ("max_walltime", "max_cpus", "max_memory_mb", "max_gpus", "min_cpus", "min_gpus")


@dataclass(frozen=True)
class Rules:
    """All that decides what Slurm allows our account, as of one reading."""

    controller: Controller
    partitions: dict[str, Partition]
    accounting: AccountLimits | None  # None if Slurm enforces none, or if it is unknown
    reservations: dict[str, Reservation] | None  # None if they are unknown

    @property
    def default_partition(self) -> str:
        """Where a job goes that names no partition, or "" if that is not sure."""
        return "" if self.controller.rewrites_jobs or not self._default else self._default.name

    @property
    def _default(self) -> Partition | None:
        return next((p for p in self.partitions.values() if p.record.get("Default") == "YES"), None)

    @property
    def alternates(self) -> dict[str, str]:
        """By partition, the other one that takes the jobs which are submitted to it."""
        takers = {name: self._redirected(each).name for name, each in self.partitions.items()}
        return {name: taker for name, taker in takers.items() if taker != name}

    def for_any_job(self, partition: Partition) -> Limits:
        """Returns the limits on a job that names whichever of our accounts and QOS suits it."""
        return _loosest(list(self._choices(partition, Options(), glidein=False)))

    def for_glidein(self, options: Options) -> Limits:
        """Returns the limits on a job of one node that is submitted with these options."""
        wanted = names(options.partition or self.default_partition)
        known = [self._redirected(self.partitions[n]) for n in wanted if n in self.partitions]
        choices = [c for each in known for c in self._choices(each, options, glidein=True)]
        limits = _loosest(choices) if choices else Limits()
        if not known and self._default:  # a plugin may pick any, so this only guesses what it holds
            known = [self._default]
            limits = replace(self._default.limits, denied="", **dict.fromkeys(_BOUNDS))
        if options.one_thread and known:
            limits = replace(limits, cpu_factor=max(each.cpus_per_core for each in known))
        if options.time_min:
            limits = replace(limits, max_walltime=None)
        limits = replace(limits, whole_nodes=limits.whole_nodes or options.exclusive)
        return self._in_reservation(limits, names(options.reservation))

    def _redirected(self, partition: Partition) -> Partition:
        """Returns the partition that takes a job which is submitted to this one."""
        taker = partition
        for _ in self.partitions:  # alternates may form a chain, or a circle
            if taker.state not in ("DRAIN", "INACTIVE"):
                return taker
            taker = self.partitions.get(taker.record.get("Alternate", ""), taker)
        return partition

    def _choices(self, partition: Partition, options: Options, glidein: bool) -> Iterator[Limits]:
        """Yields the limits under each account and QOS that the job may have, at least once."""
        limits = partition.limits
        if partition.record.get("ReqResv") == "YES" and not options.reservation:
            limits = _deny(limits, "the partition takes only jobs with a reservation (ReqResv)")
        if not self.accounting:
            yield _for_one_node(limits, partition, NO_QOS) if glidein else limits
            return
        by_default = glidein and not self.controller.rewrites_jobs
        associations = _associations(self.accounting, partition, options.account, by_default)
        if not associations:
            yield _deny(limits, "this account has no association for the partition")
        for association in associations:
            usual = [association.default_qos] if by_default else association.qos
            for name in names(options.qos) or usual or [association.default_qos]:
                qos = self.accounting.qos.get(name, NO_QOS)
                met = _deny(limits, self._denial(partition, association, name))
                met = _for_one_node(met, partition, qos) if glidein else met
                partition_qos = self.accounting.qos.get(partition.record.get("QoS", ""), NO_QOS)
                yield self._bounded(met, association, qos, partition_qos)

    def _denial(self, partition: Partition, association: Association, qos: str) -> str:
        lineage = set(association.lineage or [association.account])
        allowed, allowed_qos = partition.lists("AllowAccounts"), partition.lists("AllowQos")
        if allowed and association.lineage and lineage.isdisjoint(allowed):
            return "the partition's AllowAccounts leaves this account out"
        if lineage.intersection(partition.lists("DenyAccounts")):
            return "the partition's DenyAccounts bars this account"
        if allowed_qos and qos not in allowed_qos:
            return "the partition's AllowQos leaves this account's QOS out"
        if qos in partition.lists("DenyQos"):
            return "the partition's DenyQos bars this account's QOS"
        if self.controller.has("AccountingStorageEnforce", "qos") and qos not in association.qos:
            return "this account may not use that QOS"
        return ""

    def _bounded(
        self, limits: Limits, association: Association, qos: Qos, partition_qos: Qos
    ) -> Limits:
        """Adds the accounting limits. For each, the first source that sets it wins."""
        if "PartitionTimeLimit" in qos.flags:
            limits = replace(limits, max_walltime=None)
        if not self.controller.has("AccountingStorageEnforce", "limits"):
            return limits
        first, second = (qos, partition_qos) if "OverPartQOS" in qos.flags else (partition_qos, qos)
        for (_, field), limit in (association.bounds | second.bounds | first.bounds).items():
            limits = _tighten(limits, field, limit)
        return limits

    def _in_reservation(self, limits: Limits, wanted: list[str]) -> Limits:
        if not wanted or self.reservations is None:
            return limits
        if self.reservations.keys().isdisjoint(wanted):
            return _deny(limits, "the reservation that it names does not exist")
        return limits  # its end is no limit: Slurm starts a job that would outlast it


def _associations(
    accounting: AccountLimits, partition: Partition, account: str, by_default: bool
) -> list[Association]:
    """Returns those that a job may get. An account's one for this partition goes first."""
    chosen = {}
    for each in sorted(accounting.associations, key=lambda each: each.partition):
        asked_for = each.account == account if account else each.is_default or not by_default
        if asked_for and each.partition in ("", partition.name.lower()):
            chosen[each.account] = each
    return list(chosen.values())


def _for_one_node(limits: Limits, partition: Partition, qos: Qos) -> Limits:
    fewest = partition.record.get("MinNodes", "0")
    if fewest in ("0", "1") or "PartitionMinNodes" in qos.flags:
        return limits
    return _deny(limits, f"the partition's MinNodes is {fewest}, and a glidein has one node")


def _deny(limits: Limits, reason: str) -> Limits:
    return replace(limits, denied=limits.denied or reason)


def _slack(field: str, limit: Limit | None) -> float:
    """Returns a number that is greater for a limit that allows more."""
    if limit is None:
        return float("inf")
    return limit.amount if field.startswith("max") else -limit.amount


def _tighten(limits: Limits, field: str, limit: Limit) -> Limits:
    tighter = _slack(field, limit) < _slack(field, getattr(limits, field))
    return replace(limits, **{field: limit}) if tighter else limits


def _loosest(choices: Sequence[Limits]) -> Limits:
    """Returns limits that allow what any choice allows, and hold as much as any would."""
    if not (allowed := [each for each in choices if not each.denied]):
        return choices[0]
    bounds: dict[str, Any] = {
        field: max((getattr(each, field) for each in allowed), key=lambda x: _slack(field, x))
        for field in _BOUNDS
    }
    return Limits(
        **bounds,
        cpu_step=max(each.cpu_step for each in allowed),
        memory_per_cpu_mb=min(filter(None, (e.memory_per_cpu_mb for e in allowed)), default=0),
        whole_nodes=any(each.whole_nodes for each in allowed),
    )
