"""Writes deploy/grafana/dashboards/. Run it as `python scripts/dashboards [FOLDER]`."""

import json
import sys
from pathlib import Path

import hours
from parts import (
    Json,
    address,
    bars,
    chart,
    current,
    dashboard,
    found,
    leading_to_site,
    lights,
    link,
    number,
    preset,
)
from queries import (
    ROOT,
    all_submissions,
    as_stored,
    each,
    held,
    merged,
    named,
    one,
    reporting,
    submissions,
    total,
)

QUEUE = f"{ROOT}.$site.total.$scope"
CAPACITY = f"{ROOT}.$site.total.capacity"
PARTITION = f"{ROOT}.$site.partitions.$partition"
NODES = f"{ROOT}.$site.jobs.$cluster.$job.*"
DEMAND = f"{ROOT}._pool.demand"

NOT_THE_POOL = {"regex": "/^(?!_pool$).+/"}  # the demand's series stand beside the sites'
SITE = found("site", f"{ROOT}.*", "One site") | NOT_THE_POOL
SCOPE = preset("scope", "custom", ["jobs", "glideins"], "The whole queue, or our glideins alone")
SITES = found("site", f"{ROOT}.*", "The sites to show and add up", many=True) | NOT_THE_POOL
HOLD = preset(
    "hold",
    "custom",
    ["2min", "6min", "20min"],
    "How long a report counts. Choose more than the sites' `interval`",
)

STATES = {
    "running": "Jobs that hold resources.",
    "idle": "Jobs that wait for the cluster: for resources, priority or a limit.",
    "held": "Jobs that wait for a reason of their own, such as a hold or a dependency.",
}
RESOURCES = {
    "cpus": ("CPUs", "short"),
    "memory_mb": ("Memory", "mbytes"),
    "gpus": ("GPUs", "short"),
}
LONGEST = "The age of the oldest idle job. Zoomed out, each point is the highest of its period."
SUBMITTED = "Jobs that entered the queue in each bar's period. Those of a silence show at its end."
SAMPLE_GAP_MS = 150_000


def headline() -> list[Json]:
    oldest = named(merged(f"maxSeries({held(f'{QUEUE}.max_idle_time')})", "last"), "longest")
    return [
        *(
            current(
                f"{state.capitalize()} now",
                about,
                "short",
                total(f"{QUEUE}.{state}", state, "last"),
            )
            for state, about in STATES.items()
        ),
        current("Longest wait now", "The age of the oldest idle job.", "s", oldest),
        current(
            "Free CPUs now",
            "On nodes that would start a job.",
            "short",
            total(f"{CAPACITY}.cpus.free", "free", "last"),
        ),
        number(
            "Submitted in this range",
            "Jobs that entered the queue in the dashboard's time range.",
            "locale",
            all_submissions(f"{QUEUE}.submitted_total"),
        ),
    ]


def queue() -> Json:
    about = "Jobs by state. Zoomed out, each point is a mean. A silent site is left out."
    return chart("Queue", about, "short", *(total(f"{QUEUE}.{state}", state) for state in STATES))


def resources() -> list[Json]:
    return [
        chart(
            title,
            "What all nodes have, what is free for a new job, and what the scope's jobs ask for.",
            unit,
            total(f"{CAPACITY}.{resource}.total", "total"),
            total(f"{CAPACITY}.{resource}.free", "free"),
            total(f"{QUEUE}.requested.running.{resource}", "requested by running"),
            total(f"{QUEUE}.requested.idle.{resource}", "requested by idle"),
        )
        for resource, (title, unit) in RESOURCES.items()
    ]


def compared(section: str, what: str) -> list[Json]:
    """Six charts with one series for each site or partition."""
    jobs, name = f"{section}.$scope", f"${what}"
    free = each(f"{section}.capacity.cpus.free", name)
    return [
        *(
            chart(f"{state.capitalize()} by {what}", about, "short", each(f"{jobs}.{state}", name))
            for state, about in STATES.items()
        ),
        chart(f"Longest wait by {what}", LONGEST, "s", each(f"{jobs}.max_idle_time", name, "max")),
        chart(f"Free CPUs by {what}", "On nodes that would start a job.", "short", free),
        bars(f"Submitted by {what}", SUBMITTED, submissions(f"{jobs}.submitted_total", name)),
    ]


def pool() -> list[Json]:
    """The pool's demand, which is that of all sites, against the chosen sites' glideins."""
    glideins = f"{ROOT}.$site.total.glideins"
    return [
        chart(
            "Pool demand and glideins",
            "The pool's idle jobs, and the chosen sites' glideins. A gap: the demand was too old.",
            "short",
            as_stored(f"{DEMAND}.idle_jobs", "idle jobs"),
            as_stored(f"{DEMAND}.unservable_jobs", "idle jobs that no site can run"),
            total(f"{glideins}.idle", "waiting glideins"),
            total(f"{glideins}.running", "running glideins"),
        ),
        chart(
            "Pool CPUs and GPUs",
            "What the pool's idle jobs ask for, and what its free slots have.",
            "short",
            as_stored(f"{DEMAND}.idle_cpus", "CPUs requested"),
            as_stored(f"{DEMAND}.free_cpus", "CPUs free"),
            as_stored(f"{DEMAND}.idle_gpus", "GPUs requested"),
            as_stored(f"{DEMAND}.free_gpus", "GPUs free"),
        ),
        chart(
            "Longest wait in the pool",
            LONGEST,
            "s",
            as_stored(f"{DEMAND}.max_idle_time", "longest", "max"),
        ),
    ]


