"""Predicts a job's wait at one site or partition. docs/operator/prediction.md has the method."""

import random
from collections.abc import Sequence
from math import expm1
from typing import NamedTuple, Self

from msgspec import Struct, field

from glideway.common.messages.fields import MAX_COUNT
from glideway.common.messages.job_events import Start
from glideway.common.messages.report import Section
from glideway.server.prediction import saved
from glideway.server.prediction.features import CASES, FEATURES, OPEN, describe
from glideway.server.prediction.model import LONGEST, Margin, Regression, median_of
from glideway.server.prediction.queue_state import (
    QueueState,
    Recent,
    level,
    queue_state_of,
    remember,
)
from glideway.server.prediction.samples import TrainingSample, TrainingSamples

FORMAT = 1  # raise it with any change to the state or to the meaning of a feature
_MAX_ANSWERS = 64
_SAMPLE_EVERY = 600  # seconds between training samples, if a site's reports show no arrivals


class Budget(NamedTuple):
    """The memory and the work that a predictor may use.

    Less than AMPLE costs accuracy at a busy site.
    """

    history_bytes: int  # for training samples
    starts_per_report: int  # the most job starts that it learns from


AMPLE = Budget(history_bytes=120_000, starts_per_report=16)


def _untrained() -> list[Regression]:
    # If the job fits and no lesser job waits, recent waits say little, so they get less weight.
    trusts = (0.1 if case == OPEN else 0.5 for case in range(CASES))
    return [Regression([1 - trust, trust, *[0.0] * (FEATURES - 2)]) for trust in trusts]


class _State(Struct, array_like=True):
    """All that is saved of a predictor."""

    time: float = 0
    section: Section | None = None
    recent: list[Recent] = []
    history: TrainingSamples = field(default_factory=TrainingSamples)
    medians: list[Regression] = field(default_factory=_untrained)
    margin: Margin = field(default_factory=Margin)


class Predictor:
    """Learns waits from the reports of one site or partition. Predicting teaches it nothing."""

    def __init__(self) -> None:
        self._state = _State()
        self._queue_state: QueueState | None = None
        self._answers: dict[tuple[int, int, float, float], tuple[float, float]] = {}

    @property
    def history_bytes(self) -> int:
        return self._state.history.size

    @property
    def time(self) -> float:
        """The time of the latest report."""
        return self._state.time

    def drop_past(self) -> None:
        """Drops all that has a time, and keeps what the model has learnt."""
        self._state = _State(medians=self._state.medians, margin=self._state.margin)

    def observe(
        self, time: float, section: Section, starts: Sequence[Start], budget: Budget = AMPLE
    ) -> None:
        """Takes in a report's section and job starts. Ignores a report that is out of order."""
        state = self._state
        if not time >= state.time:
            return
        arrivals = _shows_arrivals(section, time - state.time)
        if arrivals:
            self._keep_sample()
        if starts or section.jobs or section.glideins or state.section:
            state.time, state.section = time, section
        self._queue_state = None
        self._answers.clear()
        if starts:
            self._learn(starts, budget.starts_per_report)
        if starts or arrivals:
            queue = section.jobs or section.glideins
            oldest_arrival = time - ((queue and queue.max_idle_time) or 0)
            state.history.prune(time, oldest_arrival, budget.history_bytes)

    def predict(
        self, cpus: int, gpus: int, walltime: float, now: float
    ) -> tuple[float, float] | None:
        """Returns the p50 and the p95 of the wait in seconds, or None before any report.

        A walltime of 0 means unknown.
        """
        state = self._state
        key = cpus, gpus, walltime, (now - state.time) // 60
        if answer := self._answers.get(key):
            return answer
        if not (queue_state := self.queue_state()):
            return None
        job = bounded(cpus), bounded(gpus), bounded(walltime)
        case, features = describe(queue_state, *job, bounded(key[-1]))
        median = median_of(state.medians[case].weights, features)
        if len(self._answers) >= _MAX_ANSWERS:
            self._answers.clear()
        answer = 60 * expm1(median), 60 * expm1(median + state.margin.above(median))
        self._answers[key] = answer
        return answer

    def dump(self) -> bytes:
        return saved.dump(self._state, FORMAT)

    @classmethod
    def load(cls, data: bytes) -> Self:
        """Reads what `dump` wrote. Raises StateError if it is damaged, or in another format."""
        predictor = cls()
        predictor._state = saved.load(data, _State, FORMAT)
        return predictor

    def queue_state(self) -> QueueState | None:
        """Returns the state at the latest report, or None before any."""
        state = self._state
        if state.section and not self._queue_state:
            self._queue_state = queue_state_of(state.time, state.section, state.recent)
        return self._queue_state

    def _keep_sample(self) -> None:
        if queue_state := self.queue_state():
            weights = [regression.weights for regression in self._state.medians]
            self._state.history.add(TrainingSample(queue_state, weights, self._state.margin))

    def _learn(self, starts: Sequence[Start], most: int) -> None:
        """Remembers an evenly spaced choice of the starts, and trains on `most` of them."""
        state, count = self._state, min(len(starts), AMPLE.starts_per_report)
        chosen = [starts[index * len(starts) // count] for index in range(count)]
        chosen.sort(key=lambda start: -start.ago)
        for start in chosen:
            state.recent = remember(state.recent, start, state.time)
        for start in chosen if count <= most else random.sample(chosen, most):
            self._learn_from(start)
        if state.time > max(state.history.times[-1:], default=0) + _SAMPLE_EVERY:
            self._keep_sample()

    def _learn_from(self, start: Start) -> None:
        state = self._state
        arrival = state.time - start.ago - start.wait
        if not (then := state.history.before(arrival, start.wait)):
            return
        minutes = int(arrival - then.queue_state.time) // 60
        case, features = describe(then.queue_state, start.cpus, start.gpus, start.walltime, minutes)
        wait = min(LONGEST, level(start.wait))
        median = median_of(then.weights[case], features)
        state.margin.learn(then.margin.above(median), median, wait)
        state.medians[case].learn(features, wait)


def _shows_arrivals(section: Section, interval: float) -> bool:
    """Returns whether a job has entered the queue in the last `interval` seconds."""
    queue = section.jobs or section.glideins
    if not queue:
        return False
    youngest = queue.min_idle_time if queue.idle else None  # `submitted` omits released jobs
    return bool(queue.submitted) or (youngest is not None and youngest < interval)


def bounded(value: float) -> int:
    """Returns any number, even NaN, as a whole one from 0 to MAX_COUNT."""
    return int(min(value, MAX_COUNT)) if value > 0 else 0
