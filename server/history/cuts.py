"""Says in words that `history_limit` has cut the history short."""

from glideway.common.config.units import format_duration
from glideway.server.history.pruning import REPORTS, ROLLUPS
from glideway.server.storage.store import Store
from glideway.server.storage.tables import rollups

SHOWN_SECONDS = 86400  # after the last cut


def describe(store: Store, now: float) -> str | None:
    """Returns what the limit has deleted of late, and the fix, or None if it deleted nothing."""
    with store.transaction() as database:
        cuts = rollups.cuts_since(database, now - SHOWN_SECONDS)
    losses = []
    for part, harm in (ROLLUPS, "long charts"), (REPORTS, "`history` and the sinks' backlog"):
        if of_part := [each for each in cuts if each.part == part]:
            worst = min(of_part, key=lambda each: each.age)
            who = worst.site + (f" and {len(of_part) - 1} more" if len(of_part) > 1 else "")
            age = format_duration(max(0, worst.age))
            losses.append(f"{part} of {who} that were only {age} old, which shortens {harm}")
    if not losses:
        return None
    fix = "raise it to keep more"
    if all(each.part == REPORTS for each in cuts):
        fix += ", or lower `retention` if that is long enough"
    return f"`history_limit` has deleted {', and '.join(losses)}; {fix}"
