"""What a kind's settings say of its workers' ClassAd.

The worker's HTCondor settings and the server's prediction of the worker are both made from this,
so the two cannot drift apart.
"""

import dataclasses
import hashlib
import json
import math
import platform

from glideway.client.classad_settings import Attributes, merge
from glideway.client.glidein_settings import GlideinSettings, Kind
from glideway.common.allocation.site_lists import SITE_LISTS
from glideway.common.allocation.sizing import usable_time
from glideway.common.messages.glideins import WorkerProfile

STATE = ("MY.GlidewayHealthy", "!MY.GlidewayRetiring", "time() < MY.GLIDEIN_ToRetire")
_ENDS_IN_TIME = "time() + (TARGET.MaxRuntime ?: 0) < MY.GlidewayRetireTime"
_SAME_OS = '(TARGET.RequestOS ?: "") == "" || TARGET.RequestOS == MY.GlidewayOS'
_GPU_JOB = "(TARGET.RequestGPUs ?: 0) > 0"

# The settings, of the site or of a kind, that change neither a worker nor where it runs.
_NOT_IN_THE_AD = {
    *("max_total", "max_idle", "max_per_cycle", "max_total_cpus", "max_total_gpus", "budget"),
    *("partitions", "other_pilots", "demand_file", "demand_max_age", "priorities", "arrays"),
    *("pool_token_file", "idle_exit", "join_timeout", "log_dir", "s3", "check_limits"),
}
_HTCONDOR_ARCH = {"x86_64": "X86_64", "amd64": "X86_64", "arm64": "aarch64"}


def profile(glideins: GlideinSettings, site: str, kind: str, walltime: int = 0) -> WorkerProfile:
    """The attributes and the START that all workers of a kind share, whatever their size.

    `walltime` replaces the kind's own, for shortened glideins. Their `id` stays the same, so that
    the server keeps what it has learnt of the nodes.
    """
    usual = int(glideins.partitions[kind].walltime)
    walltime, attributes = walltime or usual, _attributes(glideins, site, kind, usual)
    start = " && ".join(f"({clause})" for clause in _clauses(glideins, glideins.partitions[kind]))
    described = [attributes, start, _shaping(glideins), _shaping(glideins.partitions[kind])]
    digest = hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode())
    return WorkerProfile(
        id=digest.hexdigest()[:16],
        attributes=_attributes(glideins, site, kind, walltime),
        start=start,
        lifetime=lifetime(walltime),
        accepts_for=accepts_for(glideins, walltime),
        arch=_HTCONDOR_ARCH.get(platform.machine(), platform.machine()),
        start_script=glideins.start_script is not None,
    )


def lifetime(walltime: int) -> int:
    """Seconds from a glidein's start until its worker shuts down.

    Part of the walltime is a margin that jobs cannot use. Three quarters of it are for starting up,
    so that the longest job allowed still fits once the worker has joined. The rest is for shutting
    down.
    """
    return walltime - math.ceil((walltime - usable_time(walltime)) / 4)


def accepts_for(glideins: GlideinSettings, walltime: int) -> int:
    """Seconds from a glidein's start until it takes no more jobs."""
    if glideins.accept_jobs_for is None or glideins.start_script:
        return lifetime(walltime)
    return min(math.ceil(glideins.accept_jobs_for), lifetime(walltime))


def pyglidein_walltime(walltime: int) -> int:
    """The walltime as pyglidein tells it to start scripts and to the pool."""
    return max(walltime - 300, usable_time(walltime))


def _attributes(glideins: GlideinSettings, site: str, name: str, walltime: int) -> Attributes:
    kind = glideins.partitions[name]
    texts = {
        "GLIDEIN_Site": site,
        "GLIDEIN_SiteResource": name,
        "GLIDEIN_ResourceName": site,
        "GlidewaySite": site,
        "GlidewayKind": name,
        "GlidewayOS": kind.os,
    }
    # HTCondor's settings cannot express a backslash in every position.
    own: Attributes = {key: text.replace("\\", "/") for key, text in texts.items() if text}
    own["GLIDEIN_Max_Walltime"] = pyglidein_walltime(walltime)
    if not glideins.start_script:
        own |= {"GlidewayHealthy": True, "GlidewayRetiring": False}
    return merge(own, glideins.attributes, kind.attributes)


def _clauses(glideins: GlideinSettings, kind: Kind) -> list[str]:
    clauses = list(SITE_LISTS)
    if not glideins.start_script:
        clauses = [*STATE, _ENDS_IN_TIME, *([_SAME_OS] if kind.os else []), *clauses]
    if kind.gpu_only:
        clauses.append(_GPU_JOB)
    elif kind.sizing.largest.gpus and not glideins.start_script:
        clauses.append(_room_for_gpus(kind))
    return clauses + [start for start in (glideins.start, kind.start) if start]


def _room_for_gpus(kind: Kind) -> str:
    """The clause that keeps CPU jobs from taking what an unused GPU needs.

    In the partitionable slot, MY.GPUs counts the unused GPUs. In a dynamic slot it counts those of
    the claim, which a CPU job must not inherit.
    """
    clause = f"{_GPU_JOB} || (MY.GPUs ?: 0) == 0"
    if not kind.sizing.fixed:  # the glidein has GPUs only if it was sized for a GPU job
        return clause
    size = kind.sizing.largest
    cpus, memory = max(1, size.cpus // (2 * size.gpus)), size.memory_mb // (2 * size.gpus)
    return (
        f"{clause} || (MY.DynamicSlot =!= true"
        f" && MY.Cpus - (TARGET.RequestCpus ?: 1) >= {cpus} * MY.GPUs"
        f" && MY.Memory - (TARGET.RequestMemory ?: 0) >= {memory} * MY.GPUs)"
    )


def _shaping(settings: GlideinSettings | Kind) -> dict[str, object]:
    """The settings that can change a worker's ad."""
    names = {field.name for field in dataclasses.fields(settings)} - _NOT_IN_THE_AD
    return {name: getattr(settings, name) for name in names}
