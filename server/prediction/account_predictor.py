"""Refines a site's predicted wait for the jobs of the router's account.

Fair share and limits per user make one account's waits differ from the others'.
docs/operator/prediction.md has the method.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import expm1
from typing import Self

from msgspec import Struct, field

from glideway.common.messages.account import AccountJobs, AccountStart, Arrival
from glideway.server.prediction import saved
from glideway.server.prediction.account_features import FEATURES, AccountState, Sent, describe
from glideway.server.prediction.model import LONGEST, Margin, Regression, median_of
from glideway.server.prediction.predictor import AMPLE, Budget, Predictor, bounded
from glideway.server.prediction.queue_state import level

FORMAT = 1  # raise it with any change to the state or to the meaning of a feature
_UNTRAINED = (0.6, 0.2, 0.1), (0.7, 0.2, 0.2)  # in each case, the weights of the three estimates
_FIRST_MARGIN = 3
_VECTOR = struct.Struct(f"<{FEATURES}f")
_EXAMPLE_BYTES = 250  # in memory
_SLACK = 120  # seconds by which two reports may disagree on when a job arrived


class _Example(Struct, array_like=True, gc=False):
    """What was predicted for a job that has arrived, kept until it starts."""

    key: tuple[float, int]  # its `submitted_at` and walltime
    ahead: int  # how many jobs with the same key arrived before it, and have not started
    arrival: float
    case: int
    features: bytes
    median: float
    margin: float


def _untrained() -> list[Regression]:
    return [Regression([*first, *[0.0] * (FEATURES - len(first))]) for first in _UNTRAINED]


class _State(Struct, array_like=True):
    """All that is saved of an account's predictor."""

    time: float = 0
    account: AccountState = field(default_factory=AccountState)
    examples: list[_Example] = []
    medians: list[Regression] = field(default_factory=_untrained)
    margin: Margin = field(default_factory=lambda: Margin(_FIRST_MARGIN))


class AccountPredictor:
    """Learns one account's waits at one site or partition. Predicting teaches it nothing."""

    def __init__(self, site: Predictor) -> None:
        self._site, self._state = site, _State()

    @property
    def history_bytes(self) -> int:
        return len(self._state.examples) * _EXAMPLE_BYTES

    def drop_past(self) -> None:
        """Drops all that has a time, and keeps what the model has learnt."""
        self._state = _State(medians=self._state.medians, margin=self._state.margin)

    def observe(self, time: float, jobs: AccountJobs | None, budget: Budget = AMPLE) -> None:
        """Takes in a report's summary of the account, or None if it has none.

        Call it before the site's predictor sees that report, which the jobs that arrived did not.
        """
        state = self._state
        if not time >= state.time:
            return
        state.time = time
        if not jobs:
            state.account.jobs, state.examples = None, []
            return
        state.examples += self._examples(jobs.arrivals, budget.starts_per_report)
        if jobs.starts:
            self._learn(jobs.starts)
        if jobs.arrivals:
            self._prune(time - jobs.max_idle_time - _SLACK, budget.history_bytes // _EXAMPLE_BYTES)
        state.account.update(time, jobs)

    def predict(
        self, cpus: int, gpus: int, walltime: float, now: float, sent: Sent
    ) -> tuple[float, float] | None:
        """Returns the p50 and the p95 of the wait in seconds, or None before any report.

        They are the site's own until a job of the account has been seen to wait or to start.
        """
        state, account = self._state, self._state.account
        if account.jobs and (account.recent or account.jobs.idle):
            job = bounded(cpus), bounded(gpus), bounded(walltime)
            if described := self._describe(job, now, Sent(*map(bounded, sent))):
                median = median_of(state.medians[described[0]].weights, described[1])
                return 60 * expm1(median), 60 * expm1(median + state.margin.above(median))
        return self._site.predict(cpus, gpus, walltime, now)

    def dump(self) -> bytes:
        return saved.dump(self._state, FORMAT)

    @classmethod
    def load(cls, data: bytes, site: Predictor) -> Self:
        """Reads what `dump` wrote. Raises StateError if it is damaged, or in another format."""
        predictor = cls(site)
        predictor._state = saved.load(data, _State, FORMAT)
        return predictor

    def _describe(
        self, job: tuple[int, int, int], now: float, sent: Sent
    ) -> tuple[int, list[float]] | None:
        account, queue = self._state.account, self._site.queue_state()
        if not (account.jobs and queue and (wait := self._site.predict(*job, now))):
            return None
        now = queue.time + bounded(now - queue.time)
        return describe(queue, level(wait[0]), account, sent, job, now)

    def _examples(self, arrivals: Sequence[Arrival], most: int) -> Iterator[_Example]:
        """Predicts the waits of an evenly spaced choice of the jobs, as if each was just sent."""
        state = self._state
        total = sum(arrival.count for arrival in arrivals)
        count = min(total, most)
        chosen = [(2 * index + 1) * total // (2 * count) for index in reversed(range(count))]
        before = Sent()
        same_key: dict[tuple[float, int], int] = defaultdict(int)
        for arrival in arrivals:
            key, time = (arrival.submitted_at, arrival.walltime), state.time - arrival.ago
            job = arrival.cpus, arrival.gpus, arrival.walltime
            while chosen and chosen[-1] < before.jobs + arrival.count:
                place = chosen.pop() - before.jobs
                if described := self._describe(job, time, before.plus(place, arrival.cpus)):
                    case, features = described
                    median = median_of(state.medians[case].weights, features)
                    packed, margin = _VECTOR.pack(*features), state.margin.above(median)
                    yield _Example(key, same_key[key] + place, time, case, packed, median, margin)
            before = before.plus(arrival.count, arrival.cpus)
            same_key[key] += arrival.count

    def _learn(self, starts: Sequence[AccountStart]) -> None:
        """Trains on the examples whose jobs started. Equal jobs are taken to start in order."""
        state = self._state
        by_key = defaultdict(list)
        for example in state.examples:
            by_key[example.key].append(example)
        for start in starts:
            wait = min(LONGEST, level(start.wait))
            for example in by_key.get((start.submitted_at, start.walltime), ()):
                if 0 <= example.ahead < start.count:
                    state.margin.learn(example.margin, example.median, wait)
                    state.medians[example.case].learn(list(_VECTOR.unpack(example.features)), wait)
                example.ahead = max(-1, example.ahead - start.count)
        state.examples = [example for example in state.examples if example.ahead >= 0]

    def _prune(self, oldest_arrival: float, most: int) -> None:
        """Drops the examples of jobs that left the queue unstarted, then thins out to `most`."""
        examples = [each for each in self._state.examples if each.arrival >= oldest_arrival]
        while len(examples) > max(1, most):
            examples = examples[::2]
        self._state.examples = examples
