"""The ClassAd that a new worker of a kind would have, as its settings and its samples tell."""

from itertools import cycle, islice

from glideway.common.allocation.site_lists import SITE_LISTS
from glideway.common.allocation.sizing import DISK_STEP, MEMORY_STEP, round_up, usable_time
from glideway.common.htcondor.expressions import Ad, all_of, beyond_shape, to_literal
from glideway.common.messages.glideins import Offer, Shape, Sizing
from glideway.server.sources.pool.messages import GPU_ATTRIBUTES

# What any worker is taken to have until one has been seen, so that plain jobs need no probe.
_ASSUMED = {"opsys": '"LINUX"', "hasfiletransfer": "true"}
_STATE = {"glidewayhealthy": "true", "glidewayretiring": "false", "dynamicslot": "undefined"}
_WALLTIME = "glidein_max_walltime"  # it falls before maintenance, though the profile's id stays


def settings_ad(site: str, offer: Offer) -> Ad:
    """What is certain of a kind's workers before any has been seen."""
    ad = {"os": "TARGET.RequestOS", "partitionableslot": "true"} | _STATE | _size(offer.sizing)
    if not (worker := offer.worker):
        return ad | {"start": _site_lists(to_literal(site)), "glidewaysite": to_literal(site)}
    own = {name.lower(): to_literal(value) for name, value in worker.attributes.items()}
    return own | ad | _times(offer) | {"start": beyond_shape(worker.start)}


def assumed_ad(site: str, offer: Offer) -> Ad:
    """The settings' ad, with a guess at what nearly every job requires."""
    arch = offer.worker.arch if offer.worker else "X86_64"
    return _ASSUMED | {"arch": to_literal(arch)} | settings_ad(site, offer)


def learnt_ad(site: str, offer: Offer, sample: Ad) -> Ad:
    """A real worker's ad, as it would be if it were new, empty, and sized for the job."""
    own = settings_ad(site, offer)
    renewed = {name: new for name, new in (_STATE | _times(offer)).items() if name in sample}
    if _WALLTIME in sample and _WALLTIME in own:
        renewed[_WALLTIME] = own[_WALLTIME]
    ad = sample | renewed | _size(offer.sizing)
    if gpus := [sample[name] for name in GPU_ATTRIBUTES if name in sample]:
        most = min(offer.sizing.largest.gpus, len(GPU_ATTRIBUTES))
        ad["availablegpus"] = "{" + ", ".join(islice(cycle(gpus), most)) + "}"
    starts = [sample.get("start", "true")]
    # Other workers than this release's do not enforce the site's policy, but it selects the demand.
    if not offer.worker:
        starts.append(_site_lists(sample.get("glidein_site", to_literal(site))))
    elif offer.worker.start_script:
        starts.append(own["start"])
        ad = own | ad
    return ad | {"start": beyond_shape(all_of(starts))}


def with_sizes(job: Ad, shape: Shape) -> Ad:
    """A job's ad, with the amounts from which a kind's ad works out its glidein's size."""
    return job | {
        "glidewaycpus": str(max(1, shape.cpus)),
        "glidewaymemory": str(shape.memory_mb),
        "glidewayroundmemory": str(round_up(shape.memory_mb, MEMORY_STEP)),
        "glidewayrounddisk": str(round_up(shape.disk_mb, DISK_STEP)),
        "glidewaygpus": str(shape.gpus),
    }


SIZE_NAMES = frozenset(with_sizes({}, Shape()))


def _size(sizing: Sizing) -> Ad:
    """The size that `size_for` gives, in terms of what `with_sizes` adds to the job."""
    most = sizing.largest
    cpus, memory, disk, gpus = map(str, (most.cpus, most.memory_mb, most.disk_mb, most.gpus))
    if not sizing.fixed:
        cpus, memories = "TARGET.GlidewayCpus", [memory, "TARGET.GlidewayRoundMemory"]
        if per_core := sizing.memory_per_core:
            cpus = f"max({{{cpus}, (TARGET.GlidewayMemory + {per_core - 1}) / {per_core}}})"
            memories.append(f"MY.Cpus * {per_core}")
        memory = f"min({{{', '.join(memories)}}})"
        disk = f"min({{{disk}, TARGET.GlidewayRoundDisk}})"
        gpus = "TARGET.GlidewayGpus" if most.gpus else "0"
    amounts = {"cpus": cpus, "memory": memory, "disk": f"1024 * {disk}", "gpus": gpus}
    return {
        f"{total}{name}": amounts[name] for name in amounts for total in ("", "total", "totalslot")
    }


def _times(offer: Offer) -> Ad:
    lifetime = accepts_for = usable_time(offer.sizing.largest.walltime)
    if offer.worker:
        lifetime, accepts_for = offer.worker.lifetime, offer.worker.accepts_for
    return {
        "glidewayretiretime": f"time() + {lifetime}",
        "glidein_todie": f"time() + {lifetime}",
        "glidein_toretire": f"time() + {accepts_for}",
        "pyglidein_time_to_live": str(lifetime),
    }


def _site_lists(name: str) -> str:
    """The site lists' clauses for a worker that lacks them. `name` is a ClassAd expression."""
    return all_of(SITE_LISTS).replace("MY.GLIDEIN_Site", f"({name})")
