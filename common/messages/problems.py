"""Problems: typed causes of what is wrong at a site, or with the server."""

from enum import StrEnum

from msgspec import Struct

from glideway.common.messages.fields import MAX_TEXT, Name, Text

MAX_PROBLEMS = 50


class Code(StrEnum):
    """The causes that this release knows. A newer client may report others."""

    # Found by a site's client.
    STOPPED = "stopped"
    RETIRING = "retiring"
    POOL_TOKEN = "pool_token"
    POOL_TOKEN_EXPIRES = "pool_token_expires"
    MISSING_FILE = "missing_file"
    BAD_SETTINGS = "bad_settings"
    BACK_OFF = "back_off"
    REFUSED = "refused"
    ON_HOLD = "on_hold"
    NEVER_STARTS = "never_starts"
    MAINTENANCE = "maintenance"
    NOT_IN_QUEUE = "not_in_queue"
    OUTLASTED = "outlasted"
    NO_ALLOCATION = "no_allocation"
    GLIDEIN_ERROR = "glidein_error"
    UNKNOWN_POOL = "unknown_pool"
    BUDGET_LOW = "budget_low"
    BUDGET_SPENT = "budget_spent"
    BUDGET_UNKNOWN = "budget_unknown"
    GATEWAY_DOWN = "gateway_down"
    GATEWAY_TOKEN = "gateway_token"
    GATEWAY_TOKEN_EXPIRES = "gateway_token_expires"
    # Found by the server, of a site.
    OFFLINE = "offline"
    STALE = "stale"
    UNREADABLE = "unreadable"
    CLOSED = "closed"
    DRAINED = "drained"
    BAD_POLICY = "bad_policy"
    # Found by the server, of itself and the pool.
    DATABASE = "database"
    NOT_ACTIVE = "not_active"
    SINK = "sink"
    OPEN_FILES = "open_files"
    NO_DEMAND = "no_demand"
    UNSERVABLE_JOBS = "unservable_jobs"
    HISTORY_CUT = "history_cut"
    STORAGE = "storage"


class Problem(Struct, frozen=True, omit_defaults=True, gc=False):
    """One thing that is wrong. `message` names the cause and the fix."""

    code: Name
    message: Text
    kind: Name | None = None  # if it concerns only one kind of glidein


def problem(code: str, message: str, kind: str | None = None) -> Problem:
    """A problem whose message is cut to the length that the protocol allows."""
    return Problem(str(code), message[:MAX_TEXT], kind)
