"""Launches for the tests of every adapter."""

import secrets

from glideway.client.glidein_settings import Kind
from glideway.client.schedulers.launch import Launch
from glideway.client.snapshot import State
from glideway.common.messages.glideins import Shape

ODD_NAME = "a b %j 100% $(Cluster) $HOME 'c' \"d\" #e"


def launch(log_dir, body="sleep 600", count=1, queue="main", shape=None, inputs=(), **kind):
    tag = f"glideway.site.kind.{secrets.token_hex(4)}"
    shape = shape or Shape(1, 100, 10, 0, 600)
    return Launch(tag, Kind(**kind), queue, shape, count, body, log_dir, inputs)


def queued(scheduler, launch, state=None):
    jobs = [job for job in scheduler.read(None).jobs if job.label == launch.tag]
    return [job for job in jobs if job.state is not State.ENDED and state in (None, job.state)]


def logs(launch):
    return [file.read_text() for file in launch.log_dir.glob(f"{launch.tag}.*.log")]
