"""The overview's verdict on the sites and the server. It is green only if nothing is wrong."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from glideway.common.messages.names import PYGLIDEIN_SITE
from glideway.common.messages.problems import Code, Problem
from glideway.common.messages.status import Status
from glideway.server.problems.codes import SEVERITIES, Severity, known_code, severity

_SERVER_WARNINGS: dict[str, str] = {
    Code.UNSERVABLE_JOBS: "some idle jobs fit no site",
    Code.HISTORY_CUT: "history is cut short",
}


@dataclass(frozen=True)
class Headline:
    """A sentence, its class in the style sheet, and a short form for the tab's title."""

    tone: str
    text: str
    title: str


def headline(
    status: Status, unchecked: Sequence[str], pause: str | None, *, has_offers: bool = True
) -> Headline:
    """Returns the gravest thing that is true. Faults come alone, so no warning can dull them.

    `unchecked` is what the server does not know yet, and `pause` why it grants no glideins.
    `has_offers` is whether any site offers it glideins.
    """
    count = len(status.sites)
    sites = Counter(severity(site.problems[0]) for site in status.sites if site.problems)
    server = {each.code: severity(each) for each in status.problems}

    def some(level: Severity, one: str, many: str) -> str:
        verb = one if sites[level] == 1 else many
        return f"{sites[level]:,} of {count:,} site{'s' * (count != 1)} {verb}"

    if pause:  # sites report elsewhere or have yet to reconnect, so they only seem silent
        return Headline("warn", "This server grants no glideins", "Not granting")
    if "fault" in server.values():
        if sites["fault"]:
            text = f"The server or the pool, and {some('fault', 'need', 'need')} attention"
            return Headline("bad", text, f"Server and {sites['fault']:,} in trouble")
        return Headline("bad", "The server or the pool needs attention", "Server in trouble")
    if sites["fault"]:
        text = f"{some('fault', 'needs', 'need')} attention"
        return Headline("bad", text, f"{sites['fault']:,} in trouble")
    warnings = [some("warning", "has a warning", "have warnings")] * bool(sites["warning"])
    warnings += [_SERVER_WARNINGS.get(code, "the server has a warning") for code in server]
    if warnings:
        total = sites["warning"] + len(server)
        text = f"No faults{' so far' * bool(unchecked)}, but {' and '.join(warnings)}"
        return Headline("warn", text, f"{total:,} warning{'s' * (total != 1)}")
    if sites["planned"]:
        text = f"{some('planned', 'is', 'are')} paused on purpose"
        return Headline("note", text, f"{sites['planned']:,} paused")
    if not count:
        return Headline("note", "No site has reported yet", "No sites")
    if unchecked:
        return Headline("note", "No faults so far, but the server is still checking", "Checking")
    if not has_offers and _lacks_glideins(status):
        text = "No faults, but jobs are idle and no site offers glideins"
        return Headline("note", text, "No glideins")
    text = "The site is well" if count == 1 else f"All {count:,} sites are well"
    return Headline("good", text, "All well")


def _lacks_glideins(status: Status) -> bool:
    """Whether jobs are idle, and no site runs pyglidein's client, which serves without an offer."""
    has_idle = bool(status.demand and any(need.count for need in status.demand.needs))
    return has_idle and not any(site.site.startswith(PYGLIDEIN_SITE) for site in status.sites)


def tally(status: Status) -> list[tuple[Severity, str, int]]:
    """Returns each code of the sites' problems and how many sites have it, the gravest first."""
    counts = Counter(
        code for site in status.sites for code in {known_code(each) for each in site.problems}
    )
    found = [(severity(Problem(code, "")), code, count) for code, count in counts.items()]
    return sorted(found, key=lambda row: (SEVERITIES.index(row[0]), -row[2], row[1]))
