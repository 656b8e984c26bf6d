"""How a glidein ended, as the last line of its log tells."""

import re
from typing import Literal

from msgspec import Struct

# `worked`: ran a pool job. `unclaimed`: joined, and left idle. `unjoined`: never reached the pool.
# `unhealthy`: failed a check or its set-up. `unknown`: a site's own start script ran.
Outcome = Literal["worked", "unclaimed", "unjoined", "unhealthy", "unknown"]

_LINE = re.compile(
    r"^glideway-ending outcome=(worked|unclaimed|unjoined|unhealthy|unknown)"
    r" code=(\d{1,3}) seconds=(\d{1,9}) busy=(\d{1,9})$",
    re.MULTILINE,
)


class Ending(Struct):
    outcome: Outcome
    seconds: float
    code: int = 0
    busy: float = 0  # seconds of jobs, each weighted by its share of the glidein's CPUs
    log_tail: str = ""


def parse_ending(log_tail: str) -> Ending | None:
    if not (found := _LINE.findall(log_tail)):
        return None
    outcome, code, seconds, busy = found[-1]
    return Ending(outcome, int(seconds), int(code), min(int(busy), int(seconds)), log_tail)
