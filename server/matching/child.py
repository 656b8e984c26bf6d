"""The matcher's process. It answers each line of its input, and dies of an ad that is too costly.

An evaluation cannot be interrupted, so the process keeps the number of the ad that it is working on
in a file. The server reads it there after the process has died.
"""

import gc
import mmap
import os
import resource
import signal
import sys
import time
from collections import defaultdict

import msgspec

from glideway.server.matching.matcher import Matcher
from glideway.server.matching.messages import (
    SECONDS_PER_AD,
    SECONDS_PER_SITE,
    SUSPECT,
    MatchRequest,
)

MAX_MEMORY = 2 << 30
_TICK = 0.1  # seconds of CPU time


class Watchdog:
    """Ends the process once one ad, or one site's ads, have used too much CPU time in a request."""

    def __init__(self, descriptor: int) -> None:
        self._file = mmap.mmap(descriptor, SUSPECT.size)
        self._suspect: int | None = None
        self._spent: dict[int | str | None, float] = defaultdict(float)  # by ad, and by site
        self._owners: dict[int | None, str] = {}
        self._looked = time.process_time()
        signal.signal(signal.SIGPROF, self._look)
        signal.setitimer(signal.ITIMER_PROF, _TICK, _TICK)

    def begin_request(self, request: MatchRequest) -> None:
        self._owners = dict(enumerate(request.owners, len(request.jobs)))
        self._spent.clear()

    def note_suspect(self, index: int | None) -> None:
        self._suspect = index
        SUSPECT.pack_into(self._file, 0, 0 if index is None else index + 1)

    def _look(self, *_: object) -> None:
        # Python runs this only between calls into the library. If one of those never returns, the
        # other timer runs out, and its signal kills the process.
        signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS_PER_AD)
        before, self._looked = self._looked, time.process_time()
        self._spent[self._suspect] += self._looked - before
        if self._suspect is not None and self._spent[self._suspect] > SECONDS_PER_AD:
            os._exit(1)
        if site := self._owners.get(self._suspect):
            self._spent[site] += self._looked - before
            if self._spent[site] > SECONDS_PER_SITE:
                os._exit(1)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the server ends it
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    gc.disable()  # there are no cycles to collect, and walking the kept results takes seconds
    watchdog = Watchdog(int(sys.argv[1]))
    matcher = Matcher(watchdog.note_suspect)
    for line in sys.stdin.buffer:
        request = msgspec.json.decode(line, type=MatchRequest)
        watchdog.begin_request(request)
        answer = matcher.match(request.jobs, request.machines)
        sys.stdout.buffer.write(msgspec.json.encode(answer) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
