"""Words for why a kind of glidein does not suit a job: a limit of size, or a clause that fails."""

import re
from typing import NamedTuple

from glideway.common.allocation.sizing import largest_job
from glideway.common.config.units import format_duration
from glideway.common.htcondor.expressions import Ad, clauses, names_in, references
from glideway.common.messages.glideins import Offer, Shape
from glideway.common.text import counted
from glideway.server.matching.kind_ads import SIZE_NAMES

_AMOUNTS = {"cpus": "cpus", "memory_mb": "memory", "disk_mb": "disk", "gpus": "gpus"}
_OF_GPU_ROOM = {"dynamicslot", "cpus", "requestcpus", "memory", "requestmemory"}
_MAX_CLAUSE, _MAX_VALUE, _MAX_VALUES = 300, 120, 6
_GPU_ONLY = "the kind runs only GPU jobs (`gpu_only`), and the job asks for no GPU"


class FailedClause(NamedTuple):
    """A clause that is not true, and the ad of the worker with which it was evaluated."""

    clause: str
    of_job: bool
    worker: Ad


def describe_size(offer: Offer, job: Shape) -> str:
    """Each limit of the kind that the job is outside of, by the name of what sets it."""
    sizing, found = offer.sizing, []
    most = largest_job(sizing)
    for name, setting in _AMOUNTS.items():
        need, least, limit = (getattr(each, name) for each in (job, sizing.smallest, most))
        needs = f"the job needs {_amount(name, need)}"
        if name == "gpus" and least and not need and _is_gpu_only(offer):
            found.append(_GPU_ONLY)
        elif need < least:
            found.append(f"{needs}, and {_source(offer, f'min_{setting}')} is {least}")
        elif need > limit:
            if limit < getattr(sizing.largest, name):
                source = f"{_source(offer, 'max_cpus')} times `memory_per_core`"
            else:
                source = f"`{setting}`" if sizing.fixed else _source(offer, f"max_{setting}")
            found.append(f"{needs}, and the kind has at most {_amount(name, limit)} ({source})")
    if most.walltime and job.walltime > most.walltime:
        whole, left = format_duration(sizing.largest.walltime), format_duration(most.walltime)
        needs = f"the job's MaxRuntime is {format_duration(job.walltime)}"
        if cause := offer.cut_by.get("walltime"):
            found.append(f"{needs}, and {cause} leaves {left} for jobs")
        else:
            found.append(f"{needs}, and the kind's `walltime` of {whole} leaves {left} for jobs")
    if job.os and most.os and job.os.lower() != most.os.lower():
        found.append(f"the job's RequestOS is {job.os}, and the kind's `os` is {most.os}")
    return "; ".join(found)


def _source(offer: Offer, setting: str) -> str:
    """The setting, or the limit of the partition that applies in its place."""
    return offer.cut_by.get(setting, f"`{setting}`")


def _amount(name: str, amount: int) -> str:
    if name.endswith("_mb"):
        return f"{amount} MB of {_AMOUNTS[name]}"
    return counted(amount, name[:3].upper())


def _is_gpu_only(offer: Offer) -> bool:
    start = offer.worker.start if offer.worker else "TARGET.RequestGPUs"  # old clients do not say
    return any(names_in(clause) == {"requestgpus"} for clause in clauses(start))


def describe_clause(failed: FailedClause, job: Ad) -> str:
    """The clause with the values that it read. Glideway's own clauses are given in words."""
    clause, names = failed.clause, names_in(failed.clause)
    if failed.of_job:
        return f"the job requires `{_cut(clause, _MAX_CLAUSE)}`{_values(failed, job)}"
    for attribute, verb in ("DESIRED_Sites", "does not name"), ("UNDESIRED_Sites", "names"):
        if names == {"glidein_site", attribute.lower()}:
            sites = job.get(attribute.lower(), "undefined")
            shown = f"the job's {attribute} ({_cut(sites, _MAX_VALUE)})"
            if sites.startswith("{"):
                return f'{shown} is a list, and must be a string such as "a,b"'
            return f"{shown} {verb} this site{_alias(failed.worker)}"
    if names - _OF_GPU_ROOM == {"requestgpus", "gpus"} and job.get("glidewaygpus") == "0":
        return "the kind keeps CPUs and memory for its GPUs, and the rest is too little for the job"
    return f"the site's `start` requires `{_cut(clause, _MAX_CLAUSE)}`{_values(failed, job)}"


def _alias(worker: Ad) -> str:
    """The name that site lists must use, where it is not the site's own."""
    name = worker.get("glidein_site")
    return f", whose GLIDEIN_Site is {name}" if name != worker.get("glidewaysite", name) else ""


def _values(failed: FailedClause, job: Ad) -> str:
    """What each attribute that the clause reads is, following those that refer to others."""
    ads = {"job": job, "worker": failed.worker}
    todo, found = [("job" if failed.of_job else "worker", failed.clause)], dict[object, str]()
    while todo and len(found) < _MAX_VALUES:
        own, text = todo.pop(0)
        other = "worker" if own == "job" else "job"
        for scope, name in sorted(references(text))[: 2 * _MAX_VALUES]:
            side = own if scope == "my" or (not scope and name in ads[own]) else other
            if (side, name) in found or name == "currenttime":
                continue
            spelt = re.search(rf"\b{re.escape(name)}\b", text, re.IGNORECASE)
            shown = _cut(spelt[0] if spelt else name, _MAX_VALUE)
            if (value := ads[side].get(name)) is None:
                found[side, name] = f"the {side} has no {shown}"
            elif side == "worker" and (names_in(value) & SIZE_NAMES or "MY.Cpus *" in value):
                found[side, name] = f"the worker's {shown} is sized to the job's requests"
            else:
                found[side, name] = f"the {side}'s {shown} is {_cut(value, _MAX_VALUE)}"
                todo.append((side, value))
    return ", but " + " and ".join(list(found.values())[:_MAX_VALUES]) if found else ""


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}..."
