"""Spare copies of the ledger, and the admin's notes of what was spent, which wait beside them.

A site with a budget keeps one copy inside its state folder, and one under the account's XDG state
folder. So neither a lost file nor a lost state folder refills a budget.
"""

import contextlib
import hashlib
import logging
import os
import time
from pathlib import Path

import msgspec

from glideway.client.glideins import ledger
from glideway.client.glideins.budgets.spending import Budget, budgets_of
from glideway.client.glideins.ledger import Ledger
from glideway.client.settings import ClientSettings
from glideway.common.config.loader import default_state_dir
from glideway.common.errors import StateError
from glideway.common.messages.budgets import Hours
from glideway.common.storage.sqlite import explained, make_private_folder, write_atomically

log = logging.getLogger(__name__)
FOLDER = "budget"  # in the state folder


class SpentNote(msgspec.Struct):
    """What an admin says has been spent of one budget."""

    budget: Budget  # as the command read it; a running client may have older settings
    hours: Hours


def folders(settings: ClientSettings) -> tuple[Path, Path]:
    """The folders of the copies: inside the state folder, and outside it."""
    key = f"{settings.required_site()} {settings.state_dir.resolve()}"
    name = hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()[:16]
    return settings.state_dir / FOLDER, default_state_dir("budgets") / name


def load_ledger(settings: ClientSettings) -> Ledger:
    """The site's ledger. If it has a budget, that is the latest of the file and its copies."""
    assert settings.glideins
    spares, is_unusable = {}, False
    # The copies are written last and read first, so none looks newer because a client runs.
    for folder in folders(settings) if budgets_of(settings.glideins) else ():
        try:
            spares[folder] = ledger.load(folder)
        except StateError:
            is_unusable |= os.access(folder, os.F_OK)
    latest = ledger.load(settings.state_dir)
    for folder, spare in spares.items():
        if spare.time and not os.access(folder, os.W_OK):  # so it may be out of date
            is_unusable = True
        elif (spare.time, spare.serial) > (latest.time, latest.serial):
            log.warning("the ledger is missing or out of date, so its copy in %s is used", folder)
            latest = spare
    latest.budgets.had_predecessor |= is_unusable and not latest.time
    return latest


def save_copies(current: Ledger, settings: ClientSettings) -> str | None:
    """Writes the copies, and returns the error if one failed. No outdated copy is left."""
    failure = None
    for folder in folders(settings):
        try:
            make_private_folder(folder)
            ledger.save(current, folder)
        except StateError as error:
            failure = f"no copy of the ledger can be kept in {folder}: {error}"
            _remove(folder / ledger.FILE_NAME)
    return failure


def remove_copies(settings: ClientSettings) -> None:
    for folder in folders(settings):
        _remove(folder / ledger.FILE_NAME)


def write_notes(settings: ClientSettings, notes: list[SpentNote]) -> None:
    """Leaves notes for the client. Raises StateError if the state folder does not take them."""
    name, (inside, outside) = f"spent.{time.time_ns()}.json", folders(settings)
    make_private_folder(settings.state_dir)
    _write(inside / name, notes)
    with contextlib.suppress(StateError):
        _write(outside / name, notes)


def read_notes(settings: ClientSettings) -> dict[str, list[SpentNote]]:
    """The waiting notes by their file's name, the oldest first."""
    found = {}
    readable = [folder for folder in folders(settings) if os.access(folder, os.R_OK)]
    for file in (file for folder in readable for file in folder.glob("spent.*.json")):
        with explained(file), contextlib.suppress(FileNotFoundError):
            found[file.name] = msgspec.json.decode(file.read_bytes(), type=list[SpentNote])
    return dict(sorted(found.items()))


def remove_notes(settings: ClientSettings, names: list[str]) -> None:
    for folder in folders(settings):
        for name in names:
            _remove(folder / name)


def _write(file: Path, notes: list[SpentNote]) -> None:
    make_private_folder(file.parent)
    with explained(file):
        write_atomically(file, msgspec.json.encode(notes))


def _remove(file: Path) -> None:
    with contextlib.suppress(OSError):
        file.unlink()
