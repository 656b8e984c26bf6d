"""Turns one reading of the queue, good or failed, into a report."""

import logging
import secrets
import time
from collections.abc import Callable

from glideway.client import schedulers
from glideway.client.glideins.stop import own_tags_test
from glideway.client.monitoring.account import summarize_account, why_unknown
from glideway.client.monitoring.job_events import OVERLAP, fresh_events, to_finished, to_starts
from glideway.client.monitoring.machine_report import measure
from glideway.client.monitoring.metrics import MAX_PARTITIONS, summarize
from glideway.client.monitoring.tally import Tally, advance
from glideway.client.monitoring.terms import terms_of
from glideway.client.schedulers.base import Scheduler
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import Job, Snapshot
from glideway.common import VERSION
from glideway.common.errors import SchedulerError
from glideway.common.messages.fields import MAX_TEXT
from glideway.common.messages.job_events import MAX_FINISHED
from glideway.common.messages.machine_report import MachineReport, period_start
from glideway.common.messages.report import MAX_NOTES, Report
from glideway.common.runner import Overrides, Runner

log = logging.getLogger(__name__)
_ONLY_LOCAL = "no batch system is on the PATH, so this is the `local` queue; set `scheduler`"


class Reader:
    """Reads the site's queue through its scheduler adapter, and makes reports."""

    def __init__(self, settings: ClientSettings, scheduler: Scheduler | None = None) -> None:
        self.settings = settings
        overrides = Overrides(settings.commands, settings.command_prefix)
        runner = Runner(settings.command_timeout, overrides=overrides)
        self.scheduler_name = schedulers.resolve(settings.scheduler)
        self.scheduler = scheduler or schedulers.create(settings, runner)
        self.runner = self.scheduler.runner
        self._found_nothing = (settings.scheduler, self.scheduler_name) == ("auto", "local")

    def look(self) -> tuple[Report, Snapshot]:
        """Returns a one-off report and its snapshot. Raises SchedulerError.

        With no earlier reading to compare with, the report has no `submitted`.
        """
        report, snapshot = _readable(*self.read(None))
        ours = own_tags_test(self.settings)
        report.total, report.partitions = summarize(snapshot, self.settings.site, ours=ours)
        return report, snapshot

    def next_report(self, tally: Tally | None) -> tuple[Report, Tally | None, Snapshot | None]:
        """Returns the daemon's next report, the new tally, and the snapshot.

        If the reading fails, the report holds the error and there is no snapshot. The tally is then
        unchanged, so the next good reading covers the gap.
        """
        if self._found_nothing and tally and tally.scheduler != "local":
            problem = f"{tally.scheduler} is no longer found; check the client's PATH"
            return self.blank_report(f"{problem}, or set `scheduler`"), tally, None
        report, snapshot = self.read(ended_since(tally))
        if snapshot:
            site = self.settings.required_site()
            before, ours = tally, own_tags_test(self.settings)
            tally, report.total, report.partitions = advance(before, snapshot, site, ours)
            tally.scheduler = self.scheduler_name
            tally.told = self._add_events(report, snapshot, before)
            tally.usage_period = self._add_usage(report, before.usage_period if before else 0)
        return report, tally, snapshot

    def read_usage(self, now: float) -> tuple[MachineReport, list[str]]:
        """Returns a machine report, and notes on what it lacks. Raises SchedulerError."""
        report, snapshot = _readable(*self._attempt(self.scheduler.read_in_detail))
        return MachineReport(now, measure(snapshot)), report.notes

    def _add_usage(self, report: Report, last_period: int) -> int:
        """Adds a machine report if one is due. Returns the last period that has had one."""
        table = self.settings.machine_reports
        if not table or (period := period_start(report.time, table.interval)) == last_period:
            return last_period
        try:
            report.usage, _ = self.read_usage(report.time)
        except SchedulerError as error:
            report.add_note(f"the machine report is postponed: {error}")
            return last_period
        return period

    def _add_events(self, report: Report, snapshot: Snapshot, before: Tally | None) -> set[str]:
        """Adds the jobs that started or ended. Returns the next tally's `told`."""
        since, told = (before.time, before.told) if before else (snapshot.time, set())
        started, finished, told = fresh_events(snapshot, since, told)
        if before and not self.settings.own_jobs_only:
            report.starts = to_starts(started, snapshot.time)
            report.finished = to_finished(finished, self.settings.tool_pattern)
            if len(finished) > MAX_FINISHED:
                report.add_note(f"the times of {len(finished)} ended jobs are from a sample")
        self._add_account(report, snapshot, before, started)
        return told

    def _add_account(
        self, report: Report, snapshot: Snapshot, before: Tally | None, started: list[Job]
    ) -> None:
        if not (user := self.settings.router_account):
            return
        if cause := why_unknown(snapshot):
            report.add_note(f"`router_account` has no effect: {cause}")
        elif before:
            arrived = before.unseen({job.origin for job in snapshot.jobs})
            report.account = summarize_account(snapshot, user, arrived, started)

    def blank_report(self, error: str | None) -> Report:
        """Returns a report for the present time, without numbers."""
        return Report(
            id=secrets.token_hex(12),
            time=round(time.time(), 3),
            interval=self.settings.interval,
            scheduler=self.scheduler_name,
            client_version=VERSION,
            error=error and error[:MAX_TEXT],
        )

    def read(self, ended_since: float | None) -> tuple[Report, Snapshot | None]:
        """Returns a report without numbers, and the snapshot, or None if the reading failed."""
        return self._attempt(lambda: self.scheduler.read(ended_since))

    def _attempt(self, read: Callable[[], Snapshot]) -> tuple[Report, Snapshot | None]:
        started = time.monotonic()
        snapshot, error = None, None
        try:
            snapshot = read()
        except SchedulerError as failure:
            error = str(failure)
        except Exception as failure:  # output that no adapter foresaw must not end the daemon
            log.exception("the %s adapter failed", self.scheduler_name)
            error = f"the adapter failed with {type(failure).__name__}; see the client's log"
        report = self.blank_report(error)
        report.read_seconds = round(time.monotonic() - started, 3)
        if snapshot:
            snapshot.all_users &= not self.settings.own_jobs_only
            if self._found_nothing:
                snapshot.notes.append(_ONLY_LOCAL)
            report.notes, report.terms = _notes(snapshot), terms_of(snapshot)
        return report, snapshot


def ended_since(tally: Tally | None) -> float:
    """Returns the time from which the next reading needs the jobs that have ended."""
    return (tally.time if tally else time.time()) - OVERLAP


def _readable(report: Report, snapshot: Snapshot | None) -> tuple[Report, Snapshot]:
    if not snapshot:
        raise SchedulerError(f"the queue of {report.scheduler} is unreadable: {report.error}")
    return report, snapshot


def _notes(snapshot: Snapshot) -> list[str]:
    notes = [note[:MAX_TEXT] for note in snapshot.notes[: MAX_NOTES // 2]]
    if (count := len(snapshot.partition_names())) > MAX_PARTITIONS:
        notes.append(f"only {MAX_PARTITIONS} of {count} partitions are listed; the total has all")
    return notes
