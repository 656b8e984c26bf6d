"""Sites and a pool for the tests of the pages about glideins."""

import html
import re
import time
from types import SimpleNamespace
from unittest import mock

from glideway.client.glidein_settings import GlideinSettings, Kind
from glideway.client.glideins.worker.profile import profile
from glideway.common.messages.calls import ReportCall
from glideway.common.messages.glideins import Headroom, Need, Offer, Shape, Supply
from glideway.server.matching.matchmaker import Matchmaker
from glideway.server.matching.seen_workers import SeenWorkers
from glideway.server.sources.pool.messages import JobClass, PoolState, Reading
from tests.builders import report

SMALL, HUGE = Shape(1, 256, 1024), Shape(1, 999_999, 1024)
GLIDEIN = Shape(1, 256, 1024, walltime=3600)


def words(reply):
    """A page's text, without its markup and with single spaces."""
    text = re.sub(r"</?(a|b|i|code)\b[^>]*>", "", reply.body.decode())
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", text)).split())


def supply(site="cedar", cohorts=(), **kind):
    settings = GlideinSettings({"main": Kind(walltime=3600, **kind)}, collector="pool.example.org")
    worker, sizing = profile(settings, site, "main"), settings.partitions["main"].sizing
    offers = [Offer("main", sizing, 5, worker=worker, cap="max_idle")]
    return Supply(ledger="l", serial=1, room=Headroom(9, 9, 9), offers=offers, cohorts=[*cohorts])


async def send(service, site, **fields):
    await service.sites.accept(ReportCall(site, report(**fields)))


def jobs(shape=SMALL, count=1, requirements="true", example="sub#12.0", **ad):
    return JobClass(
        Need(shape, count, 7200), {"requirements": requirements, **ad}, {"alice": count}, example
    )


async def read_pool(service, *classes, seen=None, notes=(), free=()):
    """Matches the sites' kinds with these classes, as if they had been read from a pool."""
    pool = SimpleNamespace(problem=None, unread_schedds=list)
    matchmaker = Matchmaker(mock.Mock(), mock.Mock(), seen or SeenWorkers({}))
    for site, offered in service.coordinator.known_supplies().items():
        matchmaker.note_supply(site, offered)
    asked = {"desired_sites", "undesired_sites", "owner", "requestos", "requestgpus"}
    reading = Reading(time.time(), PoolState(free=[*free]), [*classes], asked, [*notes])
    try:
        service.coordinator.set_matched(await matchmaker.match(reading))
    finally:
        await matchmaker.process.close()
    service._status.pool = pool
