"""A site's budgets as numbers, for the sinks and for Prometheus."""

from collections.abc import Iterable

from glideway.common.messages.budgets import BudgetStatus, Unit

AMOUNTS = ("total", "spent", "reserved", "left")


def budget_metrics(
    budgets: Iterable[BudgetStatus],
) -> dict[tuple[str | None, Unit], dict[str, float]]:
    """Returns the known numbers of each budget, by its kind and unit. No kind is the whole site."""
    return {
        (budget.kind, budget.unit): {
            name: abs(value)  # statsd would read -0.0 as "no change"
            for name in (*AMOUNTS, "runs_out")
            if (value := getattr(budget, name)) is not None
        }
        for budget in budgets
    }
