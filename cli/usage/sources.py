"""Where `glideway usage` reads: from the server, or from the site's own state folder."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from glideway.cli.remote import ask_patiently
from glideway.client.delivery import spool
from glideway.client.delivery.site_records import KEPT_DAYS, SiteRecords
from glideway.client.delivery.spool_copy import copy_database
from glideway.client.glideins import ledger, stop
from glideway.client.settings import ClientSettings
from glideway.common.errors import ConfigError, GlidewayError, RpcError, StateError
from glideway.common.messages.calls import ErrorCode
from glideway.common.messages.usage import RecordsPage, RecordsQuery, UsageQuery, UsageTable
from glideway.common.storage.sqlite import explained, open_database
from glideway.common.storage.usage import UsageTables
from glideway.common.text import counted, format_time, some_of
from glideway.common.usage import booking, queries

T = TypeVar("T")
_SILENT_AFTER = 3  # intervals, as for a stale site


@dataclass
class ServerSource:
    """The server's records, of all sites that the token may read."""

    config: Path | None
    flags: dict[str, object]

    def usage(self, query: UsageQuery) -> UsageTable:
        found = self._ask("usage", replace(query, after=[]), UsageTable)
        while found.next:
            page = self._ask(
                "usage", replace(query, until=found.until, after=found.next), UsageTable
            )
            found.rows += page.rows
            found.next = page.next
        return found

    def records(self, query: RecordsQuery) -> RecordsPage:
        return self._ask("records", query, RecordsPage)

    def _ask(self, method: str, query: object, result: type[T]) -> T:
        try:
            return ask_patiently(self.config, self.flags, method, query, result)
        except RpcError as error:
            if error.code != ErrorCode.METHOD_NOT_FOUND or "token" in str(error):
                raise
            raise GlidewayError(
                "the server is too old for `glideway usage`; upgrade it. Until then the sites keep "
                "their records, and each can print its own with --local"
            ) from None


@dataclass
class SiteSource:
    """The own records of a client's sites."""

    tables: UsageTables
    silences: dict[str, str | None]  # by site, why the ends of running glideins may be missing
    records_since: float

    @property
    def site(self) -> str:
        return some_of(list(self.silences))

    def usage(self, query: UsageQuery) -> UsageTable:
        silent = [site for site, silence in self.silences.items() if silence]
        found = queries.usage_table(self.tables, query, time.time(), silent)
        found.notes += self._notes(query.since)
        return found

    def records(self, query: RecordsQuery) -> RecordsPage:
        page = queries.records_page(self.tables, query, time.time())
        page.notes = [note.replace("`retention`", f"{KEPT_DAYS} days") for note in page.notes]
        page.notes += self._notes(query.since)
        return page

    def _notes(self, since: float) -> Iterator[str]:
        for site, silence in self.silences.items():
            if silence:
                yield f"{site}: {silence}" if len(self.silences) > 1 else silence
        if since < self.records_since:
            yield (
                f"glideins that ended before {format_time(self.records_since)} are left out, "
                "as the first release kept no records"
            )


@contextmanager
def site_source(sites: list[ClientSettings]) -> Iterator[SiteSource]:
    """Reads the records of those sites that have any, as one table. It changes nothing."""
    first, *others = spool.with_spools(sites)
    with _one_site(first) as source:
        for site in others:
            with _one_site(site) as other:
                source.tables.add_all(other.tables)
                source.silences |= other.silences
                source.records_since = max(source.records_since, other.records_since)
        yield source


@contextmanager
def _one_site(settings: ClientSettings) -> Iterator[SiteSource]:
    """Reads a copy of client.db, with the ledger's outbox added. It changes nothing."""
    file = spool.existing_file(settings.state_dir)
    with tempfile.TemporaryDirectory(prefix="glideway-usage.") as folder:
        copy_database(file, copy := Path(folder) / file.name)
        try:
            database = open_database(copy, spool.MIGRATIONS, alone=True)
        except StateError as error:
            raise StateError(str(error).replace(str(copy), str(file))) from None
        with closing(database), explained(file):
            site = spool.owner(database) or settings.required_site()
            if settings.site not in (None, site):
                raise ConfigError(f"{file} has the records of `{site}`, not of `{settings.site}`")
            tables, now = UsageTables(database), time.time()
            saved = ledger.load(settings.state_dir)
            # A crash can leave records in the outbox that the spool does not have yet.
            SiteRecords(database).add(site, saved.outbox.values(), now)
            silence = _silence(settings, tables.count_running(site), now)
            while booking.close_overdue(tables, now).rows:
                pass
            yield SiteSource(tables, {site: silence}, saved.records_since)


def _silence(settings: ClientSettings, running: int, now: float) -> str | None:
    """Returns a warning if glideins count as running, though no client would see them end."""
    if not running:
        return None
    file = settings.state_dir / ledger.FILE_NAME
    read_at = file.stat().st_mtime if file.exists() else 0
    if stop.is_stopped(settings.state_dir):
        cause = "`glideway stop` has run"
    elif now - read_at > _SILENT_AFTER * settings.interval:
        since = f"since {format_time(read_at)}" if read_at else "since its ledger was lost"
        cause = f"the client has not read the queue {since}"
    else:
        return None
    return (
        f"{cause}, and no end is recorded for {counted(running, 'glidein')}. Each counts as an "
        "estimate, up to now or the end of its walltime. The client's next cycle corrects that; "
        "if no client runs, run `glideway client --once`"
    )
