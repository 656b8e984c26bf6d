"""`timed_server.py LOG ARG...` is `glideway ARG...`, and times the stages of a server's cycle.

LOG gets a line of JSON for each stage that ends. `reading` tells which stages belong together.
"""

import json
import runpy
import sys
import time
from pathlib import Path

from glideway.server.allocation.coordinator import Coordinator
from glideway.server.matching.matchmaker import Matchmaker
from glideway.server.sources.pool.demand import Pool

LOG = Path(sys.argv.pop(1))
read, match, allocate = Pool.read, Matchmaker.match, Coordinator._round


def note(stage, began, reading, **facts):
    line = {"stage": stage, "began": began, "ended": time.time(), "reading": reading.time}
    with LOG.open("a") as log:
        print(json.dumps(line | facts), file=log)


def timed_read(self, *arguments):
    began = time.time()
    note("read", began, reading := read(self, *arguments))
    return reading


async def timed_match(self, reading):
    began = time.time()
    matched = await match(self, reading)
    note("match", began, reading)
    return matched


async def timed_round(self):
    began, matched = time.time(), self.matched
    await allocate(self)
    if matched:
        demand = matched.demand
        counts = {
            "jobs": sum(need.count for need in demand.needs),
            "classes": len(demand.needs),
            "glideins": sum(demand.joined.values()),
            "matched free slots": sum(slot.count for slot in demand.free_slots if slot.verdicts),
            "kinds": len(matched.kinds),
        }
        note("allocate", began, matched.reading, counts=counts)


Pool.read, Matchmaker.match, Coordinator._round = timed_read, timed_match, timed_round
runpy.run_module("glideway.cli", run_name="__main__")
