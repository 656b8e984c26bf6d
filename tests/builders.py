"""Small valid values, with only what a test cares about spelled out."""

import itertools
import time

import msgspec

from glideway.client.monitoring.metrics import summarize
from glideway.client.snapshot import Job, Node, Snapshot, State
from glideway.common.messages.report import Report, Resources

NOW = 1_800_000_000
_numbers = itertools.count(1)


def job(state="idle", partitions=("main",), **fields):
    fields = {"id": str(next(_numbers)), "submitted_at": NOW, **fields}
    return Job(state=State(state), partitions=tuple(partitions), **fields)


def node(total=(16, 32000, 0), unused=None, partitions=("main",), usable=True):
    return Node(
        name=f"node{next(_numbers)}",
        partitions=tuple(partitions),
        total=Resources(*total),
        unused=Resources(*(unused or total)),
        usable=usable,
    )


def snapshot(*jobs, **fields):
    return Snapshot(**{"time": NOW, "jobs": list(jobs), "nodes": [], **fields})


def report(idle=1, partitions=("main",), **fields):
    total, sections = summarize(snapshot(job(count=idle, partitions=partitions)), arrived=set())
    defaults = {"id": f"r{next(_numbers)}", "time": time.time(), "total": total}
    return Report(partitions=sections, **{**defaults, **fields})


def request(method, params=None, id=1):
    return {
        "jsonrpc": "2.0",
        "method": method,
        "params": msgspec.to_builtins(params or {}),
        "id": id,
    }
