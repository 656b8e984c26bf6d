"""How a report changes a site's record, and which state a site is in. Pure functions."""

from msgspec import UNSET, inspect
from msgspec.structs import replace

from glideway.common.config.units import format_duration
from glideway.common.messages.calls import ReportCall
from glideway.common.messages.report import CLOCK_TOLERANCE, Report, Section
from glideway.common.messages.status import SiteState, SiteStatus
from glideway.server.settings import ServerSettings
from glideway.server.statistics.rules import INCREDIBLE, is_credible
from glideway.server.storage.store import SiteRecord

STALE_AFTER, OFFLINE_AFTER = 3, 10  # in report intervals
NEVER_REPORTED = "has never reported"
_FAILURES_KEPT = 5
_GRACE = 2  # seconds that a report may be late, which matters for short intervals
_ONCE_A_SITE = ("useful_share",)  # only the glideins of a site's total have these


class AddressedCall(ReportCall, kw_only=True):
    """A pyglidein client's report, with the addresses that its record is to keep."""

    addresses: dict[str, float]


def _count_series(kind: inspect.Type) -> int:
    """Returns how many numbers a type can hold outside lists, each of which becomes a series."""
    match kind:
        case inspect.IntType() | inspect.FloatType():
            return 1
        case inspect.UnionType(types=types):
            return max(map(_count_series, types))
        case inspect.StructType(fields=fields):
            return sum(_count_series(f.type) for f in fields if f.name not in _ONCE_A_SITE)
    return 0


SERIES_PER_SECTION = _count_series(inspect.type_info(Section))


def admit(
    before: SiteRecord | None, call: ReportCall, now: float, settings: ServerSettings
) -> tuple[SiteRecord, Report]:
    """Returns the site's new record, and the report as it is to be stored.

    The report's time is moved to the server's clock, and partitions over the limit are left out.
    """
    report = call.report
    offset = max(call.clock_offset, report.time - now)  # no report is from the future
    if abs(offset) < CLOCK_TOLERANCE:
        offset = 0
    time = max(0, min(now, report.time - offset))

    since = now - settings.retention
    seen = _seen_since(before.partitions_seen if before else {}, since)
    kinds = _seen_since(before.kinds_seen if before else {}, since)
    sections = (settings.max_series_per_site - len(_ONCE_A_SITE)) // SERIES_PER_SECTION
    room = sections - 1  # the site's total takes one, and so does each kind that has a budget
    partitions = {}
    for name, section in report.partitions.items():
        if name in seen or len(seen) + len(kinds) < room:
            seen[name], partitions[name] = now, section
    for kind in filter(None, (each.kind for each in report.budgets)):
        if kind in kinds or len(seen) + len(kinds) < room:
            kinds[kind] = now
    with_series = [each for each in report.budgets if each.kind is None or each.kind in kinds]
    finished = [job for job in report.finished if is_credible(job.wait, job.run)]
    starts = [start for start in report.starts if is_credible(start.wait, start.ago)]
    stored = replace(report, time=time, partitions=partitions, finished=finished, starts=starts)
    if report.error is not None:
        stored = replace(stored, total=None, partitions={})

    notes = []
    if offset:
        direction = "ahead" if offset > 0 else "behind"
        notes.append(f"its clock is {format_duration(abs(offset))} {direction}; check its NTP")
    if left_out := len(report.partitions) - len(partitions):
        notes.append(
            f"{left_out} partitions are left out; raise the server's `max_series_per_site`"
        )
    if left_out := len(report.budgets) - len(with_series):
        notes.append(f"{left_out} budgets reach no sink; raise the server's `max_series_per_site`")
    if len(finished) + len(starts) < len(report.finished) + len(report.starts):
        notes.append(INCREDIBLE)
    latest = before.latest if before and time < before.latest.time <= now else stored
    failures = ((before.failures if before else []) + report.failures)[-_FAILURES_KEPT:]
    record = SiteRecord(
        call.site, replace(latest, watched=[]), round(offset, 1), seen, notes, failures
    )
    record.kinds_seen = kinds
    if before and latest.error is not None and not latest.budgets:
        record.latest.budgets = before.latest.budgets  # a budget outlasts an unreadable queue
    if before and not _has_sizes(latest):
        record.last_sizes = (
            _sizes(before.latest) if _has_sizes(before.latest) else before.last_sizes
        )
    if isinstance(call, AddressedCall):
        record.addresses = call.addresses
    return record, replace(stored, supply=None, terms={}, account=UNSET, budgets=with_series)


def _seen_since(seen: dict[str, float], since: float) -> dict[str, float]:
    return {name: at for name, at in seen.items() if at > since}


def _has_sizes(report: Report) -> bool:
    return bool(report.total and report.total.capacity)


def _sizes(report: Report) -> Report:
    """Returns only what a report says of the jobs that can ever run at the site."""

    def of(section: Section) -> Section:
        return Section(capacity=section.capacity, largest_nodes=section.largest_nodes)

    return Report(
        id=report.id,
        time=report.time,
        total=report.total and of(report.total),
        partitions={name: of(section) for name, section in report.partitions.items()},
        terms={name: replace(terms, closed=False) for name, terms in report.terms.items()},
    )


def state_of(latest: Report, now: float) -> tuple[SiteState, str | None]:
    """Returns a site's state and, unless it is online, the cause."""
    age = now - latest.time
    if age < -CLOCK_TOLERANCE:
        return "stale", "its last report is from the future; check the server's clock"
    if age <= (latest.lifetime or STALE_AFTER * latest.interval + latest.read_seconds + _GRACE):
        return "online" if latest.error is None else "unreadable", latest.error
    offline = age > (latest.lifetime or OFFLINE_AFTER * latest.interval + _GRACE)
    return "offline" if offline else "stale", f"no report for {format_duration(age)}"


def status_of(record: SiteRecord, now: float, connected: bool) -> SiteStatus:
    """Returns a site's entry in the reply to `status`."""
    report = record.latest
    state, cause = state_of(report, now)
    return SiteStatus(
        site=record.name,
        state=state,
        cause=cause,
        connected=connected,
        time=report.time,
        age=round(max(0, now - report.time), 1),
        interval=report.interval,
        clock_offset=record.clock_offset,
        scheduler=report.scheduler,
        client_version=report.client_version,
        notes=record.notes + report.notes,
        total=report.total,
        partitions=report.partitions,
        decisions=report.decisions,
        failures=[each for each in record.failures if now - each.time < 86400],
        budgets=report.budgets,
    )
