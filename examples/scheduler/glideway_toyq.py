"""A Glideway scheduler for toyq, the toy batch system in tests/toyq.py."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from glideway.client.glideins.launch import Launch
from glideway.client.schedulers.command import CommandScheduler, QueuedTask
from glideway.client.snapshot import Job, Node, Snapshot, State
from glideway.common.checks import Advice
from glideway.common.config.loader import between
from glideway.common.config.units import Seconds
from glideway.common.errors import RejectedError, SchedulerError
from glideway.common.messages import Resources

STATES = {"waiting": State.IDLE, "held": State.HELD, "running": State.RUNNING, "ended": State.ENDED}


@dataclass(frozen=True)
class ToyqSettings:
    """The table [toyq] of a site's settings."""

    nice: Annotated[int, between(0, 19)] = 10  # the glideins' niceness
    max_silence: Seconds = 60  # how long `toyq serve` may be silent before `doctor` warns


class Toyq(CommandScheduler):
    """Reads toyq's queue, and runs glideins in it."""

    settings_class = ToyqSettings
    options: ToyqSettings
    commands = ("toyq",)
    vocabulary = """toyq list time served node cpus memory free_cpus free_memory jobs id name user
        state waiting held running ended walltime submitted started exit_code"""

    has_arrays = False
    size_directives = ("#TOYQ --cpus={cpus} --memory={memory_mb} --walltime={walltime_seconds}",)
    refusal_pattern = re.compile(r"^toyq: refused")
    gone_pattern = re.compile(r"^toyq: job \d+ is not in the queue")
    hold_command = ("toyq", "hold")
    release_command = ("toyq", "release")
    delete_command = ("toyq", "delete")

    def read(self, ended_since: float | None) -> Snapshot:
        listing = self._list()
        size = listing["node"]
        total = Resources(size["cpus"], size["memory"])
        unused = Resources(size["free_cpus"], size["free_memory"])
        node = Node(
            name=size["name"], partitions=("main",), total=total, unused=unused, usable=True
        )
        jobs = [self._job(row) for row in listing["jobs"]]
        return Snapshot(time=listing["time"], jobs=jobs, nodes=[node])

    def doctor_check(self) -> str:
        listing = self._list()
        if listing["time"] - listing["served"] > self.options.max_silence:
            raise Advice("toyq is not starting jobs; run `toyq serve`")
        return f"toyq is starting jobs; glideins run at niceness {self.options.nice}"

    def submit_command(self, launch: Launch) -> list[str]:
        if launch.shape.gpus:
            raise RejectedError("toyq has no GPUs; remove them from this kind of glidein")
        return [
            *("toyq", "submit", f"--name={launch.tag}", f"--queue={launch.queue or 'main'}"),
            f"--output={launch.log_dir / launch.tag}.%j.log",
            f"--nice={self.options.nice}",
            *launch.kind.submit_arguments,
        ]

    def list_tasks(self, jobs: Sequence[Job]) -> list[QueuedTask]:
        return [
            QueuedTask(job.id, job.label, job.state != State.RUNNING, job.state == State.HELD)
            for job in self.read(None).jobs
            if job.own and job.state != State.ENDED
        ]

    def _list(self) -> Any:
        try:
            return json.loads(self.run("toyq", "list"))
        except ValueError:  # its text may quote a user's job
            raise SchedulerError("`toyq list` printed broken JSON; check any wrapper") from None

    def _job(self, row: dict[str, Any]) -> Job:
        own = row["user"] == self.account.name
        return Job(
            id=str(row["id"]),
            state=STATES.get(row["state"], State.UNKNOWN),
            partitions=("main",),
            cpus=row["cpus"],
            memory_mb=row["memory"],
            walltime=row["walltime"],
            submitted_at=row["submitted"],
            started_at=row["started"],
            ended_at=row["ended"],
            succeeded=row["exit_code"] == 0,
            tool_text=row["name"] if row["ended"] and self.settings.tool_attribute else "",
            own=own,
            label=row["name"] if own else "",
        )
