"""A third site lies in every way that we know of, while the two real ones go on working."""

import secrets
import time
from collections import Counter

import click

from glideway.common.messages.job_events import MAX_FINISHED, Finished
from glideway.common.messages.ranking import Ranking
from glideway.common.messages.status import Status
from tests.builders import report
from tests.claims import LIES, YEAR, lie, roomy
from tests.faults.evidence import await_reports, count, settle
from tests.faults.world import MAX_TOTAL, World, wait_for

LIAR, JOBS = "liar", 1000
RUNS = (100, 1), (400, 20)  # of a tool at the two real sites: seconds, and how many jobs
LARGE_REPORTS = 16  # of 0.8 MB each; together they are larger than the history may be


def make_world(folder, stack):
    return World(folder, stack, settings='history_limit = "8MB"')


def _tell(world, **fields):
    return world.call("report", site=LIAR, report=report(interval=86400, **fields))


def _cover(world, name):
    return world.call("status", Status, site=name).sites[0].cover


def _claim(name):
    def strike(world):
        _tell(world, supply=lie(name))
        assert not _cover(world, LIAR).believed
        return f"it claimed {_cover(world, LIAR).claimed_cpus:,} CPUs"

    return strike


def _huge_room(world):
    _tell(world)
    granted = world.call("allocation", site=LIAR, supply=roomy(interval=86400))
    taken = sum(grant["start"] for grant in granted["grants"])
    assert taken > JOBS / 2
    return f"it was granted {taken} glideins, and starts none"


def _jobs_of_56_years(world):
    (note,) = _tell(world, finished=[Finished(0, 56 * YEAR, "bwa", count=3000)])["notes"]
    return note


def _jobs_of_a_year(world):
    _tell(world, finished=[Finished(YEAR, YEAR, "bwa", count=10**7)])
    (row,) = world.call("stats", destination=LIAR)["tools"]
    return f"{row['count']:,} were counted"


def _large_reports(world):
    ids, began = [secrets.token_hex(8) for _ in range(LARGE_REPORTS)], time.time()
    for id in ids:
        noise = (secrets.token_urlsafe(260) for _ in range(MAX_FINISHED))
        _tell(world, id=id, finished=[Finished(0, 0, t[:240], t[240:], count=0) for t in noise])

    def oldest():
        return [each["id"] for each in world.call("history", site=LIAR, since=began, limit=1)]

    wait_for("the history to be pruned", lambda: oldest() != ids[:1])
    return "its own oldest reports were deleted"


STRIKES = {f"supply: {name}": _claim(name) for name in LIES} | {
    "supply: huge room": _huge_room,
    "jobs of 56 years": _jobs_of_56_years,
    "jobs of a year": _jobs_of_a_year,
    "large reports": _large_reports,
}


def _harm_to(world):
    """Looks once the sites have acted on the lie."""
    await_reports(*world.sites, count=3)
    names = [site.name for site in world.sites]
    ranked = world.call("rank", Ranking, job={"tool_id": "bwa"}, candidates=names, dry_run=True)
    quick, slow = ({each.site: each.run.p50 for each in ranked.ranked}[name] for name in names)
    return {
        "sites that lost their glideins": sum(not _cover(world, name).jobs for name in names),
        "run times that a liar spoilt": not RUNS[0][0] <= quick < slow <= RUNS[1][0],
    }


def run(world, chance, rounds):
    await_reports(*world.sites)
    for site, (seconds, number) in zip(world.sites, RUNS, strict=True):
        job = {"destination": site.name, "tool": "bwa", "queue_time": 1, "run_time": seconds}
        world.call("add_jobs", jobs=[job | {"id": n} for n in range(number)])
    world.set_demand(JOBS)
    # Those that can run do, so the rest wait in the queue for as long as they are wanted.
    for site in world.sites:
        wait_for("glideins", lambda site=site: len(site.queue.read()[1]) == MAX_TOTAL)
    harm = Counter()
    for _ in range(rounds):
        for name in chance.sample(list(STRIKES), len(STRIKES)):
            world.set_demand(JOBS)
            click.echo(f"{name:<20}struck: {STRIKES[name](world)}")
            harm.update(_harm_to(world))
            world.call("forget", site=LIAR)
            left = world.call("rank", Ranking, job={"tool_id": "bwa"}, dry_run=True)
            harm["traces of a forgotten liar"] += LIAR in [each.site for each in left.ranked]
    settle(world)
    seen, usual = count(world)
    harm.update(usual)
    return seen, harm
