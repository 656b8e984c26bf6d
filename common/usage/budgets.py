"""Budgets in words, for the command `status` and for the server's page."""

from datetime import UTC, datetime

from glideway.common.messages.budgets import BudgetStatus

UNITS = {"core_hours": "core-hours", "gpu_hours": "GPU-hours"}


def describe_owner(site: str, budget: BudgetStatus) -> str:
    return site if budget.kind is None else f"{site}, kind {budget.kind}"


def describe_outlook(budget: BudgetStatus, now: float) -> str:
    """Says when a budget runs out, or why no day can be given."""
    if budget.end is not None and budget.end <= now:
        return f"ended {format_day(budget.end)}"
    if budget.start is not None and budget.start > now:
        return f"begins {format_day(budget.start)}"
    if not budget.left:
        return "all reserved" if budget.reserved else "spent"
    if budget.runs_out is not None:
        return format_day(budget.runs_out)
    return "not at this rate" if budget.end is None else f"lasts until {format_day(budget.end)}"


def format_day(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).date().isoformat()


def format_amount(value: float) -> str:
    """Returns whole hours, or three digits of a small amount, which must not read as none."""
    if 0 < value < 0.001:
        return "<0.001"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
