"""Slurm's commands, printing whatever fields a test gives them."""

import os
from collections import defaultdict

from glideway.client.schedulers.slurm.adapter import Slurm
from glideway.client.settings import ClientSettings
from glideway.common.runner import Runner
from tests.client.schedulers.standins import slurm as standin

NOW = 1_800_000_000  # a Friday, 08:00 UTC
CONFIG = standin.CONFIG.format(now=NOW)
JOB = {
    "UserID": os.getuid() + 1,
    "State": "PENDING",
    "Reason": "Priority",
    "PriorityLong": 100,
    "Partition": "main",
    "SubmitTime": NOW - 36000,
    "EligibleTime": NOW - 300,
    "NumCPUs": 1,
}
NODE = {
    "NodeName": "n1",
    "CoresPerSocket": 32,
    "CPUAlloc": 8,
    "CPUTot": 32,
    "RealMemory": 1000,
    "AllocMem": 0,
    "Sockets": 1,
    "State": "MIXED",
    "Partitions": "main",
}
RESERVATION = {"ReservationName": "r", "StartTime": NOW - 60, "EndTime": NOW + 3540, "Nodes": "n1"}


class Answers(Runner):
    """Prints fields as given, also those that the model has not. `tamper` may spoil an answer.

    `texts` holds the output of other commands, by a word of theirs.
    """

    def __init__(
        self,
        jobs=(),
        nodes=({},),
        partitions=({},),
        reservations=(),
        config=CONFIG,
        texts=None,
        tamper=lambda command, text: text,
    ):
        super().__init__(1)
        self.jobs = [{"JobID": number, **JOB, **job} for number, job in enumerate(jobs, 1)]
        self.texts = {
            "config": config,
            "node": standin.records("node", [NODE | each for each in nodes]),
            "partition": standin.records("partition", [standin.PARTITION | p for p in partitions]),
            "reservation": standin.records("reservation", [RESERVATION | r for r in reservations]),
            **(texts or {}),
        }
        self.tamper, self.calls = tamper, []

    def run(self, command, **_):
        self.calls.append(command)
        if command[0] != "squeue":
            return self.tamper(command, next(self.texts[w] for w in command if w in self.texts))
        rows = [defaultdict(lambda: "N/A", row) for row in self.jobs]
        return self.tamper(command, standin.table(command[-1].removeprefix("--Format="), rows))

    def read(self, ended_since=None, **settings):
        return Slurm(ClientSettings(**settings), self).read(ended_since)
