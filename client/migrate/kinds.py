"""The caps and sizes of one partition, with pyglidein's defaults written out."""

from typing import Any, get_args

from glideway.client.migrate.dialects import Dialect
from glideway.client.migrate.source import Section
from glideway.common.messages.glideins import Priority

Table = dict[str, Any]
_LARGEST = {"cpus": 12, "memory": 24000, "disk": 100000, "gpus": 8}


def limits(partition: Section, dialect: Dialect) -> Table:
    kind: Table = {
        "queue": partition.text("partition") if dialect.scheduler == "slurm" else "",
        "max_total": partition.whole("max_total_jobs", 1000),
        "max_idle": partition.whole("max_idle_jobs", 1000),
        "max_per_cycle": partition.whole("limit_per_submit", 50),
        "walltime": f"{partition.whole('walltime_hrs', 20)}h",
    }
    kind |= {key: True for key in ("cpu_only", "gpu_only") if partition.flag(key)}
    fixed = partition.flag("whole_node")
    kind |= _fixed_size(partition) if fixed else _sized_to_demand(partition, dialect)
    if dialect.has_memory_per_core:
        _note_memory_per_core(partition, kind)
    for name in _LARGEST:
        if f"min_{name}_per_job" in partition:
            kind[f"min_{name}"] = partition.whole(f"min_{name}_per_job")
    return kind | {"priorities": _priorities(partition), "arrays": partition.flag("group_jobs")}


def _fixed_size(partition: Section) -> Table:
    size = {name: partition.whole(f"whole_node_{name}") for name in ("cpus", "memory", "disk")}
    if gpus := partition.whole("whole_node_gpus", 0):
        size["gpus"] = gpus
    elif partition.flag("gpu_only"):
        size["gpus"] = 1
        partition.note("whole_node_gpus", "`gpu_only` needs a number; check `gpus = 1`", todo=True)
    return size


def _sized_to_demand(partition: Section, dialect: Dialect) -> Table:
    size: Table = {
        f"max_{name}": partition.whole(f"max_{name}_per_job", default)
        for name, default in _LARGEST.items()
    }
    if dialect.has_memory_per_core:
        size["memory_per_core"] = partition.whole("mem_per_core", 2000)
    submit = partition.source["SubmitFile"]
    margin = round(dialect.memory_margin * submit.number("mem_safety_scale", 1), 6)
    if margin < 1:
        submit.note("mem_safety_scale", "a glidein never gets less than its job asks for")
    return size | {"memory_margin": max(1.0, margin)}


def _note_memory_per_core(partition: Section, kind: Table) -> None:
    """Where our request is not pyglidein's, since that asked for less than its glidein offered."""
    key = "mem_per_core"
    if "memory" in kind:
        if key in partition and partition.whole(key) < kind["memory"]:
            partition.note(
                key, "no longer cuts the request; a fixed size asks for all its `memory`"
            )
        return
    per_core = kind["memory_per_core"]
    if kind["max_memory"] <= per_core:
        return
    partition.note(key, "pmem stays per core; any other request is now for the whole glidein")
    if kind["max_gpus"] and "cpu_only" not in kind:
        partition.note(key, "a GPU job that needs more now gets more cores, not less memory")
    if kind["max_memory"] > per_core * kind["max_cpus"]:
        partition.note(key, "cores added for memory now count against `max_cpus`; raise it to suit")


def _priorities(partition: Section) -> list[str]:
    key = "prioritize_jobs"
    given = partition.value(key, ["gpus", "memory"])
    if not isinstance(given, list | tuple) or not all(isinstance(name, str) for name in given):
        raise partition.refuse(key, 'must be a list, as in ["memory", "disk"]')
    names = [f"{name}s" if name.lstrip("-") in ("gpu", "cpu") else name for name in given]
    known = [name for name in names if name in get_args(Priority)]
    if names != list(given):
        partition.note(key, '"gpu" and "cpu" matched nothing; as "gpus" and "cpus" they now count')
    if known != names:
        partition.note(key, "names other than cpus, memory, disk and gpus are left out")
    return list(dict.fromkeys(known))
