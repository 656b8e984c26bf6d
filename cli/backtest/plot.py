"""Draws a backtest's errors. Needs matplotlib, so it is imported on use."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path

from matplotlib.figure import Figure

from glideway.cli.backtest.scores import Prediction, error

Pairs = Sequence[tuple[float, Prediction]]
_TICKS = {0: "0", 60: "1 min", 600: "10 min", 3600: "1 h", 86400: "1 day", 864000: "10 days"}


def draw(path: Path, predictors: Mapping[str, Pairs]) -> None:
    """Plots each predictor's running score and coverage, and the first one's predictions."""
    figure = Figure(figsize=(14, 4.5), layout="constrained")
    scores, coverage, scatter = figure.subplots(1, 3)
    for name, pairs in predictors.items():
        scores.plot(_running_mean([error(*pair) for pair in pairs]), label=name)
        coverage.plot(_running_mean([100 * (wait <= p95) for wait, (_, p95) in pairs]), label=name)
    scores.set(title="Score so far (lower is better)", xlabel="scored jobs", ylim=(0, None))
    scores.legend()
    coverage.set(title="Waits within the p95 so far, %", xlabel="scored jobs", ylim=(75, 100))
    coverage.axhline(95, color="grey", linestyle=":")

    name, pairs = next(iter(predictors.items()))
    waits, medians = [wait for wait, _ in pairs], [p50 for _, (p50, _) in pairs]
    scatter.scatter(waits, medians, s=4, alpha=0.25, linewidths=0, rasterized=True)
    scatter.set_xscale("symlog", linthresh=60)
    scatter.set_yscale("symlog", linthresh=60)
    for axis in scatter.xaxis, scatter.yaxis:
        axis.set_ticks(list(_TICKS), list(_TICKS.values()))
    ends = 0, max(_TICKS)
    scatter.plot(ends, ends, color="grey", linestyle=":")
    scatter.set(title=name, xlabel="actual wait", ylabel="predicted median")
    figure.savefig(path)


def _running_mean(values: Sequence[float]) -> list[float]:
    return [total / count for count, total in enumerate(accumulate(values), 1)]