def overview() -> Json:
    sites = lights(
        "Sites",
        "No data: the site is silent, cannot read its queue, or does not report this scope.",
        reporting(f"{QUEUE}.running"),
    )
    by_site = [leading_to_site(panel) for panel in compared(f"{ROOT}.$site.total", "site")]
    return dashboard(
        "overview",
        "The queues and capacity of all sites, and the pool's demand.",
        [SITES, SCOPE, HOLD],
        [
            link("Site", address("site", "scope", "hold")),
            link("Job", address("job")),
            link("Usage", address("usage", "site")),
        ],
        [
            [leading_to_site(sites)],
            headline(),
            [queue()],
            pool(),
            by_site[:3],
            by_site[3:],
            resources(),
        ],
    )


def site() -> Json:
    waits = chart(
        "Waiting times",
        "The ages of the idle jobs. Zoomed out, the longest and shortest are still the extremes.",
        "s",
        one(f"{QUEUE}.max_idle_time", "longest", "max"),
        one(f"{QUEUE}.avg_idle_time", "mean"),
        one(f"{QUEUE}.min_idle_time", "shortest", "min"),
    )
    submitted = bars("Submitted", SUBMITTED, submissions(f"{QUEUE}.submitted_total", "$site"))
    useful = chart(
        "Useful share of glideins",
        "The share of ended glideins' CPU time in which they ran jobs, even jobs that were killed.",
        "percentunit",
        one(f"{ROOT}.$site.total.glideins.useful_share", "useful"),
    )
    by_partition = compared(PARTITION, "partition")
    partitions = found(
        "partition", f"{ROOT}.$site.partitions.*", "The partitions to compare", many=True
    )
    return dashboard(
        "site",
        "A site and its partitions. A job in two partitions shows in both, and once in the total.",
        [SITE, partitions, SCOPE, HOLD],
        [
            link("Overview", address("overview", "scope", "hold")),
            link("Job", address("job", "site")),
            link("Usage", address("usage", "site")),
        ],
        [
            headline(),
            [queue(), waits],
            [submitted, useful, hours.shares()],
            resources(),
            by_partition[:3],
            by_partition[3:],
            hours.budgets_now(),
            hours.budgets(),
        ],
    )


def usage() -> Json:
    page = dashboard(
        "usage",
        "What the sites' glideins were charged, and what they delivered, by whole UTC days.",
        [SITES],
        [link(page.capitalize(), address(page)) for page in ("overview", "site", "job")],
        [hours.headline(), [hours.parts()], hours.by_site()],
    )
    return page | {"time": {"from": "now-30d", "to": "now"}, "timezone": "utc"}


def over_nodes(metric: str, name: str, how: str = "average") -> str:
    """A job's nodes sample at the same moments, so their points add up as they are."""
    return named(merged(f"sumSeries({NODES}.{metric})", how), name)


def job_chart(title: str, about: str, unit: str, *targets: str) -> Json:
    return chart(title, about, unit, *targets, spanNulls=SAMPLE_GAP_MS)


def efficiency(title: str, resource: str) -> Json:
    used, requested = (
        f"integral(sumSeries({NODES}.{resource}_{kind}))" for kind in ("used", "requested")
    )
    target = named(merged(f"divideSeries({used}, {requested})", "last"), "efficiency")
    about = "Time in use over time requested, in the dashboard's time range."
    return number(title, about, "percentunit", target)


def job() -> Json:
    peak = f"aggregateLine(sumSeries({NODES}.memory_used_mb), 'max', true)"
    summary = [
        efficiency("CPU efficiency", "cpus"),
        number("Peak memory", "The highest sample in the range.", "mbytes", named(peak, "peak")),
        efficiency("GPU efficiency", "gpus"),
    ]
    cpus = job_chart(
        "CPUs",
        "Busy CPUs, on all nodes together.",
        "short",
        over_nodes("cpus_used", "used"),
        over_nodes("cpus_requested", "requested"),
    )
    memory = job_chart(
        "Memory",
        "Resident memory, on all nodes together. Zoomed out, each point is a peak.",
        "mbytes",
        over_nodes("memory_used_mb", "used", "max"),
        over_nodes("memory_requested_mb", "requested", "max"),
    )
    by_node = job_chart(
        "CPUs by node", "Busy CPUs on each node.", "short", f"aliasByNode({NODES}.cpus_used, -2)"
    )
    io = job_chart(
        "I/O",
        "Bytes read and written, on all nodes together.",
        "Bps",
        over_nodes("read_bytes_per_second", "read"),
        over_nodes("write_bytes_per_second", "written"),
    )
    gpus = job_chart(
        "GPUs",
        "Two GPUs that are half busy make 1.",
        "short",
        over_nodes("gpus_used", "used"),
        over_nodes("gpus_requested", "requested"),
    )
    gpu_memory = job_chart(
        "GPU memory",
        "On the job's GPUs. Zoomed out, each point is a peak.",
        "mbytes",
        over_nodes("gpu_memory_used_mb", "used", "max"),
    )
    return dashboard(
        "job",
        "What one watched Slurm job used, against what it requested.",
        [
            SITE,
            found("cluster", f"{ROOT}.$site.jobs.*", "The Slurm cluster"),
            found("job", f"{ROOT}.$site.jobs.$cluster.*", "The job's id, highest first", sort=4),
        ],
        [
            link("Overview", address("overview")),
            link("Site", address("site", "site")),
            link("Usage", address("usage", "site")),
        ],
        [summary, [cpus, memory], [by_node, io], [gpus, gpu_memory]],
    )


if __name__ == "__main__":
    deployed = Path(__file__).parents[2] / "deploy" / "grafana" / "dashboards"
    folder = Path(sys.argv[1]) if sys.argv[1:] else deployed
    for page in (overview, site, usage, job):
        (folder / f"{page.__name__}.json").write_text(json.dumps(page(), indent=2) + "\n")
