"""The pool's demand. The bindings run in child processes, which can be ended if they hang."""

import asyncio
import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from glideway.common.config.units import format_duration
from glideway.common.errors import ConfigError, SchedulerError
from glideway.common.messages.fields import MAX_TEXT
from glideway.common.messages.glideins import Demand, Need
from glideway.common.messages.report import MAX_NOTES
from glideway.common.retry import ErrorLatch
from glideway.common.runner import Runner
from glideway.common.text import printable
from glideway.server.settings import ServerSettings
from glideway.server.sources.pool.messages import Location, PoolState, Question, Queue, merge

log = logging.getLogger(__name__)
T = TypeVar("T")

QUERY_COMMAND = (sys.executable, "-P", "-m", "glideway.server.sources.pool.query")
TIMEOUT_SECONDS = 60.0
PATIENCE_SECONDS = 10.0  # after this, a read goes on without a schedd and takes its answer later
SIDE_BY_SIDE = 8

_RUNNABLE = (
    "JobStatus == 1"
    " && JobUniverse =!= 7 && JobUniverse =!= 9 && JobUniverse =!= 12"  # scheduler, grid, local
    " && (DeferralTime > time()) =!= true"
)


@dataclass
class _Schedd:
    reading: Future[tuple[float, Queue]] | None = None
    queue: Queue | None = None
    answered_at: float = 0
    problem: str | None = None

    def collect(self) -> None:
        if not self.reading:
            return
        if not self.reading.done():
            self.problem = self.problem or "it is slow to answer"
            return
        reading, self.reading = self.reading, None
        try:
            self.answered_at, self.queue = reading.result()
            self.problem = None
        except SchedulerError as error:
            self.problem = str(error)

    def needs(self, now: float) -> Iterable[Need]:
        for need in self.queue.needs if self.queue else ():
            yield Need(need.shape, need.count, round(need.age + now - self.answered_at))

    def notes(self, now: float) -> list[str]:
        if not self.problem:
            return self.queue.notes if self.queue else []
        if not self.queue:
            return [f"its jobs are not counted: {self.problem}"]
        age = format_duration(now - self.answered_at)
        return [f"its answer of {age} ago still counts: {self.problem}"]


class Pool:
    def __init__(self, settings: ServerSettings) -> None:
        self.problem: str | None = None  # why the last read failed
        self._settings = settings
        self._constraint = constraint(settings)
        self._runner = Runner(TIMEOUT_SECONDS, timeout_setting=None)
        self._schedds: dict[str, _Schedd] = {}
        # Schedds that hang have threads of their own, so that the others never queue behind them.
        self._healthy = ThreadPoolExecutor(SIDE_BY_SIDE, "schedd")
        self._ailing = ThreadPoolExecutor(SIDE_BY_SIDE, "ailing-schedd")

    async def watch(self, on_demand: Callable[[Demand], None]) -> None:
        """Runs until cancelled, and closes the pool then."""
        trouble = ErrorLatch(log, "the pool is read again")
        patience = min(PATIENCE_SECONDS, self._settings.demand_max_age / 3)
        with contextlib.closing(self):
            while True:
                due = time.monotonic() + self._settings.demand_interval
                try:
                    demand = await asyncio.to_thread(self.read, patience)
                except SchedulerError as error:
                    self.problem = printable(str(error))
                else:
                    self.problem = None
                    on_demand(demand)
                trouble.update(self.problem)
                await asyncio.sleep(due - time.monotonic())

    def read(self, patience: float | None = None) -> Demand:
        """Blocks. Raises SchedulerError if the collector fails."""
        # Slots come first: a job that starts meanwhile then lowers demand, and never raises it.
        census = self._ask(Question(self._settings.collector), PoolState)
        self._read_schedds(census.schedds, patience)
        now = time.monotonic()
        self._forget(now, {location.name for location in census.schedds})
        needs, notes = merge(need for each in self._schedds.values() for need in each.needs(now))
        if not census.schedds:
            notes.append("the collector lists no schedd")
        for name, schedd in sorted(self._schedds.items()):
            notes += [f"schedd {name}: {note}" for note in schedd.notes(now)]
        return Demand(
            time.time(), needs, census.free_slots, census.joined, census.claimed, _brief(notes)
        )

    def close(self) -> None:
        """Each child is ended by its own thread, within a moment."""
        self._runner.stop()

    def _read_schedds(self, locations: list[Location], patience: float | None) -> None:
        started = []
        for location in locations:
            schedd = self._schedds.setdefault(location.name, _Schedd())
            schedd.collect()
            if not schedd.reading:
                threads = self._ailing if schedd.problem else self._healthy
                schedd.reading = threads.submit(self._read_queue, location)
                started.append(schedd.reading)
        done, late = wait(started, patience)
        if not done and not any(each.queue or each.problem for each in self._schedds.values()):
            wait(late, return_when="FIRST_COMPLETED")  # else a slow start would read as no demand
        for schedd in self._schedds.values():
            schedd.collect()

    def _forget(self, now: float, listed: set[str]) -> None:
        for name, schedd in list(self._schedds.items()):
            if name not in listed:
                schedd.problem = "the collector no longer lists it"
            if schedd.problem and now - schedd.answered_at > self._settings.demand_max_age:
                schedd.queue = None
            if name not in listed and not schedd.queue:
                del self._schedds[name]

    def _read_queue(self, location: Location) -> tuple[float, Queue]:
        queue = self._ask(Question(schedd=location, constraint=self._constraint), Queue)
        return time.monotonic(), queue

    def _ask(self, question: Question, kind: type[T]) -> T:
        name = "the query of its jobs" if question.schedd else "the query of the collector"
        text = msgspec.json.encode(question).decode()
        try:
            output = self._runner.run(QUERY_COMMAND, name=name, stdin=text)
            return msgspec.json.decode(output, type=kind)
        except msgspec.DecodeError as error:
            raise SchedulerError(f"{name} gave a cut-off or garbled answer ({error})") from None


def read_once(settings: ServerSettings) -> Demand:
    """Waits for every schedd. Raises ConfigError or SchedulerError."""
    with contextlib.closing(Pool(settings)) as pool:
        return pool.read()


def constraint(settings: ServerSettings) -> str:
    """The jobs that are demand, as a ClassAd expression."""
    try:
        import classad2
    except ImportError:
        raise ConfigError("`collector` needs the `htcondor` package, which needs Linux") from None
    parts = [_RUNNABLE]
    if settings.job_user:
        user = classad2.quote(settings.job_user)
        parts.append(f"Owner =?= {user} || User =?= {user}")
    if text := (settings.job_constraint or "").strip():
        try:
            parts.append(repr(classad2.ExprTree(text)))
        except (classad2.ClassAdException, ValueError):
            raise ConfigError(
                f"`job_constraint` is not a ClassAd expression: {text!r}; "
                "try it with `condor_q -constraint`"
            ) from None
    return " && ".join(f"({part})" for part in parts)


def _brief(notes: list[str]) -> list[str]:
    if len(notes) > MAX_NOTES:
        notes = [*notes[: MAX_NOTES - 1], f"and {len(notes) - MAX_NOTES + 1} more notes"]
    return [printable(note)[:MAX_TEXT] for note in notes]
