"""Input for both versions, written in the release's formats."""

import time

from tests.compatibility.pool import SITE

SHAPE = {"cpus": 2, "memory_mb": 4000, "disk_mb": 9000, "gpus": 1, "walltime": 3600, "os": "el9"}
RESOURCES = {"cpus": 6, "memory_mb": 24_000, "gpus": 3}
SPREAD = {"avg": 5, "min": 1, "median": 4, "p95": 8, "p99": 9, "max": 10}
SUPPLY = {
    "ledger": "one",
    "serial": 1,
    "interval": 600,
    "room": {"glideins": 10, "cpus": 100, "gpus": 10},
    "offers": [{"kind": "gpu", "sizing": {"smallest": {}, "largest": SHAPE}, "room": 5}],
    "cohorts": [{"kind": "gpu", "shape": {}, "waiting": [[30, 2]], "allowed": 0}],
}

GXADMIN_QUEUE = "destination_id,state,destination_count\ncondor,running,12\ncondor,queued,7\n"
WORKLOAD_LOG = "; MaxProcs: 16\n" + "".join(
    f"{n} {n * 7200} {n % 7 * 60} 100 4 -1 -1 4 600 -1 1 1 1 -1 -1 -1 -1 -1\n" for n in range(1, 40)
)
PYGLIDEIN_SITE_FILE = """
[Glidein]
address = http://127.0.0.1:11001/jsonrpc
site = cedar
[Cluster]
scheduler = slurm
submit_command = sbatch
max_total_jobs = 10
limit_per_submit = 5
walltime_hrs = 12
mem_per_core = 2000
"""


def full_report():
    """Returns a report that sets every field of the release's, apart from `error`."""
    now = time.time()
    queue = {
        "submitted": 5,
        "submitted_total": 90,
        "running": 3,
        "idle": 25,
        "held": 2,
        "min_idle_time": 4,
        "avg_idle_time": 9.5,
        "max_idle_time": 12,
        "requested": {"running": RESOURCES, "idle": RESOURCES},
    }
    ages = {"min_age": 4, "median_age": 9, "max_age": 12}
    section = {
        "jobs": queue,
        "glideins": queue | {"useful_share": 0.75},
        "capacity": {name: {"total": 2 * n, "free": n} for name, n in RESOURCES.items()},
        "largest_nodes": [RESOURCES],
        "closed": False,
        "waiting": [{"max_cpus": 2, "gpu": True, "count": 25, "walltime": 600, **ages}],
        "ending": [0, 2, 4],
    }
    amounts = {"cpus": 8, "memory_mb": 16_000, "disk_mb": 50_000}
    group = {
        "claimed": 3,
        "unclaimed": 1,
        "closed": 1,
        "idle": 25,
        "running": 3,
        "held": 2,
        "available": amounts,
        "reserved": amounts,
        "used": amounts,
        "queue_time": 9,
        "run_time": 60,
    }
    sample = [int(now) // 30 * 30, 30, 1.5, 2000, 100, 200, 0.5, 1000]
    trace = {"cluster": "main", "id": "42", "node": "n1", "requested": RESOURCES}
    decision = {"kind": "gpu", "shape": SHAPE, "limit": "back-off, paused: a glidein died early"}
    return {
        "id": "first",
        "time": now,
        "interval": 600,
        "lifetime": 3600,
        "read_seconds": 0.2,
        "scheduler": "slurm",
        "client_version": "0.1.0",
        "notes": ["a note"],
        "total": section,
        "partitions": {"main": section, "odd name.1": section},
        "supply": SUPPLY,
        "decisions": [decision | {"granted": 2, "start": 1, "cancel": 1}],
        "failures": [{"time": now, "kind": "gpu", "shape": SHAPE, "cause": "it died early"}],
        "starts": [["main", 2, 1, 600, 30, 5, 1]],
        "finished": [{"wait": 5, "run": 60, "tool": "bwa", "partition": "main"}],
        "watched": [trace | {"samples": [sample], "collected": now}],
        "usage": {"time": now, "groups": {"main": group}},
    }


def calls():
    """Returns a call of each RPC method, in order, with the role that makes it."""
    job = {"id": 1, "destination": SITE, "tool": "bwa", "queue_time": 5, "run_time": 60}
    row = {"destination": "condor", "tool": "bwa", "count": 9}
    row |= {"queue_time": SPREAD, "run_time": SPREAD}
    metrics = ["glideins_launched", "glideins_running", "glideins_idle"]
    metrics += ["min_idle_time", "avg_idle_time", "max_idle_time"]
    query = {"tool_id": "bwa", "cpus": 1, "memory_mb": 1000}
    later = time.time() + 30 * 86400
    return {
        "hello": ("site", {"site": SITE, "protocol": 1}),
        "set_demand": ("admin", {"needs": [{"shape": SHAPE, "count": 100, "age": 60}]}),
        "report": ("site", {"site": SITE, "report": full_report(), "clock_offset": 0}),
        "allocation": ("site", {"site": SITE, "supply": SUPPLY, "dry_run": True}),
        "get_state": (None, {}),
        "undrain": ("admin", {"site": SITE}),
        "drain": ("admin", {"site": SITE, "start": later, "end": later + 60, "reason": "roof"}),
        "monitoring": (None, {"uuid": "aachen", "metrics": {m: {"main": 3} for m in metrics}}),
        "add_jobs": ("admin", {"jobs": [job | {"dataset_bytes": 1000}]}),
        "import_times": ("admin", {"id": "one", "offset": 0, "total": 1, "rows": [row]}),
        "import_queue": ("admin", {"rows": [{"destination": "condor", "queued": 7}]}),
        "demand": ("admin", {}),
        "status": ("admin", {}),
        "history": ("admin", {"site": SITE, "since": 0, "limit": 10}),
        "stats": ("admin", {}),
        "rank": ("admin", {"job": query, "candidates": [SITE, "nowhere"], "dry_run": True}),
        "promote": ("admin", {}),
        "forget": ("admin", {"site": "retired"}),
    }
