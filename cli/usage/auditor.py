"""Glideins as records of AUDITOR, in the form that its route `POST /records` takes."""

import re
from datetime import UTC, datetime

from glideway.common.messages.usage import GlideinRecord

# Older releases of AUDITOR refuse these characters. `%` is our escape, so ids stay unique.
_REFUSED = re.compile(r'[/()"<>\\{}%\x00-\x1f]')
_MAX_NAME = 256


def as_auditor(site: str, record: GlideinRecord) -> dict[str, object]:
    """Returns the AUDITOR record of a glidein that has run and ended."""
    assert record.started is not None and record.ended is not None
    work = record.activity.work if record.activity else []
    meta = {
        "site_id": [site],
        "user_id": [each.user for each in work],
        "group_id": [each.group for each in work],
        "kind": [record.kind],
        "job_id": [record.job],
        "node": [record.node],
        "outcome": [record.outcome],
        "estimate": [str(record.estimate).lower()],
    }
    names = {key: sorted({_name(x) for x in each if x.strip()}) for key, each in meta.items()}
    amounts = {"Cores": record.cpus, "Memory": record.memory_mb, "GPUs": record.gpus}
    return {
        "record_id": _name(f"{site}:{record.id}"),
        "start_time": _time(record.started),
        "stop_time": _time(record.ended),
        "meta": {key: each for key, each in names.items() if each},
        "components": [
            {"name": name, "amount": amount, "scores": []} for name, amount in amounts.items()
        ],
    }


def _name(text: str) -> str:
    return _REFUSED.sub(lambda match: f"%{ord(match[0]):02X}", text)[-_MAX_NAME:]


def _time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(round(seconds), UTC):%FT%TZ}"
