"""`glideway stop`, `retire` and `resume`. They need neither the server nor a running client.

They talk to the client through files in the state folder. No glidein is submitted while `stopped`
or `retiring` exists. `resumed` asks the client to clear its back-offs, and `removed` lists the
tags of the glideins that were ended.
"""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from time import monotonic, sleep
from typing import NamedTuple

from glideway.client.glideins import ledger
from glideway.client.glideins.accounting import removals
from glideway.client.glideins.hooks import calling
from glideway.client.glideins.ledger import Entry, Ledger
from glideway.client.glideins.logs import Logs, log_folder
from glideway.client.glideins.pool import owner_of
from glideway.client.glideins.tracking import has_started, is_live, is_waiting, our_jobs
from glideway.client.schedulers import resolve
from glideway.client.schedulers.base import Scheduler
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import Job
from glideway.common.errors import StateError
from glideway.common.messages.problems import Code, Problem, problem
from glideway.common.storage.sqlite import explained, make_private_folder
from glideway.common.text import counted, some_of

STOPPED = "stopped by the site's admin; run `glideway resume` to allow glideins again"
RETIRING = "retired by the site's admin; run `glideway resume` to allow glideins again"
_JOBS_NAMED = 10
_CONFIRMATION_PAUSE = 2  # seconds between two readings


class Stopped(NamedTuple):
    """What `remove_all` did."""

    removed: int
    doubtful: list[Job]  # left alone, since they may be another pool's
    through_gateways: bool  # some of the removed ones, whose end needs confirming


class Retirement(NamedTuple):
    """What `retire_all` did."""

    cancelled: int
    asked: int
    unreachable: list[Job]
    doubtful: list[Job]


def is_stopped(state_dir: Path) -> bool:
    return _is_set(state_dir, "stopped")


def set_stopped(state_dir: Path, stopped: bool) -> None:
    _set(state_dir, "stopped", stopped)


def is_retiring(state_dir: Path) -> bool:
    return _is_set(state_dir, "retiring")


def set_retiring(state_dir: Path, retiring: bool) -> None:
    _set(state_dir, "retiring", retiring)


def is_resumed(state_dir: Path) -> bool:
    """Whether `resume` has run, and the client has yet to save a ledger without back-offs."""
    return _is_set(state_dir, "resumed")


def set_resumed(state_dir: Path, resumed: bool) -> None:
    _set(state_dir, "resumed", resumed)


def resume(state_dir: Path) -> None:
    set_resumed(state_dir, True)
    set_stopped(state_dir, False)
    set_retiring(state_dir, False)


def pass_on_order(state_dir: Path, new_dir: Path) -> None:
    """Has a `stop` or `retire` that is in force hold for a site that is added as well."""
    if not is_resumed(new_dir):
        set_stopped(new_dir, is_stopped(new_dir) or is_stopped(state_dir))
        set_retiring(new_dir, is_retiring(new_dir) or is_retiring(state_dir))


def admins_order(state_dir: Path) -> Problem | None:
    """The problem that `stop` or `retire` has caused, if one of them is in force."""
    if is_stopped(state_dir):
        return problem(Code.STOPPED, STOPPED)
    return problem(Code.RETIRING, RETIRING) if is_retiring(state_dir) else None


def remove_all(
    scheduler: Scheduler, ended: set[str] | None = None, *, doubtful_too: bool = False
) -> Stopped:
    """Ends every glidein of the client, waiting or running. Adds their tags to `ended`."""
    time, known, jobs, doubtful = _find_all(scheduler)
    if doubtful_too:
        jobs, doubtful = jobs + doubtful, []
    if jobs:
        _note_removed(scheduler.settings.state_dir, jobs, ended)
        with calling("remove"):
            scheduler.remove(jobs)
        emptied = {tag for tag, entry in known.items() if entry.seen} | {j.label for j in jobs}
        removals.note(scheduler.settings.state_dir, time, jobs, emptied)
    return Stopped(_count(jobs), doubtful, any(job.passage for job in jobs))


def unconfirmed(scheduler: Scheduler, tags: Collection[str]) -> list[Job]:
    """Waits a while for gateways to confirm a removal. Returns the glideins that they have not.

    It does not wait for a gateway that is known to be down.
    """
    deadline = monotonic() + scheduler.settings.command_timeout
    while True:
        with calling("read"):
            jobs = scheduler.read(None).jobs
        left = [job for job in jobs if job.passage and is_live(job) and job.label in tags]
        if all(job.passage and job.passage.silent_since for job in left) or monotonic() > deadline:
            return left
        sleep(_CONFIRMATION_PAUSE)


def retire_all(scheduler: Scheduler, ended: set[str] | None = None) -> Retirement:
    """Cancels the site's waiting glideins, and asks the running ones to retire.

    The waiting ones are asked too, and first, since one may start before it is cancelled.
    The tags of the cancelled ones are added to `ended`.
    """
    time, known, jobs, doubtful = _find_all(scheduler)
    waiting, deaf = list(filter(is_waiting, jobs)), unreachable(jobs, known)
    try:
        if jobs:
            with calling("ask_to_retire"):
                scheduler.ask_to_retire(jobs, log_folder(scheduler.settings))
    finally:
        if waiting:
            _note_removed(scheduler.settings.state_dir, waiting, ended)
            with calling("cancel_pending"):
                scheduler.cancel_pending(waiting)
            removals.note(scheduler.settings.state_dir, time, waiting)
    asked = _count(jobs) - _count(waiting) - _count(deaf)
    return Retirement(_count(waiting), asked, deaf, doubtful)


