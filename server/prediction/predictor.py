"""The wait of a job at one site or partition."""

import random
import zlib
from collections.abc import Sequence
from math import expm1
from typing import NamedTuple, Self

from msgspec import DecodeError, Struct, field, msgpack

from glideway.common.errors import StateError
from glideway.common.messages.fields import MAX_COUNT
from glideway.common.messages.job_events import Start
from glideway.common.messages.report import Section
from glideway.server.prediction.features import CASES, OPEN, describe
from glideway.server.prediction.history import History, TrainingSample
from glideway.server.prediction.model import LONGEST, Margin, Regression, median_of
from glideway.server.prediction.queue_state import (
    QueueState,
    Recent,
    level,
    queue_state_of,
    remember,
)

FORMAT = 1  # raise it with any change to the state or to the meaning of a feature
_MAX_ANSWERS = 64
_SAMPLE_EVERY = 600  # seconds between the moments kept of a site that shows no arrivals


class Budget(NamedTuple):
    """What a predictor may use. Less than AMPLE costs accuracy at a busy site."""

    history_bytes: int
    lessons: int  # starts learned from in one report


AMPLE = Budget(history_bytes=120_000, lessons=16)


def _untrained() -> list[Regression]:
    # Once there is room and nobody waits, the waits of a busier time say little.
    return [Regression.untrained(0.1 if case == OPEN else 0.5) for case in range(CASES)]


class _State(Struct, array_like=True):
    time: float = 0
    section: Section | None = None
    recent: list[Recent] = []
    history: History = field(default_factory=History)
    medians: list[Regression] = field(default_factory=_untrained)
    margin: Margin = field(default_factory=Margin)


class Predictor:
    """Learns from the reports of one site or partition. Asking it changes no later answer."""

    def __init__(self) -> None:
        self._state = _State()
        self._situation: QueueState | None = None
        self._answers: dict[tuple[int, int, float, float], tuple[float, float]] = {}

    @property
    def history_bytes(self) -> int:
        return self._state.history.size

    def observe(
        self, time: float, section: Section, starts: Sequence[Start], budget: Budget = AMPLE
    ) -> None:
        state = self._state
        if not time >= state.time:
            return
        arrivals = _shows_arrivals(section, time - state.time)
        if arrivals:
            self._keep_moment()
        if starts or section.jobs or section.glideins or state.section:
            state.time, state.section = time, section
        self._situation = None
        self._answers.clear()
        if starts:
            self._learn(starts, budget.lessons)
        if starts or arrivals:
            queue = section.jobs or section.glideins
            oldest_arrival = time - ((queue and queue.max_idle_time) or 0)
            state.history.prune(time, oldest_arrival, budget.history_bytes)

    def predict(
        self, cpus: int, gpus: int, walltime: float, now: float
    ) -> tuple[float, float] | None:
        """The p50 and the p95, in seconds. A walltime of 0 is unknown."""
        state = self._state
        question = cpus, gpus, walltime, (now - state.time) // 60
        if answer := self._answers.get(question):
            return answer
        if not (situation := self._current()):
            return None
        job = _bounded(cpus), _bounded(gpus), _bounded(walltime)
        case, features = describe(situation, *job, _bounded(question[-1]))
        median = median_of(state.medians[case].weights, features)
        if len(self._answers) >= _MAX_ANSWERS:
            self._answers.clear()
        answer = 60 * expm1(median), 60 * expm1(median + state.margin.above(median))
        self._answers[question] = answer
        return answer

    def dump(self) -> bytes:
        body = msgpack.encode(self._state)
        return _header(body) + body

    @classmethod
    def load(cls, data: bytes) -> Self:
        """Raises StateError if the data is damaged, or in another release's format."""
        header, body = data[:5], data[5:]
        if header != _header(body):
            raise StateError("a saved wait predictor is damaged, or from another release")
        predictor = cls()
        try:
            predictor._state = msgpack.decode(body, type=_State)
        except DecodeError as error:
            raise StateError(f"a saved wait predictor cannot be read: {error}") from None
        return predictor

    def _current(self) -> QueueState | None:
        state = self._state
        if state.section and not self._situation:
            self._situation = queue_state_of(state.time, state.section, state.recent)
        return self._situation

    def _keep_moment(self) -> None:
        if situation := self._current():
            weights = [regression.weights for regression in self._state.medians]
            self._state.history.add(TrainingSample(situation, weights, self._state.margin))

    def _learn(self, starts: Sequence[Start], most: int) -> None:
        state, count = self._state, min(len(starts), AMPLE.lessons)
        sample = [starts[index * len(starts) // count] for index in range(count)]
        sample.sort(key=lambda start: -start.ago)
        for start in sample:
            state.recent = remember(state.recent, start, state.time)
        for start in sample if count <= most else random.sample(sample, most):
            self._learn_from(start)
        if state.time > max(state.history.times[-1:], default=0) + _SAMPLE_EVERY:
            self._keep_moment()

    def _learn_from(self, start: Start) -> None:
        state = self._state
        arrival = state.time - start.ago - start.wait
        if not (then := state.history.before(arrival, start.wait)):
            return
        minutes = int(arrival - then.situation.time) // 60
        case, features = describe(then.situation, start.cpus, start.gpus, start.walltime, minutes)
        wait = min(LONGEST, level(start.wait))
        state.margin.learn(then.margin, median_of(then.weights[case], features), wait)
        state.medians[case].learn(features, wait)


def _shows_arrivals(section: Section, interval: float) -> bool:
    queue = section.jobs or section.glideins
    if not queue:
        return False
    youngest = queue.min_idle_time if queue.idle else None  # a released job is not `submitted`
    return bool(queue.submitted) or (youngest is not None and youngest < interval)


def _bounded(value: float) -> int:
    return int(min(value, MAX_COUNT)) if value > 0 else 0


def _header(body: bytes) -> bytes:
    return bytes([FORMAT]) + zlib.crc32(body).to_bytes(4)
