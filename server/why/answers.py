"""Arranges answers for people, for the commands `why` and `demand` and for the server's page."""

from collections import defaultdict
from typing import NamedTuple

from glideway.common.allocation.wording import describe_shape
from glideway.common.messages.why import ServedClass, Why

_ROWS_SHOWN = 15  # of those that can run the job, and of those that cannot


class SharedReason(NamedTuple):
    """A reason, and the sites or kinds that it holds for."""

    names: list[str]
    can_run: bool
    reason: str


def describe_job(answer: Why) -> str:
    needs = f", needs {describe_shape(answer.shape, whole=True)}" if answer.shape else ""
    return f"Job {answer.job}, of {answer.user}{needs}"


def group_reasons(answer: Why, *, every: bool = False) -> tuple[list[SharedReason], int]:
    """The commonest reasons, and how many kinds have others. With `every`, each kind has a row."""
    rows, hidden = [], 0
    for can_run in True, False:
        groups = defaultdict(list)
        for each in answer.sites:
            if each.can_run == can_run:
                name = f"{each.site}/{each.kind}" if each.kind else each.site
                groups[each.reason, name if every else ""].append(name)
        ordered = sorted(groups.items(), key=lambda group: -len(group[1]))
        shown = ordered if every else ordered[:_ROWS_SHOWN]
        rows += [SharedReason(names, can_run, reason) for (reason, _), names in shown]
        hidden += sum(len(names) for _, names in ordered[len(shown) :])
    return rows, hidden


def unserved_first(jobs: ServedClass) -> tuple[bool, bool]:
    """A sort key: the classes that no site serves, then those of which that is not known yet."""
    return bool(jobs.sites), not jobs.sites and jobs.undecided


def describe_users(jobs: ServedClass) -> str:
    return ", ".join(f"{user} ({count})" for user, count in jobs.users.items())
