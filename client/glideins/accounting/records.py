"""Makes a glidein's record from its run."""

import hashlib

from glideway.client.glideins.accounting.charges import span
from glideway.client.glideins.ledger import Bill, Run
from glideway.common.messages.fields import MAX_NAME
from glideway.common.messages.usage import GlideinRecord

UNNAMED = "~"  # begins the name of a glidein whose job id the scheduler never showed


def record_id(tag: str, name: str) -> str:
    """The id of a submission's glidein. `name` is its job id."""
    if len(text := f"{tag}/{name}") <= MAX_NAME:
        return text
    return f"{text[: MAX_NAME - 17]}-{hashlib.sha256(text.encode()).hexdigest()[:16]}"


def to_record(tag: str, name: str, bill: Bill, run: Run) -> GlideinRecord:
    """The record of a run. It covers the very period that the ledger charges."""
    outcome, node, activity = run.logged or ("", "", None)
    started, ended = span(run, 0)
    ran = run.started is not None
    return GlideinRecord(
        id=record_id(tag, name),
        kind=bill.kind,
        job="" if name.startswith(UNNAMED) else name.partition("#")[0][:MAX_NAME],
        node=(run.node or node)[:MAX_NAME],
        cpus=run.cpus,
        memory_mb=run.memory_mb or bill.shape.memory_mb,
        gpus=run.gpus,
        walltime=bill.shape.walltime,
        submitted=bill.submitted,
        started=max(0, started) if ran else None,
        ended=ended if ran and run.ended is not None else run.ended,
        estimate=ran and bool(run.gap or run.earlier or run.estimate),
        outcome="" if run.ended is None else run.outcome or outcome or "unknown",
        activity=None if run.ended is None else activity,
    )
