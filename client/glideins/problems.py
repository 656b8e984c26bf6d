"""Finds what keeps a site, or one of its kinds, from starting glideins. A cap is no problem."""

from collections.abc import Collection, Iterator

from glideway.client.glidein_settings import GlideinSettings
from glideway.client.glideins import stop
from glideway.client.glideins.backoff import REFUSED, with_remedy
from glideway.client.glideins.ledger import Ledger
from glideway.client.glideins.worker import pool_token
from glideway.client.settings import ClientSettings
from glideway.common.allocation.wording import describe_shape
from glideway.common.messages.problems import Code, Problem, problem
from glideway.common.text import format_time


def blockers(settings: ClientSettings, now: float) -> list[Problem]:
    """Why no glidein may be submitted at all: the admin's order, or a bad token or file."""
    assert settings.glideins
    order = stop.admins_order(settings.state_dir)
    return [*filter(None, [order]), *pool_token.find_faults(settings.glideins, now)]


def token_warnings(
    settings: GlideinSettings, ledger: Ledger, now: float, *, shares_files: bool
) -> list[Problem]:
    """The warning of a pool token that expires soon. A renewal is noted in the ledger."""
    if (end := pool_token.expiry(settings)) is not None and end != ledger.token_expiry:
        renewed = ledger.token_expiry is not None and end > max(ledger.token_expiry, now)
        ledger.token_expiry, ledger.token_lifetime = end, end - now if renewed else None
    lifetime = ledger.token_lifetime
    warning = pool_token.expiry_warning(settings, now, lifetime, shares_files=shares_files)
    return [warning] if warning else []


def pauses(ledger: Ledger) -> Iterator[tuple[Code, str, str]]:
    """Yields the code, kind and description of each back-off or refusal that limits submission."""
    for state in filter(lambda state: state.pauses, ledger.health):
        step = "starts one glidein at a time until one works"
        if ledger.time < state.resume_at:
            step = f"is paused until {format_time(state.resume_at)}"
        text = f"{state.kind} ({describe_shape(state.shape)}) {step}, because {state.cause}"
        yield Code.REFUSED if state.cause.startswith(REFUSED) else Code.BACK_OFF, state.kind, text
    for kind, (until, why) in ledger.refusals.items():
        if ledger.time < until:
            yield Code.REFUSED, kind, f"{kind} is paused until {format_time(until)}, because {why}"


def backoffs(ledger: Ledger, kinds: Collection[str]) -> list[Problem]:
    """A problem for each back-off or refusal of these kinds."""
    return [
        problem(code, with_remedy(text), kind)
        for code, kind, text in pauses(ledger)
        if kind in kinds
    ]


def on_hold(ledger: Ledger) -> list[Problem]:
    """A problem for each kind with glideins on hold, unless the client is cancelling them."""
    held = [e for e in ledger.entries.values() if e.held and not (e.cancelled or e.removed)]
    advice = "ask the scheduler why, and release them; after 30 minutes they are cancelled"
    return [
        problem(Code.ON_HOLD, f"glideins of {kind} are on hold in the queue; {advice}", kind)
        for kind in dict.fromkeys(entry.kind for entry in held)
    ]
