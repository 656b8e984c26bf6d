"""Asks Slurm for all of a reading that is not the queue: nodes, partitions and their rules."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from glideway.client.schedulers.command import CommandScheduler
from glideway.client.schedulers.parsing import noting, parsing
from glideway.client.schedulers.slurm.cluster import accounting
from glideway.client.schedulers.slurm.cluster.nodes import SlurmNode, parse_node, to_nodes
from glideway.client.schedulers.slurm.cluster.partitions import (
    Partition,
    Submitter,
    offer,
    parse_partition,
)
from glideway.client.schedulers.slurm.cluster.reservations import Reservation, parse_reservation
from glideway.client.schedulers.slurm.cluster.rules import Rules
from glideway.client.schedulers.slurm.controller import Controller
from glideway.client.schedulers.slurm.options import kind_options
from glideway.client.schedulers.slurm.parse import Occupancy
from glideway.client.schedulers.slurm.records import names, parse_each, split_records
from glideway.client.snapshot import Snapshot
from glideway.common.errors import SchedulerError

T = TypeVar("T")
reading = partial(parsing, "Slurm 20.11 or later")


@dataclass
class ClusterReader:
    """Completes one snapshot. Whatever cannot be read costs a note."""

    slurm: CommandScheduler
    controller: Controller
    snapshot: Snapshot

    def read(self, running: Occupancy) -> Rules | None:
        """Sets the snapshot's nodes, partitions and limits. Returns the rules behind the limits."""
        snapshot = self.snapshot
        listed: list[SlurmNode] = []
        with noting(snapshot.notes, "capacity is unknown"):
            listed = self._show_some("node", parse_node)
        rules = None
        with noting(snapshot.notes, "capacity and limits are unknown"):
            partitions = self._partitions(listed)
            rules = Rules(self.controller, partitions, self._accounting(), self._reservations())
        if not rules:
            return None
        snapshot.partitions = {name: each.state == "UP" for name, each in partitions.items()}
        snapshot.limits = {name: rules.for_any_job(each) for name, each in partitions.items()}
        snapshot.default_partition = rules.default_partition
        snapshot.alternates = rules.alternates
        if listed := [node for node in listed if node.partitions]:
            reservations = (rules.reservations or {}).values()
            uid, now = self.slurm.account.uid, self.controller.time
            ours = self._ours(rules)
            snapshot.nodes = to_nodes(listed, reservations, ours, running.reserved, uid, now)
            for node, record in zip(snapshot.nodes, listed, strict=True):
                present = running.partitions.get(node.name, set()) & partitions.keys()
                beside = [partitions[name] for name in present]
                node.offers = {
                    name: offer(partitions[name], record, node.unused, beside)
                    for name in node.partitions
                    if name in partitions and not snapshot.limits[name].denied
                }
        return rules

    def _partitions(self, nodes: list[SlurmNode]) -> dict[str, Partition]:
        nodes_in = defaultdict(list)
        for node in nodes:
            for name in node.partitions:
                nodes_in[name].append(node)
        us = Submitter(self.slurm.account.uid, self.slurm.groups, self._host)
        parse = partial(parse_partition, controller=self.controller, nodes_in=nodes_in, us=us)
        notes_before = len(self.snapshot.notes)
        partitions = self._show_some("partition", parse)
        none_left_out = len(self.snapshot.notes) == notes_before
        self.snapshot.lists_all_partitions = none_left_out and not self.controller.rewrites_jobs
        return {partition.name: partition for partition in partitions}

    def _reservations(self) -> dict[str, Reservation] | None:
        with noting(self.snapshot.notes, "coming maintenance is unknown"):
            if self.controller.hides("reservations"):
                raise SchedulerError("Slurm hides it from this account (PrivateData=reservations)")
            return {each.name: each for each in self._show("reservation", parse_reservation)}
        return None

    def _ours(self, rules: Rules) -> set[str]:
        """Returns the reservations that our jobs run in: a kind names them, or they attract."""
        ours = set()
        if glideins := self.slurm.settings.glideins:
            for kind in glideins.partitions.values():
                ours.update(names(kind_options(kind, "").reservation))
        associations = rules.accounting.associations if rules.accounting else []
        accounts = [name for a in associations if a.is_default for name in a.lineage or [a.account]]
        for each in (rules.reservations or {}).values():
            with noting(self.snapshot.notes, "a reservation counts as that of others"):
                active = each.is_active(self.controller.time)
                if active and each.attracts(self.slurm.account.name, self.slurm.groups, accounts):
                    ours.add(each.name)
        return ours

    def _accounting(self) -> accounting.AccountLimits | None:
        if self.controller.has("AccountingStorageEnforce", "associations"):
            with noting(self.snapshot.notes, "the limits of accounts and QOS are unknown"):
                found = self.slurm.rarely("accounting", self._read_accounting)
                if not found.associations:
                    raise SchedulerError("sacctmgr shows no association for this account")
                return found
        return None

    def _read_accounting(self) -> accounting.AccountLimits:
        show = partial(self.slurm.run, "sacctmgr", "--noheader", "--parsable2", "show")
        release, cluster = self.controller.release, self.controller.settings.get("ClusterName", "")
        ours = ("withassoc", "where", f"name={self.slurm.account.name}", f"cluster={cluster}")
        with reading("sacctmgr"):
            user = show(
                "user", *ours, f"format={','.join(accounting.association_columns(release))}"
            )
            qos = show("qos", f"format={','.join(accounting.QOS_COLUMNS)}")
            return accounting.AccountLimits(
                accounting.parse_associations(user, release), accounting.parse_qos(qos)
            )

    def _host(self) -> str:
        return self.slurm.ask_host("uname", "-n").strip().partition(".")[0]

    def _show_some(self, entity: str, parse: Callable[[str], T]) -> list[T]:
        if not (found := self._show(entity, parse)):
            raise SchedulerError(
                f"scontrol shows no {entity}s to this account; see Slurm's PrivateData"
            )
        return found

    def _show(self, entity: str, parse: Callable[[str], T]) -> list[T]:
        options = ("--all", "--local", "--details", "--oneliner")
        output = self.slurm.run("scontrol", *options, "show", entity)
        with reading("scontrol"):
            texts = split_records(output, f"{entity.title()}Name")
        return parse_each(texts, parse, entity, self.snapshot.notes)
