"""`glideway rank`."""

from pathlib import Path

import click

from glideway.cli import options, output, tables
from glideway.cli.remote import ask
from glideway.common.config.units import format_duration, parse_duration, parse_size
from glideway.common.messages.names import check_name
from glideway.common.messages.ranking import Dataset, Estimate, JobQuery, RankCall, Ranking
from glideway.common.text import printable


def _dataset(text: str) -> Dataset:
    store, _, size = text.rpartition("=")
    if not store:
        raise ValueError(f'{text!r} names no store; write STORE=SIZE, as in "s3-eu=20GB"')
    return Dataset(printable(store), parse_size(size) << 20)


@click.command()
@click.argument("candidates", nargs=-1, type=check_name, metavar="[CANDIDATE]...")
@click.option("--tool", type=printable, metavar="ID", help="The job's tool.")
@click.option("--cpus", type=click.IntRange(1, 10**9), metavar="N", help="The CPUs that it needs.")
@click.option("--memory", type=parse_size, metavar="SIZE", help='Its memory, such as "8 GB".')
@click.option("--gpus", type=click.IntRange(0, 10**9), metavar="N", help="The GPUs that it needs.")
@click.option("--walltime", type=parse_duration, metavar="TIME", help="Its requested time limit.")
@click.option(
    "--dataset",
    "datasets",
    type=_dataset,
    multiple=True,
    metavar="STORE=SIZE",
    help="An input's object store and size; repeat the flag for each input.",
)
@click.option("--dry-run", is_flag=True, help="Do not count this job in later rankings.")
@options.calls_server
@options.as_json
def rank(
    candidates: tuple[str, ...],
    tool: str | None,
    cpus: int | None,
    memory: int | None,
    gpus: int | None,
    walltime: float | None,
    datasets: tuple[Dataset, ...],
    dry_run: bool,
    config: Path | None,
    as_json: bool,
    **flags: object,
) -> None:
    """Show where a job would finish soonest.

    The candidates are sites or destinations; by default, all of them. Needs a reader's token.
    """
    job = JobQuery(tool, cpus, memory, gpus, walltime, list(datasets))
    ranking = ask(config, flags, "rank", RankCall(job, list(candidates) or None, dry_run), Ranking)
    if as_json:
        output.print_json(ranking)
        return
    rows = [
        (each.site, _span(each.wait), _span(each.run), format_duration(each.transfer), each.reason)
        for each in ranking.ranked
    ]
    rows += [(each.site, "-", "-", "-", f"excluded: {each.reason}") for each in ranking.excluded]
    headers = ["Destination", "Wait (p95)", "Run (p95)", "Transfer", "Reason"]
    tables.show(tables.simple_table(headers, rows))


def _span(estimate: Estimate) -> str:
    return f"{format_duration(estimate.p50)} ({format_duration(estimate.p95)})"
