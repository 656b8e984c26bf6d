"""Which pool a client serves, and so which of the account's glideins are its own.

A pool's mark stands in every tag. It comes from the settings alone, so it outlives the state
folder. One half stands for where the workers go, and the other for where the demand comes from.
"""

import logging
import re
from collections.abc import Container, Iterable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from glideway.client.settings import ClientSettings
from glideway.client.snapshot import Job, State
from glideway.common.allocation.tags import digest, pool_of, tag_prefix
from glideway.common.config.loader import default_state_dir
from glideway.common.errors import ConfigError
from glideway.common.storage.sqlite import explained, write_atomically

log = logging.getLogger(__name__)
FILE_NAME = "pool.json"
_HALF = 5
_MARKS_KEPT = 10
_COLLECTOR_DEFAULTS = re.compile(r"\.?(:9618)?(\?sock=collector)?\Z|\.(?=:\d)")


class Served(Struct):
    """The file pool.json: the marks that a state folder's client has had, the latest last."""

    marks: list[str] = []
    since: float | None = None  # when it began to serve the latest, by the scheduler's clock
    folder: int = 0  # the state folder's inode, which changes if the folder is copied


@dataclass(frozen=True)
class Owner:
    """Tells a client's glideins from those of other pools that call the site by the same name."""

    site: str
    mark: str | None  # None if neither the settings nor the state folder name a pool
    former: tuple[str, ...] = ()
    since: float | None = None

    def marked(self, tag: str) -> bool:
        """Whether the tag itself says that it is ours."""
        return tag.startswith(tag_prefix(self.site)) and pool_of(tag) == self.mark

    def owns(self, tag: str, known: Container[str]) -> bool:
        """Whether the tag is surely ours. `known` holds the tags that the ledger vouches for."""
        return tag in known or self.marked(tag)

    def may_own(self, tag: str) -> bool:
        """Whether this client may have made the tag as the first release, or at other addresses."""
        other, mark = pool_of(tag), self.mark
        return tag.startswith(tag_prefix(self.site)) and (
            not other or not mark or other in self.former or _share_a_half(other, mark)
        )

    def doubtful(self, jobs: Iterable[Job], known: Container[str]) -> list[Job]:
        """The glideins that may be ours or another pool's. They are counted, and never changed.

        One that was submitted while this client served its pool is another client's.
        """
        return [
            job
            for job in jobs
            if job.own
            and job.state is not State.ENDED
            and not self.owns(job.label, known)
            and self.may_own(job.label)
            and (self.since is None or job.submitted_at <= self.since)
        ]


def mark_of(settings: ClientSettings) -> str | None:
    """The mark of the pool that the settings describe, or None if they start no glideins."""
    if not (glideins := settings.glideins):
        return None
    workers = _first_collector(glideins.collector or "")
    if glideins.pool:
        workers = demand = f"pool {glideins.pool.lower()}"
    elif glideins.demand_file:
        joins = workers or _place(glideins.start_script or Path())
        demand = f"{_place(glideins.demand_file)} {joins}"
    else:
        demand = _address(settings.servers[0])
    return digest(workers or demand, _HALF) + digest(demand, _HALF)


def owner_of(settings: ClientSettings) -> Owner:
    """The owner by the settings. Without [glideins], it serves the state folder's last pool."""
    served = _load(settings.state_dir)
    latest = served.marks[-1] if served.marks else None
    mark = mark_of(settings) or latest
    since = served.since if mark == latest else None
    return Owner(settings.required_site(), mark, tuple(served.marks), since)


def note_serving(settings: ClientSettings, now: float) -> Owner:
    """Records that the client serves the pool of its settings, and returns the owner."""
    mark, before = mark_of(settings), _load(settings.state_dir).marks
    if mark and before[-1:] != [mark]:
        if before:
            log.warning(
                "the pool's name or addresses have changed. If instead two pools' clients share "
                "%s, give each a `state_dir` of its own",
                settings.state_dir,
            )
        marks = [*(each for each in before if each != mark), mark][-_MARKS_KEPT:]
        file = settings.state_dir / FILE_NAME
        with explained(file):
            served = Served(marks, now, settings.state_dir.stat().st_ino)
            write_atomically(file, msgspec.json.encode(served))
    return owner_of(settings)


def check_state_dir(settings: ClientSettings) -> None:
    """Raises ConfigError if a default or copied state folder is that of another pool's client.

    The folder's lock does not show this to clients that cron runs in turn, or to `glideway stop`.
    """
    folder, mark, served = settings.state_dir, mark_of(settings), _load(settings.state_dir)
    if not mark or not served.marks or _share_a_half(mark, served.marks[-1]):
        return
    default = default_state_dir("client")
    if default in (folder, folder.parent.parent) or folder.stat().st_ino != served.folder:
        raise ConfigError(
            f"{folder} holds the state of another pool's client; give this one an empty "
            "`state_dir` of its own or, if only the pool's name or addresses have changed, remove "
            f"{FILE_NAME}"
        )


def _share_a_half(one: str, other: str) -> bool:
    return one[:_HALF] == other[:_HALF] or one[_HALF:] == other[_HALF:]


def _first_collector(collectors: str) -> str:
    """The first address in a COLLECTOR_HOST, without what HTCondor assumes anyway."""
    first = next(iter(collectors.lower().replace(",", " ").split()), "")
    return _COLLECTOR_DEFAULTS.sub("", first.strip("<>"))


def _address(server: str) -> str:
    """A server's URL, in a form that is the same with and without TLS."""
    url = urlsplit(server)
    port = "" if url.port in (None, 80, 443) else url.port
    return f"{(url.hostname or '').rstrip('.')}:{port}{url.path.rstrip('/')}"


def _place(file: Path) -> str:
    """A file's full path. The file itself may be a link that is pointed elsewhere at times."""
    return str(file.parent.resolve() / file.name)


def _load(state_dir: Path) -> Served:
    try:
        return msgspec.json.decode((state_dir / FILE_NAME).read_bytes(), type=Served)
    except (OSError, ValueError):  # the client writes it again
        return Served()
