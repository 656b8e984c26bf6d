"""Samples one job on one node until it ends there. It runs as the job's user."""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from glideway.client.jobwatch.drop import Outbox
from glideway.client.jobwatch.meter import Gpus, JobTotals, Meter, find_cgroup
from glideway.common.errors import ConfigError
from glideway.common.messages.jobwatch import Request, Sample, Trace

_POLL_SECONDS = 1.0  # how often to check that the job is still on this node


def run(drop_dir: Path, cluster: str, interval: int, lock_file: Path) -> None:
    """Writes a sample every `interval` seconds, and a last file that marks the job's end.

    It stops when the job leaves this node, on SIGTERM, or when `lock_file` is removed.
    """
    gpus = Gpus(os.environ)
    job = identify(os.environ, cluster, len(gpus.names))
    meter = Meter(job.id, find_cgroup(job.id, Path("/proc/self/cgroup").read_text()))
    outbox, stopped = Outbox(drop_dir), threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())

    def lasts_until(moment: float) -> bool:
        while not stopped.is_set() and lock_file.exists() and meter.job_is_here():
            if (left := moment - time.time()) <= 0:
                return True
            time.sleep(min(left, _POLL_SECONDS))
        return False

    before, began = meter.read(), time.monotonic()
    while lasts_until(tick := next_tick(time.time(), interval)):
        totals, now = meter.read(), time.monotonic()
        sample = to_sample(tick, now - began, before, totals, gpus.read())
        outbox.put(replace(job, samples=[sample]))
        before, began = totals, now
    outbox.put(replace(job, ended=True))
    with contextlib.suppress(OSError):
        lock_file.unlink()


def identify(environment: Mapping[str, str], cluster: str, visible_gpus: int) -> Trace:
    """The job's id, node and request, from Slurm's environment variables."""

    def number(name: str) -> int:
        text = environment.get(f"SLURM_{name}", "")
        return int(text) if text.isdecimal() and len(text) < 10 else 0

    cpus, gpus = number("CPUS_ON_NODE"), number("GPUS_ON_NODE") or visible_gpus
    memory = number("MEM_PER_NODE") or number("MEM_PER_CPU") * cpus or number("MEM_PER_GPU") * gpus
    node = environment.get("SLURMD_NODENAME") or socket.gethostname()
    job = Trace(cluster, environment.get("SLURM_JOB_ID", ""), node, Request(cpus, memory, gpus))
    try:
        return msgspec.convert(msgspec.to_builtins(job), Trace)
    except msgspec.ValidationError:
        problem = "this needs a job's SLURM_JOB_ID and a cluster's name"
        raise ConfigError(f"{problem}; let deploy/slurm/task-prolog.sh start it") from None


def next_tick(now: float, interval: int) -> int:
    """The time of the next sample: a multiple of `interval`, so that all nodes agree.

    It is at least half an interval away, which is long enough to measure a rate.
    """
    return int(now / interval + 1.5) * interval


def to_sample(
    tick: int,
    seconds: float,
    before: JobTotals,
    after: JobTotals,
    gpus: tuple[float | None, float | None],
) -> Sample:
    """Turns two totals that were read `seconds` apart into rates."""

    def rate(old: float | None, new: float | None) -> float | None:
        return None if new is None else round(max(0, new - (old or 0)) / seconds, 3)

    return Sample(
        tick,
        round(seconds, 3),
        rate(before.cpu_seconds, after.cpu_seconds) or 0,
        round(after.resident_bytes / 2**20, 1),
        rate(before.read_bytes, after.read_bytes),
        rate(before.written_bytes, after.written_bytes),
        *gpus,
    )
