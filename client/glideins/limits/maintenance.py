"""How long a new glidein may be, if its nodes are going into maintenance or a reservation."""

import math
from collections.abc import Sequence

from glideway.client.snapshot import Node

SHORTEST = 900  # seconds; no glidein is shortened to less
_STEP = 0.75


def next_outage(nodes: Sequence[Node], now: float) -> float:
    """The time by which a job must end on the node that stays the longest. It may be infinite.

    Nodes that are not usable count only if all are like that.
    """
    starts = (
        min((outage.start for outage in node.outages if outage.end > now), default=math.inf)
        for node in [node for node in nodes if node.usable] or nodes
    )
    return max(starts, default=math.inf)


def shortened(walltime: int, left: float, interval: float) -> int:
    """The walltime for glideins that must end within `left` seconds, or 0 if none is worthwhile.

    A tenth of the time is kept for their wait in the queue. The result falls in a few large steps,
    because each new walltime is a new shape for the server to match and to count.
    """
    longest = min(0.9 * left, left - 2 * interval)
    while walltime > longest:
        if (walltime := int(walltime * _STEP) // 60 * 60) < SHORTEST:
            return 0
    return walltime
