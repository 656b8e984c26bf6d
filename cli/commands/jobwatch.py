"""`glideway jobwatch`."""

from pathlib import Path

import click

from glideway.client.jobwatch import sampler

_PATH = click.Path(path_type=Path, readable=False)  # users cannot list the drop folder


@click.command()
@click.option("--drop-dir", type=_PATH, required=True, help="The client's `jobwatch_dir`.")
@click.option("--cluster", required=True, help="The cluster's name, to label the samples.")
@click.option(
    "--interval", type=click.IntRange(1, 600), default=10, help="Seconds between samples."
)
@click.option("--lock-file", type=_PATH, required=True, help="Exit when this file is removed.")
def jobwatch(drop_dir: Path, cluster: str, interval: int, lock_file: Path) -> None:
    """Record the resource use of the Slurm job that this runs in.

    Slurm's task prolog starts it for a marked job; see docs/site/job-monitoring.md.
    """
    sampler.run(drop_dir, cluster, interval, lock_file)
