"""The overview's search box."""

from typing import get_args

from glideway.common.messages.problems import Code
from glideway.common.messages.status import SiteState, SiteStatus
from glideway.server.problems.codes import OTHER, SEVERITIES, known_code, severity

_LABELS = frozenset({*Code, OTHER, *SEVERITIES, *get_args(SiteState)})
_MAX_WORDS = 20


def words_of(text: str) -> list[str]:
    return text.casefold().split()[:_MAX_WORDS]


def matches(site: SiteStatus, words: list[str]) -> bool:
    """Whether each word is in the site's name, scheduler, state or problems.

    A word that is a state, a code or a severity is not sought in messages, where "fault" would
    find "default".
    """
    if not words:
        return True
    labels = {site.state, *map(known_code, site.problems), *map(severity, site.problems)}
    name = site.site.casefold()
    text = " ".join([site.scheduler, *labels, *(each.message for each in site.problems)]).casefold()
    return all(word in name or word in (labels if word in _LABELS else text) for word in words)
