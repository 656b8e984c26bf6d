"""A scheduler plugin as it was written for the first release. Do not update it.

Its queue is the folder `queue` beside the state folder. Each file is a job that waits for ever.
"""

import os
import time

from glideway.client.glideins.launch import Launch
from glideway.client.schedulers.base import Scheduler
from glideway.client.snapshot import Job, Node, Snapshot, State
from glideway.common.errors import RejectedError, SchedulerError
from glideway.common.messages import Resources
from glideway.common.runner import CommandError


class Folder(Scheduler):
    commands = ("ls", "tee", "rm")
    has_arrays = False

    def __init__(self, settings, runner):
        super().__init__(settings, runner)
        self.queue = settings.state_dir.with_name("queue")

    @classmethod
    def installed(cls):
        return False

    def read(self, ended_since):
        try:
            names = self.runner.run(["ls", str(self.queue)], env={"TZ": "UTC"}).split()
        except CommandError as error:
            raise SchedulerError(f"the folder is unreadable (exit code {error.code})") from None
        size = Resources(8, 16_000, 0)
        node = Node(name="n1", partitions=("main",), total=size, unused=size, usable=True)
        return Snapshot(time=time.time(), jobs=[self._job(name) for name in names], nodes=[node])

    def _job(self, name):
        queued = (self.queue / name).stat()
        return Job(
            id=name,
            state=State.IDLE,
            partitions=("main",),
            submitted_at=queued.st_mtime,
            eligible_at=queued.st_mtime,
            own=queued.st_uid == self.account.uid,
            label=name.partition("@")[0],
        )

    def render(self, launch: Launch):
        lines = launch.directives(["#FOLDER cpus={cpus} memory={memory_mb}", "#FOLDER gpus={gpus}"])
        lines.append(f"#FOLDER queue={launch.queue} count={launch.count} os={launch.shape.os}")
        lines.append(f"#FOLDER log={launch.log_dir.name} {' '.join(launch.kind.submit_arguments)}")
        return "\n".join(["#!/bin/bash", *lines, launch.body])

    def submit(self, launch: Launch):
        name = f"{launch.tag}@{os.urandom(4).hex()}"
        try:
            self.runner.run(["tee", str(self.queue / name)], stdin=self.render(launch))
        except CommandError as error:
            raise RejectedError(f"the folder refuses jobs: {error.stderr}") from None
        return name

    def cancel_pending(self, jobs):
        self.remove(jobs)

    def remove(self, jobs):
        self.runner.run(["rm", "-f", *(str(self.queue / job.id) for job in jobs)])
