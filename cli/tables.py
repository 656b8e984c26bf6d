"""Tables for people. Text from sites is never read as markup or terminal codes."""

from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from glideway.common.allocation.wording import (
    describe_decision,
    describe_downtime,
    describe_failure,
    describe_needs,
)
from glideway.common.config.units import format_duration
from glideway.common.messages.problems import Problem
from glideway.common.messages.report import Report, Section
from glideway.common.messages.status import SiteStatus, Status
from glideway.common.text import printable
from glideway.common.usage.budgets import UNITS, describe_outlook, describe_owner, format_amount
from glideway.server.problems.codes import rank, severity

_COLOURS = {"unreadable": "red", "offline": "red", "stale": "yellow", "online": "green"}
_SEVERITY_COLOURS = {"fault": "red", "warning": "yellow", "planned": "cyan"}
_PROBLEMS_SHOWN = 5  # of one site, in the list of all
_METRICS = ["Run", "Idle", "Held", "Idle time\nmin/avg/max", "Free\nCPUs", "Free\nGPUs"]
_UNKNOWN = "?"


def show(view: RenderableType) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = 200  # a pipe gets whole lines
    console.print(view)


def plain(text: object, style: str = "") -> Text:
    """Returns text that is printed as it is, with control characters escaped."""
    return Text(printable(str(text)), style=style)


def simple_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], numbers: Sequence[str] = ()
) -> Table:
    """Returns a table. `numbers` are the headers of further columns, aligned to the right."""
    table = _table(headers, numbers)
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    return table


def report_view(report: Report) -> RenderableType:
    """Returns the table that `glideway snapshot` prints."""
    table = _table([f"Partition ({report.scheduler})"], _METRICS)
    for name, section in report.partitions.items():
        table.add_row(plain(name), *_cells(section))
    table.add_row("total", *_cells(report.total), style="bold")
    return Group(table, *(plain(f"Note: {note}", "yellow") for note in report.notes))


def status_view(status: Status, *, detail: bool = False) -> RenderableType:
    """Returns the view of `glideway status`. Sites with problems come first."""
    sites = sorted(status.sites, key=lambda s: (rank(s.problems), list(_COLOURS).index(s.state)))
    table = _table(["Site", "State"], ["Age", "New", *_METRICS])
    table.columns[1].no_wrap = True
    for site in sites:
        style = "" if site.state == "online" else "dim"
        age = "-" if site.age is None else format_duration(site.age).split()[0]
        state = Text(site.state, _COLOURS[site.state])
        partial = site.total and site.total.glideins and not site.total.jobs
        label = plain(f"{site.site} (glideins only)" if partial else site.site)
        table.add_row(label, state, age, *_site_cells(site.total), style=style)
        for name, section in site.partitions.items() if detail else ():
            table.add_row(plain(f"  {name}"), "", "", *_site_cells(section), style=style)
    remarks = [remark for site in sites for remark in _remarks(site, detail)]
    remarks += [_problem_line("", each) for each in status.problems]
    glideins = _glidein_view(status, detail)
    listing = table if sites else Text("No site has reported yet.")
    return Group(listing, *remarks, *glideins, *_budget_view(status))


def _budget_view(status: Status) -> Iterator[RenderableType]:
    if not (sites := [site for site in status.sites if site.budgets]):
        return
    table = _table(["Budget of", "In"], ["Total", "Spent", "Reserved", "Left"])
    table.add_column("Runs out (UTC)")
    for site in sites:
        style = "" if site.state == "online" else "dim"
        for budget in site.budgets:
            owner = describe_owner(site.site, budget)
            label = plain(f"{owner} (last known)" if style else owner)
            amounts = map(format_amount, (budget.total, budget.spent, budget.reserved, budget.left))
            outlook = describe_outlook(budget, status.time)
            table.add_row(label, UNITS[budget.unit], *amounts, outlook, style=style)
    yield from ("", table)