def unreachable(jobs: Iterable[Job], known: Mapping[str, Entry]) -> list[Job]:
    """The running glideins that are not known to listen for a request to retire."""
    listening = {tag for tag, entry in known.items() if entry.can_retire}
    return [job for job in jobs if has_started(job) and job.label not in listening]


def describe_unreachable(jobs: Sequence[Job]) -> str:
    ids = _ids(jobs)
    return (
        f"these glideins could not be asked to retire, and may take more jobs: {ids}. They run a "
        "`start_script`, come from an older client or a lost ledger, or the scheduler cannot "
        "reach them; wait for their walltime, or end all glideins with `glideway stop`"
    )


def describe_doubtful(jobs: Sequence[Job]) -> str:
    return (
        f"these glideins may be this pool's or another's, so they count against the caps and are "
        f"left alone: {_ids(jobs)}. The ledger does not show that this client submitted them, and "
        "their tags do not name its pool. Wait for them to end or, if no other pool calls the site "
        "by this name, end all glideins with `glideway stop --unknown-pool`"
    )


def take_removed_tags(state_dir: Path) -> list[str]:
    """Returns and forgets the tags that a command ended, so they do not count as failures."""
    tags = _removed_tags(state_dir)
    try:
        (state_dir / "removed").unlink()
    except OSError:
        return []
    return tags


@contextlib.contextmanager
def reaching_all(scheduler: Scheduler) -> Iterator[set[str]]:
    """Goes around `remove_all` or `retire_all`, and raises if they cannot have found every glidein.

    That is so if the ledger has a submission that the queue does not show, and nothing says that it
    has ended. The command may be looking at the wrong scheduler, or run under the wrong account.
    It yields the set to pass as `ended`, since a full disk takes no note of what was ended.
    """
    settings, owner = scheduler.settings, owner_of(scheduler.settings)
    removed, before = set(_removed_tags(settings.state_dir)), _saved_ledger(settings.state_dir)
    yield removed
    left = {
        tag: entry.size
        for tag, entry in before.entries.items()
        if (entry.seen or entry.accepted_as) and entry.size > entry.cancelled and not entry.removed
    }
    tags = (left.keys() & before.own_tags()) - {*removed, *_removed_tags(settings.state_dir)}
    if tags:
        tags -= Logs(log_folder(settings), owner, tags).ended_tags()
    if tags:
        with calling("read"):
            tags -= our_jobs(scheduler.read(before.time), owner, left).keys()
    if tags := tags & _saved_ledger(settings.state_dir).entries.keys():
        raise StateError(
            f"the ledger has {counted(sum(left[tag] for tag in tags), 'glidein')} that the queue "
            f"of {resolve(settings.scheduler)} does not show, such as {min(tags)}, so they may "
            "still run; use the client's account, PATH and `scheduler`. If they have ended, the "
            "client's next cycles take them out of the ledger"
        )


def own_tags_test(settings: ClientSettings) -> Callable[[str], bool] | None:
    """Returns a test for the client's own tags, or None if it serves no pool."""
    if not settings.site or not (owner := owner_of(settings)).mark:
        return None
    known = cache(lambda: _saved_ledger(settings.state_dir).own_tags())  # seldom needed
    return cache(lambda tag: owner.marked(tag) or tag in known())


def _removed_tags(state_dir: Path) -> list[str]:
    try:
        return (state_dir / "removed").read_text(errors="replace").split()
    except OSError:
        return []


def _saved_ledger(state_dir: Path) -> Ledger:
    try:
        return ledger.load(state_dir)
    except StateError:  # the tags are enough to find the pool's glideins
        return Ledger()


def _find_all(scheduler: Scheduler) -> tuple[float, dict[str, Entry], list[Job], list[Job]]:
    """The reading's time, the ledger's entries, the client's glideins, and the doubtful ones."""
    settings = scheduler.settings
    with calling("read"):
        snapshot = scheduler.read(None)  # first, so that the ledger knows all that it shows
    saved, owner = _saved_ledger(settings.state_dir), owner_of(settings)
    found = our_jobs(snapshot, owner, known := saved.own_tags())
    jobs = [job for each in found.values() for job in each if is_live(job)]
    return snapshot.time, saved.entries, jobs, owner.doubtful(snapshot.jobs, known)


def _note_removed(state_dir: Path, jobs: Iterable[Job], ended: set[str] | None) -> None:
    tags = {job.label for job in jobs}
    if ended is not None:
        ended |= tags
    with contextlib.suppress(OSError), (state_dir / "removed").open("a") as note:
        note.writelines(f"{tag}\n" for tag in tags)


def _ids(jobs: Sequence[Job]) -> str:
    return some_of([job.id for job in jobs], _JOBS_NAMED)


def _count(jobs: Iterable[Job]) -> int:
    return sum(job.count for job in jobs)


def _is_set(state_dir: Path, name: str) -> bool:
    with explained(state_dir):
        return (state_dir / name).exists()


def _set(state_dir: Path, name: str, value: bool) -> None:
    make_private_folder(state_dir)
    with explained(state_dir):
        if value:
            (state_dir / name).touch()
        else:
            (state_dir / name).unlink(missing_ok=True)
