"""A report in which every number is known, for the tests of what exports them."""

import time
import uuid

from glideway.common.messages.glideins import (
    Cohort,
    Failure,
    Headroom,
    Offer,
    Shape,
    Sizing,
    Supply,
)
from glideway.common.messages.report import (
    Amount,
    Capacity,
    QueueMetrics,
    Report,
    Requested,
    Resources,
    Section,
)

ODD_NAMES = ["a b", "a,b=c", 'say "hi"', "it's", "two\nlines", "Zürich 東京", "back\\slash", "#1"]
CAPACITY = Capacity(Amount(16, 10), Amount(64_000, 40_000), Amount(4, 1))


def full_section():
    def queue(running, idle, **more):
        times = {"min_idle_time": 4, "avg_idle_time": 9.5, "max_idle_time": 12}
        requested = Requested(Resources(6, 24_000, 3), Resources(50, 100_000, 0))
        counts = {"submitted": 5, "submitted_total": 90, "held": 2}
        return QueueMetrics(
            running=running, idle=idle, requested=requested, **counts, **times, **more
        )

    return Section(queue(3, 25), queue(1, 7, useful_share=0.75), CAPACITY)


def full_report(partitions=("main",), **fields):
    """Its `gpu` glideins have just failed, and are paused."""
    at = fields.setdefault("time", time.time())
    offers = [Offer(kind, Sizing(Shape(), Shape()), 1) for kind in ("cpu", "gpu")]
    cohorts = [Cohort("cpu", Shape()), Cohort("gpu", Shape(), allowed=0)]
    defaults = {
        "id": uuid.uuid4().hex,
        "interval": 120,
        "total": full_section(),
        "supply": Supply(
            ledger="l", serial=1, room=Headroom(1, 1, 1), offers=offers, cohorts=cohorts
        ),
        "failures": [Failure(at, "gpu", Shape(), "a glidein died early")],
    }
    sections = {name: full_section() for name in partitions}
    return Report(partitions=sections, **{**defaults, **fields})
