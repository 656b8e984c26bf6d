"""`glideway local`: the commands of the built-in scheduler."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import msgspec

from glideway.cli import options, output, tables
from glideway.client.schedulers.local.model import JobSpec, LocalJob
from glideway.client.schedulers.local.queue import LocalQueue
from glideway.client.schedulers.local.settings import LocalSettings
from glideway.client.settings import ClientSettings
from glideway.common.config.loader import load
from glideway.common.config.units import format_duration, parse_duration, parse_size
from glideway.common.errors import SchedulerError
from glideway.common.messages.fields import MAX_COUNT, MAX_NAME
from glideway.common.messages.report import Resources

_COLUMNS = ("ID", "Name", "State", "CPUs", "Memory (MB)", "GPUs", "Ran for", "Exit code")
_job_ids = click.argument(
    "ids", nargs=-1, required=True, type=click.IntRange(1, MAX_COUNT), metavar="ID..."
)


def _with_queue(command: Callable[..., None]) -> Callable[..., None]:
    @options.state_dir
    @options.config
    @functools.wraps(command)
    def run(state_dir: str | None, config: Path | None, **flags: Any) -> None:
        settings = load(ClientSettings, config, {"state_dir": state_dir})
        command(LocalQueue(settings.state_dir, settings.table(LocalSettings)), **flags)

    return run


@click.group()
def local() -> None:
    """Queue and run jobs on this machine."""


@local.command(context_settings={"allow_interspersed_args": False})
@_with_queue
@click.option("--cpus", type=click.IntRange(1), default=1, metavar="N", help="CPUs for each job.")
@click.option(
    "--memory",
    type=parse_size,
    default="0",
    metavar="SIZE",
    help='Memory for each job, such as "2 GB".',
)
@click.option("--gpus", type=click.IntRange(0), default=0, metavar="N", help="GPUs for each job.")
@click.option(
    "--walltime", type=parse_duration, metavar="TIME", help='The time limit, such as "20m".'
)
@click.option("--name", help="The job's name; by default the program's name.")
@click.option("--hold", is_flag=True, help="Hold the job until `glideway local release`.")
@click.option("--count", type=click.IntRange(1), default=1, metavar="N", help="Number of jobs.")
@click.argument("command", nargs=-1, required=True)
def submit(
    queue: LocalQueue,
    cpus: int,
    memory: int,
    gpus: int,
    walltime: float | None,
    name: str | None,
    hold: bool,
    count: int,
    command: tuple[str, ...],
) -> None:
    """Queue COMMAND and print the id of each job.

    It runs in this folder, with this environment and GLIDEWAY_LOCAL_JOB_ID. Its output goes to
    local/jobs/ID.out in the state folder.
    """
    spec = JobSpec(
        command=command,
        name=name or "".join(filter(str.isprintable, Path(command[0]).name))[:MAX_NAME],
        resources=Resources(cpus, memory, gpus),
        walltime=walltime,
    )
    click.echo("\n".join(map(str, queue.submit(spec, count=count, hold=hold))))


@local.command("list")
@_with_queue
@options.as_json
def list_jobs(queue: LocalQueue, as_json: bool) -> None:
    """Show the queued jobs, and those that ended recently."""
    _, jobs = queue.read(ended_since=0)
    if as_json:
        output.print_json({"jobs": [_record(queue, job) for job in jobs]})
    elif jobs:
        tables.show(tables.simple_table(_COLUMNS, map(_cells, jobs)))
    else:
        click.echo(f"No jobs in {queue.folder}.")


@local.command()
@_with_queue
@_job_ids
def release(queue: LocalQueue, ids: tuple[int, ...]) -> None:
    """Let held jobs start."""
    _fail_for(set(ids) - set(queue.release(ids)), "not held")


@local.command()
@_with_queue
@_job_ids
def cancel(queue: LocalQueue, ids: tuple[int, ...]) -> None:
    """Remove waiting jobs, and end running ones with their children."""
    _fail_for(set(ids) - set(queue.cancel(ids)), "not in the queue")


def _fail_for(ids: set[int], problem: str) -> None:
    if ids:
        listed = ", ".join(map(str, sorted(ids)))
        raise SchedulerError(f"{problem}: job {listed}; see `glideway local list`")


def _record(queue: LocalQueue, job: LocalJob) -> dict[str, object]:
    record = msgspec.structs.asdict(job)
    del record["token"], record["stopping_at"]
    return record | {"output": str(queue.output_file(job.id)) if job.started_at else None}


def _cells(job: LocalJob) -> list[str]:
    ran = format_duration(job.ended_at - job.started_at) if job.ended_at and job.started_at else ""
    state = job.outcome if job.ended_at else job.state
    cells = (job.id, job.name, state, job.cpus, job.memory_mb, job.gpus, ran, job.exit_code)
    return ["" if cell is None else str(cell) for cell in cells]
