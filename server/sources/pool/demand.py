"""Reads the pool's demand again and again, asking each daemon through a child process."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from glideway.common.config.units import format_duration
from glideway.common.errors import ConfigError, SchedulerError
from glideway.common.htcondor import child
from glideway.common.htcondor.expressions import asked_of_target
from glideway.common.messages.fields import MAX_TEXT
from glideway.common.messages.report import MAX_NOTES
from glideway.common.runner import Runner
from glideway.common.text import printable
from glideway.server.settings import ServerSettings
from glideway.server.sources.pool.classes import merge_classes
from glideway.server.sources.pool.messages import (
    JobClass,
    PoolRequest,
    PoolState,
    Reading,
    ScheddAddress,
    ScheddDemand,
)

T = TypeVar("T")

QUERY_COMMAND = child.module_command("glideway.server.sources.pool.query")
TIMEOUT_SECONDS = 60.0
PATIENCE_SECONDS = 10.0  # after this, a read goes on without a schedd and takes its answer later
PARALLEL_QUERIES = 8
MAX_SLOT_ATTRIBUTES = 1000  # that jobs refer to; the rarest others are undefined in free slots

_RUNNABLE = (
    "JobStatus == 1"
    " && JobUniverse =!= 7 && JobUniverse =!= 9 && JobUniverse =!= 12"  # scheduler, grid, local
    # Only the dedicated scheduler starts these, and only on machines that are set aside for it.
    " && JobUniverse =!= 8 && JobUniverse =!= 11 && WantParallelScheduling =!= true"
    " && GlidewayTag is undefined"  # a glidein, as in a gateway's schedd
    ' && Managed =!= "External"'  # the job router runs a copy in its place
    " && (DeferralTime > time()) =!= true && (JobCoolDownExpiration > time()) =!= true"
)


class Interest(NamedTuple):
    """What the sites make the server look for in the pool."""

    job_attributes: frozenset[str] = frozenset()  # those that their workers' ads refer to
    ended: Mapping[str, int] = {}  # as in their supplies


@dataclass
class _Schedd:
    """One schedd's last answer, and the query of it that is under way."""

    reading: Future[tuple[float, ScheddDemand]] | None = None
    queue: ScheddDemand | None = None
    answered_at: float = 0
    problem: str | None = None

    def collect(self) -> None:
        """Takes the query's answer or error, if it has ended."""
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

    def classes(self, name: str, now: float) -> Iterable[JobClass]:
        """Its classes, aged to now, and with its name in their examples."""
        for each in self.queue.classes if self.queue else ():
            need = replace(each.need, age=round(each.need.age + now - self.answered_at))
            yield replace(each, need=need, example=f"{name}#{each.example}")

    def notes(self, now: float) -> list[str]:
        if not self.problem:
            return self.queue.notes if self.queue else []
        if not self.queue:
            return [f"its jobs are not counted: {self.problem}"]
        age = format_duration(now - self.answered_at)
        return [f"its answer of {age} ago still counts: {self.problem}"]


