"""Decides whether a slot's START expression keeps our account out."""

from functools import lru_cache, partial

from classad2 import ClassAd, ExprTree

from glideway.common.htcondor.expressions import (
    asked_of_target,
    clauses,
    names_in,
    project,
    to_literal,
)
from glideway.common.htcondor.values import UNREADABLE, expression, literal, value

Identity = tuple[tuple[str, str], ...]  # what the ads of all our jobs say, by lower-case name


def identity(account: str, domain: str = "") -> Identity:
    """The attributes by which START can tell an account's jobs. `domain` is the UID_DOMAIN."""
    known = {"owner": account, "user": domain and f"{account}@{domain}"} if account else {}
    return tuple((name, to_literal(text)) for name, text in known.items() if text)


def refuses(slot: ClassAd, us: Identity) -> bool:
    """Whether a clause of START is false that reads nothing of a job but whose it is.

    The whole START cannot tell: `(TARGET.RequestGPUs ?: 0) > 0` is false for a job of which we
    know only the owner, and yet some of our jobs would start.
    """
    if not isinstance(start := literal(slot, "Start"), ExprTree):
        return start is False
    lookup = partial(expression, slot)
    if not _may_be_false(slot, us):  # a shortcut that spares most slots the work below
        return False
    return any(
        _is_false(clause, tuple(project(lookup, names_in(clause)).items()), us)
        for clause in clauses(lookup("Start") or "true")
    )


def _may_be_false(slot: ClassAd, us: Identity) -> bool:
    """Whether the whole START is false for a job that has only these attributes."""
    job = _job_of(us)
    lent = [name for name, _ in us if expression(slot, name) is None]
    slot.update({name: job[name] for name in lent})
    found = value(slot, "Start", job)
    for name in lent:
        del slot[name]
    return found is False


@lru_cache
def _job_of(us: Identity) -> ClassAd:
    return _parse(dict(us))


@lru_cache(maxsize=1 << 14)
def _is_false(clause: str, of_slot: tuple[tuple[str, str], ...], us: Identity) -> bool:
    slot, job = {**dict(of_slot), "start": clause}, dict(us)
    if not asked_of_target([slot]) <= job.keys():
        return False
    try:
        # Matchmaking looks in the job for a name that the slot lacks. The bindings do not.
        return value(_parse(job | slot), "start", _job_of(us)) is False
    except UNREADABLE:
        return False


def _parse(ad: dict[str, str]) -> ClassAd:
    return ClassAd({name: ExprTree(text) for name, text in ad.items()})
