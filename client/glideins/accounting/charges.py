"""Adds glideins' time to the ledger's charges, by kind and by day."""

from collections import Counter

from glideway.client.glideins.ledger import Charge, Charges, Ledger, Run

DAY = 86400
_NOTHING = 1e-3  # seconds; what rounding may leave of a refunded charge


def span(run: Run, now: float) -> tuple[float, float]:
    """The period that a glidein is charged for. Earlier runs come just before its latest start."""
    if run.started is None:
        return 0, 0
    return run.started - run.earlier, max(run.started, now if run.ended is None else run.ended)


def charge(ledger: Ledger, kind: str, run: Run) -> None:
    add_time(ledger.charges, kind, *span(run, ledger.billed_until), run.cpus, run.gpus)


def refund(ledger: Ledger, kind: str, run: Run) -> None:
    add_time(ledger.charges, kind, *span(run, ledger.billed_until), -run.cpus, -run.gpus)


def advance(ledger: Ledger, now: float) -> None:
    """Charges the running glideins up to `now`, which is earlier if the clock was set back."""
    before = ledger.billed_until
    alike = Counter(
        (bill.kind, max(run.started, before), max(run.started, now), run.cpus, run.gpus)
        for bill in ledger.bills.values()
        for run in bill.runs.values()
        if run.started is not None and run.ended is None
    )
    for (kind, start, end, cpus, gpus), count in alike.items():
        times = count if start < end else -count
        add_time(ledger.charges, kind, min(start, end), max(start, end), times * cpus, times * gpus)
    ledger.billed_until = now


def add_time(charges: Charges, kind: str, start: float, end: float, cpus: int, gpus: int) -> None:
    days = charges.setdefault(kind, {})
    while start < end:
        day = int(start // DAY)
        until = min(end, (day + 1) * DAY)
        total = days.setdefault(day, Charge())
        total.core_seconds = max(0, total.core_seconds + cpus * (until - start))
        total.gpu_seconds = max(0, total.gpu_seconds + gpus * (until - start))
        if total.core_seconds < _NOTHING and total.gpu_seconds < _NOTHING:
            del days[day]
        start = until
    if not days:
        del charges[kind]