class Pool:
    """The pool as a source of demand. A failing schedd's last answer counts for a while."""

    def __init__(self, settings: ServerSettings) -> None:
        self.problem: str | None = None  # why the last read failed
        self._settings = settings
        self._constraint = constraint(settings)
        self._runner = Runner(TIMEOUT_SECONDS, timeout_setting=None)
        self._schedds: dict[str, _Schedd] = {}
        self._slot_attributes: set[str] = set()  # those that the last reading's jobs refer to
        self._sampled_at: dict[str, float] = {}
        self._hurry = asyncio.Event()
        # Schedds that hang have threads of their own, so that the others never queue behind them.
        self._healthy = ThreadPoolExecutor(PARALLEL_QUERIES, "schedd")
        self._failing = ThreadPoolExecutor(PARALLEL_QUERIES, "failing-schedd")

    def unread_schedds(self) -> list[str]:
        """Returns the schedds that fail, and of which no answer counts in the demand."""
        schedds = self._schedds.copy()  # a read may be changing them in another thread
        return sorted(name for name, each in schedds.items() if each.problem and not each.queue)

    async def watch(
        self, on_reading: Callable[[Reading], None], interest: Callable[[], Interest] = Interest
    ) -> None:
        """Passes each reading to `on_reading` until it is cancelled, and then calls `close`."""
        patience = min(PATIENCE_SECONDS, self._settings.demand_max_age / 3)
        with contextlib.closing(self):
            while True:
                began = time.monotonic()
                due = began + self._settings.demand_interval
                self._hurry.clear()
                try:
                    reading = await asyncio.to_thread(self.read, patience, interest())
                except SchedulerError as error:
                    self.problem = printable(str(error))
                else:
                    self.problem = None
                    on_reading(reading)
                # However often it is hurried, the pool rests for as long as it was read.
                await asyncio.sleep(min(time.monotonic() - began, due - time.monotonic()))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(due - time.monotonic()):
                        await self._hurry.wait()

    def hurry(self) -> None:
        """Brings the next reading forward."""
        self._hurry.set()

    def read(self, patience: float | None = None, interest: Interest | None = None) -> Reading:
        """Reads the pool, and waits up to `patience` seconds for the schedds (None: for all).

        Blocks. Raises SchedulerError if the collector fails.
        """
        known = self._slot_attributes
        reading = self._read(patience, interest or Interest())
        if reading.state.free and not known >= self._slot_attributes:
            samples = reading.state.samples
            reading = self._read(patience, interest or Interest())  # with what new jobs refer to
            reading.state.samples[:0] = samples
        return reading

    def close(self) -> None:
        """Tells the running queries to end, and does not wait for them."""
        self._runner.stop()

    def _read(self, patience: float | None, interest: Interest) -> Reading:
        # Slots come first: a job that starts meanwhile then lowers demand, and never raises it.
        state = self._read_collector(interest.ended)
        asked = asked_of_target(group.ad for group in state.free if group.ad)
        asked |= interest.job_attributes
        self._read_schedds(state.schedds, asked, patience)
        now = time.monotonic()
        self._forget(now, {address.name for address in state.schedds})
        classes, notes = merge_classes(
            each for name, schedd in self._schedds.items() for each in schedd.classes(name, now)
        )
        uses = Counter(name for each in classes for name in asked_of_target([each.ad]))
        self._slot_attributes = {name for name, _ in uses.most_common(MAX_SLOT_ATTRIBUTES)}
        if not state.schedds:
            notes.append("the collector lists no schedd")
        for name, schedd in sorted(self._schedds.items()):
            notes += [f"schedd {name}: {note}" for note in schedd.notes(now)]
        return Reading(time.time(), state, classes, asked, _within_limits(notes))

    def _read_collector(self, ended: Mapping[str, int]) -> PoolState:
        request = PoolRequest(
            self._settings.collector,
            attributes=self._slot_attributes,
            ended=dict(ended),
            sampled_at=self._sampled_at,
        )
        state, now = self._ask(request, PoolState), time.time()
        self._sampled_at = {group: at for group, at in self._sampled_at.items() if now - at < 86400}
        self._sampled_at |= {sample.group: now for sample in state.samples}
        return state

    def _read_schedds(
        self, addresses: list[ScheddAddress], asked: set[str], patience: float | None
    ) -> None:
        started = []
        for address in addresses:
            schedd = self._schedds.setdefault(address.name, _Schedd())
            schedd.collect()
            if not schedd.reading:
                threads = self._failing if schedd.problem else self._healthy
                schedd.reading = threads.submit(self._read_queue, address, asked)
                started.append(schedd.reading)
        done, late = wait(started, patience)
        if not done and not any(each.queue or each.problem for each in self._schedds.values()):
            wait(late, return_when="FIRST_COMPLETED")  # else a slow start would read as no demand
        for schedd in self._schedds.values():
            schedd.collect()

    def _forget(self, now: float, listed: set[str]) -> None:
        """Drops answers that are too old, and then the schedds that have left the pool."""
        for name, schedd in list(self._schedds.items()):
            if name not in listed:
                schedd.problem = "the collector no longer lists it"
            if schedd.problem and now - schedd.answered_at > self._settings.demand_max_age:
                schedd.queue = None
            if name not in listed and not schedd.queue:
                del self._schedds[name]

    def _read_queue(self, address: ScheddAddress, asked: set[str]) -> tuple[float, ScheddDemand]:
        request = PoolRequest(schedd=address, constraint=self._constraint, attributes=asked)
        queue = self._ask(request, ScheddDemand)
        return time.monotonic(), queue

    def _ask(self, request: PoolRequest, answer_type: type[T]) -> T:
        name = "the query of its jobs" if request.schedd else "the query of the collector"
        return child.ask(self._runner, QUERY_COMMAND, request, answer_type, name=name)


def read_once(settings: ServerSettings) -> Reading:
    """Reads the pool once, waiting for every schedd. Raises ConfigError or SchedulerError."""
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


def _within_limits(notes: list[str]) -> list[str]:
    if len(notes) > MAX_NOTES:
        notes = [*notes[: MAX_NOTES - 1], f"and {len(notes) - MAX_NOTES + 1} more notes"]
    return [printable(note)[:MAX_TEXT] for note in notes]