def _glidein_view(status: Status, detail: bool) -> Iterator[RenderableType]:
    if demand := status.demand:
        age = "never read" if demand.age is None else f"{format_duration(demand.age)} old"
        line = f"\nDemand: {describe_needs(demand.needs)}, {age}"
        yield Text(f"{line}; it starts nothing", "red") if demand.too_old else Text(line)
        yield from (plain(note, "yellow") for note in demand.notes)
    if not (sites := [site for site in status.sites if site.decisions or site.cover]):
        return
    table = _table(["Glideins at"], ["Run", "Idle", "Useful", "Covers"])
    table.add_column("Latest decisions")
    for site in sites:
        ours = site.total and site.total.glideins
        share = "-" if not ours or ours.useful_share is None else f"{ours.useful_share:.0%}"
        counts = (ours.running, ours.idle) if ours else (None, None)
        decisions = map(describe_decision, site.decisions[: None if detail else 3])
        cells = *map(_count, counts), share, str(site.cover.jobs) if site.cover else "-"
        table.add_row(plain(site.site), *cells, Group(*map(plain, decisions)))
    yield from ("", table)
    for site in sites:
        for failure in site.failures[None if detail else -1 :]:
            ago = format_duration(max(0, status.time - failure.time))
            yield plain(f"{site.site}, {ago} ago: {describe_failure(failure)}", "yellow")
            yield from (plain(f"  | {x}", "dim") for x in failure.log_tail.splitlines() if detail)


def _table(labels: Sequence[str], numbers: Sequence[str] = ()) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in labels:
        table.add_column(header, overflow="fold")
    for header in numbers:
        table.add_column(header, justify="right", no_wrap=True)
    return table


def _site_cells(section: Section | None) -> list[str]:
    if section and section.glideins and not section.jobs:  # what such a site never sends is blank
        cells = _site_cells(Section(jobs=section.glideins, capacity=section.capacity))
        return ["" if _UNKNOWN in cell else cell for cell in cells]
    submitted = section.jobs.submitted if section and section.jobs else None
    return [_count(submitted), *_cells(section)]


def _cells(section: Section | None) -> list[str]:
    section = section or Section()
    queue, free = [_UNKNOWN] * 4, [_UNKNOWN] * 2
    if jobs := section.jobs:
        times = (jobs.min_idle_time, jobs.avg_idle_time, jobs.max_idle_time)
        waits = "/".join(_UNKNOWN if t is None else format_duration(t).split()[0] for t in times)
        queue = [*map(_count, (jobs.running, jobs.idle, jobs.held)), waits if jobs.idle else "-"]
    if capacity := section.capacity:
        amounts = capacity.cpus, capacity.gpus
        free = [f"{_short(a.free)}/{_short(a.total)}" if a.total else "-" for a in amounts]
    return queue + free


def _count(value: int | None) -> str:
    return _UNKNOWN if value is None else str(value)


def _short(value: int) -> str:
    return f"{value / 1000:.0f}k" if value >= 10_000 else str(value)


def _problem_line(prefix: str, problem: Problem) -> Text:
    colour = _SEVERITY_COLOURS[severity(problem)]
    return plain(f"{prefix}{problem.message} [{problem.code}]", colour)


def _remarks(site: SiteStatus, detail: bool) -> list[Text]:
    """Returns a site's problems, and then the downtimes and notes that they do not repeat."""
    shown = site.problems[: None if detail else _PROBLEMS_SHOWN]
    remarks = [_problem_line(f"{site.site}: ", each) for each in shown]
    notes = [
        note
        for note in (*map(describe_downtime, site.downtimes), *site.notes)
        if not any(note in each.message for each in shown)
    ]
    if hidden := len(site.problems) - len(shown):
        notes.insert(0, f"and {hidden} more; --site shows all of its problems")
    return remarks + [plain(f"{site.site}: {note}", "yellow") for note in notes]
