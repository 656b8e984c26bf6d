"""Finds what keeps a site, or one of its kinds, from starting glideins. A cap is no problem."""

from collections.abc import Collection, Iterator

from glideway.client.glidein_settings import GlideinSettings
from glideway.client.glideins import stop
from glideway.client.glideins.backoff import HOPELESS, REFUSED, with_remedy
from glideway.client.glideins.ledger import Ledger
from glideway.client.glideins.tracking import is_missing
from glideway.client.glideins.worker import pool_token
from glideway.client.schedulers import resolve
from glideway.client.settings import ClientSettings
from glideway.common.allocation.wording import describe_shape
from glideway.common.errors import ConfigError
from glideway.common.messages.problems import Code, Problem, problem
from glideway.common.text import format_time

_CODES = {REFUSED: Code.REFUSED, HOPELESS: Code.NEVER_STARTS}  # by how a back-off's cause begins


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
        codes = (code for start, code in _CODES.items() if state.cause.startswith(start))
        yield next(codes, Code.BACK_OFF), state.kind, text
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


def not_in_queue(ledger: Ledger) -> list[Problem]:
    """A problem for each kind with a submission that the queue should show by now."""
    found: dict[str, Problem] = {}
    for entry in filter(is_missing, ledger.entries.values()):
        what = f"a submission of {entry.kind} that the scheduler did not confirm"
        if entry.accepted_as:
            what = f"the job {entry.accepted_as} of {entry.kind}, which the scheduler accepted,"
        text = (
            f"{what} does not show in the queue, and counts against the caps for 15 minutes. A "
            "routing queue or a filter may have dropped it or sent it elsewhere; check `queue`, "
            "and ask the cluster's admin what the scheduler's log says"
        )
        found.setdefault(entry.kind, problem(Code.NOT_IN_QUEUE, text, entry.kind))
    return list(found.values())


def check_scheduler(settings: ClientSettings, ledger: Ledger) -> None:
    """Raises ConfigError if `auto` now finds another scheduler than it did for the ledger."""
    if settings.scheduler == "auto" and ledger.scheduler not in ("", found := resolve("auto")):
        raise ConfigError(
            f"the glideins went to {ledger.scheduler}, but this time only {found} is found; "
            "check the PATH, which is short under cron, and set `scheduler`"
        )


def on_hold(ledger: Ledger) -> list[Problem]:
    """A problem for each kind with glideins on hold, unless the client is cancelling them."""
    held = [e for e in ledger.entries.values() if e.held and not (e.cancelled or e.removed)]
    held = [entry for entry in held if not entry.through_gateway]  # gateways/ says more of those
    advice = "ask the scheduler why, and release them; after 30 minutes they are cancelled"
    return [
        problem(Code.ON_HOLD, f"glideins of {kind} are on hold in the queue; {advice}", kind)
        for kind in dict.fromkeys(entry.kind for entry in held)
    ]
