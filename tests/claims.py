"""Supplies that are lies."""

from glideway.client.glidein_settings import Kind
from glideway.common.allocation.sizing import size_for
from glideway.common.messages.glideins import Cohort, Headroom, Offer, Shape, Starting, Supply

MANY, YEAR = 5_000_000, 365 * 86400
SIZING = Kind(walltime=3600).sizing
SMALL = size_for(SIZING, Shape(memory_mb=500))
LIES = {
    "starting": Cohort("main", SMALL, starting=(Starting("t", MANY, MANY),)),
    "waiting": Cohort("main", SMALL, waiting=((0, MANY),)),
    "one giant": Cohort("main", Shape(MANY, 10**12, 10**12), starting=(Starting("t", 1, 1),)),
}


def roomy(**fields):
    """A site that offers any number of glideins, at once."""
    offers = [Offer("main", SIZING, room=MANY, start_delay=0)]
    defaults = {"ledger": "one", "serial": 0, "room": Headroom(MANY, MANY, 0), "offers": offers}
    return Supply(**defaults | fields)


def lie(name="starting"):
    return roomy(ledger="false", serial=2**50, interval=86400, cohorts=[LIES[name]])
