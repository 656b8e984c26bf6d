"""Scores predictions against the logged waits, beside a baseline."""

from bisect import bisect_left
from collections.abc import Sequence
from math import ceil
from statistics import fmean, median

from msgspec import Struct

from glideway.cli.backtest.swf import LoggedJob
from glideway.server.prediction.queue_state import level

Prediction = tuple[float, float]  # p50 and p95
DAY = 86400
_WINDOW = 90 * DAY
WITHIN_MINUTES = 1, 10, 60


class Score(Struct):
    """One predictor's mean error, and the share of waits that were within its p95."""

    score: float
    p95_coverage: float


class Scores(Struct):
    """The result of a backtest. `ratio` is Glideway's score divided by the baseline's."""

    jobs: int
    scored_jobs: int
    glideway: Score | None  # None if the log has no wait times
    baseline: Score | None
    ratio: float | None
    # For "glideway" and "baseline": the share of medians within so many minutes of the actual wait.
    within_minutes: dict[str, dict[int, float]] = {}


def baseline(jobs: Sequence[LoggedJob]) -> list[Prediction]:
    """Returns the median and p95 of the waits in the 90 days before each job's submission day."""
    starts = sorted((job.submit + job.wait, job.wait) for job in jobs if job.wait is not None)
    by_day = {}
    for day in {job.submit // DAY for job in jobs}:
        first, last = (bisect_left(starts, (day * DAY - back,)) for back in (_WINDOW, 0))
        waits = sorted(wait for _, wait in starts[first:last]) or [0]
        by_day[day] = median(waits), waits[ceil(0.95 * len(waits)) - 1]
    return [by_day[job.submit // DAY] for job in jobs]


def scored(
    jobs: Sequence[LoggedJob], predictions: Sequence[Prediction]
) -> list[tuple[float, Prediction]]:
    """Returns the known waits of the last 80% of jobs, each with its prediction."""
    pairs = list(zip(jobs, predictions, strict=True))[len(jobs) // 5 :]
    return [(job.wait, prediction) for job, prediction in pairs if job.wait is not None]


def error(wait: float, prediction: Prediction) -> float:
    """Returns the distance between the predicted median and the actual wait, on a log scale."""
    return abs(level(prediction[0]) - level(wait))


def compare(
    jobs: Sequence[LoggedJob], ours: Sequence[Prediction], base: Sequence[Prediction]
) -> Scores:
    if not (pairs := scored(jobs, ours)):
        return Scores(len(jobs), 0, None, None, None)
    base_pairs = scored(jobs, base)
    mine, theirs = _score(pairs), _score(base_pairs)
    ratio = mine.score / theirs.score if theirs.score else None
    within = {"glideway": _within(pairs), "baseline": _within(base_pairs)}
    return Scores(len(jobs), len(pairs), mine, theirs, ratio, within)


def _within(pairs: Sequence[tuple[float, Prediction]]) -> dict[int, float]:
    return {
        minutes: fmean(abs(p50 - wait) <= 60 * minutes for wait, (p50, _) in pairs)
        for minutes in WITHIN_MINUTES
    }


def _score(pairs: Sequence[tuple[float, Prediction]]) -> Score:
    return Score(
        score=fmean(error(*pair) for pair in pairs),
        p95_coverage=fmean(wait <= p95 for wait, (_, p95) in pairs),
    )
