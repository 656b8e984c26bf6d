"""Finds what is wrong with each kind's gateway, and withholds the kinds that cannot submit."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from glideway.client.glidein_settings import GlideinSettings
from glideway.client.glideins.gateways import bearer_token
from glideway.client.glideins.ledger import Ledger
from glideway.client.glideins.limits.fitting import Fit
from glideway.client.snapshot import Job, Passage, State
from glideway.common.messages.problems import Code, Problem, problem
from glideway.common.text import counted, format_time, some_of

_WITHHOLDING = (Code.GATEWAY_TOKEN, Code.GATEWAY_DOWN)
_JOBS_NAMED = 10


def of_tokens(settings: GlideinSettings, now: float) -> list[Problem]:
    """A problem for each kind whose bearer token is unusable, or expires soon."""
    files = {name: kind.gateway_token_file for name, kind in settings.partitions.items()}
    found = (bearer_token.find_problem(name, file, now) for name, file in files.items() if file)
    return list(filter(None, found))


def of_glideins(ledger: Ledger, jobs: Mapping[str, list[Job]]) -> list[Problem]:
    """The problems that the queue shows: gateways that are down, and holds. `jobs` is by tag."""
    by_kind: dict[str, list[Passage]] = defaultdict(list)
    for tag, entry in ledger.entries.items():
        if entry.through_gateway:
            live = (job for job in jobs.get(tag, ()) if job.state is not State.ENDED)
            by_kind[entry.kind] += [job.passage for job in live if job.passage]
    return [found for kind, each in by_kind.items() for found in _of_kind(kind, each)]


def gravest_first(problems: Iterable[Problem]) -> list[Problem]:
    """Puts first what withholds a kind, since `why` gives a kind's first problem as the cause."""
    return sorted(problems, key=lambda each: each.code not in _WITHHOLDING)


def withhold(fits: Mapping[str, Fit], problems: Iterable[Problem]) -> dict[str, Fit]:
    """The fits, without an offer for any kind whose glideins could not reach its gateway."""
    causes = {each.kind: each for each in problems if each.code in _WITHHOLDING}
    return {
        name: replace(fit, offered=False, problem=causes[name]) if name in causes else fit
        for name, fit in fits.items()
    }


def describe_unconfirmed(jobs: Iterable[Job]) -> Iterator[str]:
    """A sentence for each gateway that has yet to confirm the removal of some of these jobs."""
    ids = defaultdict(list)
    for job in jobs:
        if job.passage:
            ids[job.passage.gateway].append(job.id)
    for gateway, each in sorted(ids.items()):
        yield (
            f"the gateway {gateway} has not confirmed the end of {counted(len(each), 'glidein')}, "
            f"which may still run: {some_of(each, _JOBS_NAMED)}. HTCondor keeps trying while "
            "the token is valid; run this again to see what is left"
        )


def _of_kind(kind: str, passages: Sequence[Passage]) -> Iterator[Problem]:
    heard_at = max((each.heard_at for each in passages), default=0)
    # One glidein of which nothing is heard says little, while others are heard of.
    if silent := [each for each in passages if each.silent_since >= max(1, heard_at)]:
        first = min(silent, key=lambda each: each.silent_since)
        text = (
            f"the gateway {first.gateway} has not answered since {format_time(first.silent_since)}"
            f", so {kind} starts no glideins, and those in the queue count against "
            "the caps; run `glideway doctor`, and ask the gateway's admin"
        )
        yield problem(Code.GATEWAY_DOWN, text, kind)
    if held := [each for each in passages if each.hold_reason]:
        shown = max(held, key=lambda each: each.beyond_retry)
        final = shown.beyond_retry or shown.leaving
        fate = "they are removed" if final else "they are tried again, or removed"
        text = (
            f"glideins of {kind} went on hold at the gateway "
            f"{shown.gateway}; {fate}. The reason: {shown.hold_reason}"
        )
        yield problem(Code.ON_HOLD, text, kind)
