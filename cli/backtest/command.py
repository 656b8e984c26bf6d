"""`glideway backtest`."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path

import click
from rich.console import Console
from rich.progress import track

from glideway.cli import options, output, tables
from glideway.cli.backtest.replay import replay
from glideway.cli.backtest.scores import (
    WITHIN_MINUTES,
    Prediction,
    Scores,
    baseline,
    compare,
    scored,
)
from glideway.cli.backtest.swf import WorkloadLog, read_trace
from glideway.common.errors import ConfigError

_FILE = click.Path(path_type=Path, dir_okay=False)
_PLOT_FORMATS = ".png", ".svg", ".pdf"


@click.command()
@click.argument("log", metavar="TRACE", type=_FILE)
@click.option("--predictions", type=_FILE, help="Write each job's predicted wait to this CSV file.")
@click.option("--plot", type=_FILE, help="Draw the scores to this PNG, SVG or PDF file.")
@options.as_json
def backtest(log: Path, predictions: Path | None, plot: Path | None, as_json: bool) -> None:
    """Score the wait predictor on a workload log.

    TRACE is in the Standard Workload Format, plain or gzip. Each job's wait is predicted from what
    the server would have known at its submission, with a report every 60 s. Each job's user plays
    the router's account.
    """
    trace = read_trace(log)
    _check_outputs(log, predictions, plot)
    if trace.undated:
        click.echo(f"Note: left out {trace.undated} jobs that have no submit time", err=True)
    ours, base = _predict(trace), baseline(trace.jobs)
    if predictions:
        rows = (f"{job.number},{a},{b}\n" for job, (a, b) in zip(trace.jobs, ours, strict=True))
        with _writing(predictions), predictions.open("w") as file:
            file.write("job,wait_p50,wait_p95\n")
            file.writelines(rows)
    (output.print_json if as_json else _show)(compare(trace.jobs, ours, base))
    if plot:
        from glideway.cli.backtest.plot import draw

        with _writing(plot):
            draw(plot, {"Glideway": scored(trace.jobs, ours), "baseline": scored(trace.jobs, base)})


def _predict(trace: WorkloadLog) -> list[Prediction]:
    """Returns each job's prediction, rounded as in the CSV file so that both score the same."""
    console = Console(stderr=True)
    steps = replay(trace)
    shown = track(steps, "Replaying", len(trace.jobs), console=console, transient=True)
    return [(round(a, 1), round(b, 1)) for a, b in (shown if console.is_terminal else steps)]


def _check_outputs(log: Path, predictions: Path | None, plot: Path | None) -> None:
    """Checks that the output files can be written before the replay, which can take minutes."""
    if plot and plot.suffix.lower() not in _PLOT_FORMATS:
        raise ConfigError(f"the name of --plot must end in one of {', '.join(_PLOT_FORMATS)}")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise ConfigError(
            "--plot needs matplotlib; in Glideway's clone, run: pip install '.[plot]'"
        )
    if plot and predictions and plot.resolve() == predictions.resolve():
        raise ConfigError("--predictions and --plot name the same file; choose two")
    for path in filter(None, (predictions, plot)):
        with _writing(path):
            if path.exists() and path.samefile(log):
                raise ConfigError(f"{path} is the trace itself; choose another file to write")
            if not os.access(path if path.exists() else path.parent, os.W_OK):
                raise ConfigError(f"cannot write {path}: its folder is missing or not writable")


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def _show(scores: Scores) -> None:
    if not (scores.glideway and scores.baseline):
        click.echo("Nothing to score: the log has no wait times for the last 80% of its jobs.")
        return
    rows = []
    for name, score, within in (
        ("Glideway", scores.glideway, scores.within_minutes["glideway"]),
        ("baseline (90-day median)", scores.baseline, scores.within_minutes["baseline"]),
    ):
        shares = score.p95_coverage, *within.values()
        rows.append((name, f"{score.score:.3f}", *(f"{share:.1%}" for share in shares)))
    bounds = (f"±{minutes} min" for minutes in WITHIN_MINUTES)
    tables.show(tables.simple_table(["Predictor", "Score", "p95 coverage", *bounds], rows))
    ratio = "" if scores.ratio is None else f" Glideway's is {scores.ratio:.2f} of the baseline's."
    click.echo(f"Scored {scores.scored_jobs} of {scores.jobs} jobs; lower is better.{ratio}")
