"""What a site tells of its budgets."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from glideway.common.messages.fields import Name, Time
from glideway.common.messages.glideins import MAX_KINDS

MAX_BUDGETS = 2 * (MAX_KINDS + 1)

Hours = Annotated[float, Meta(ge=0, le=1e15)]
Unit = Literal["core_hours", "gpu_hours"]


class BudgetStatus(Struct, kw_only=True, gc=False):
    """One amount of a site's or a kind's budget, and how much of it is used."""

    kind: Name | None = None  # None is the whole site
    unit: Unit
    total: Hours
    spent: Hours
    reserved: Hours  # the remaining walltime of waiting and running glideins
    left: Hours  # neither spent nor reserved
    start: Time | None = None
    end: Time | None = None
    pace: bool = False
    runs_out: Time | None = None  # at the recent rate; None if it lasts until `end`, or for ever
