"""`glideway stop` and `glideway resume`. They need neither the server nor a running client.

They talk to the client through two files in the state folder. No glidein is submitted while
`stopped` exists, and `removed` lists the tags of the glideins that were ended.
"""

import contextlib
from pathlib import Path

from glideway.client.glideins import ledger
from glideway.client.glideins.tracking import our_jobs
from glideway.client.schedulers.base import Scheduler
from glideway.client.snapshot import State
from glideway.common.errors import StateError
from glideway.common.storage.sqlite import explained, make_private_folder

STOPPED = "stopped by the site's admin; run `glideway resume` to allow glideins again"


def is_stopped(state_dir: Path) -> bool:
    with explained(state_dir):
        return (state_dir / "stopped").exists()


def set_stopped(state_dir: Path, stopped: bool) -> None:
    make_private_folder(state_dir)
    with explained(state_dir):
        if stopped:
            (state_dir / "stopped").touch()
        else:
            (state_dir / "stopped").unlink(missing_ok=True)


def remove_all(scheduler: Scheduler) -> int:
    """Ends every glidein of the site, waiting or running. Returns how many there were."""
    settings = scheduler.settings
    try:
        known = ledger.load(settings.state_dir).entries
    except StateError:  # the site's tag prefix is enough to find its glideins
        known = {}
    found = our_jobs(scheduler.read(None), settings.required_site(), known)
    jobs = [job for each in found.values() for job in each if job.state is not State.ENDED]
    if jobs:
        with contextlib.suppress(OSError), (settings.state_dir / "removed").open("a") as note:
            note.writelines(f"{tag}\n" for tag in found)
        scheduler.remove(jobs)
    return sum(job.count for job in jobs)


def take_removed_tags(state_dir: Path) -> list[str]:
    """Returns and forgets the tags that `remove_all` ended, so they do not count as failures."""
    file = state_dir / "removed"
    try:
        tags = file.read_text(errors="replace").split()
        file.unlink()
    except OSError:
        return []
    return tags
