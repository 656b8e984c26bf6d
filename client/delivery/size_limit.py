"""Keeps a report within the protocol's limits, since the server refuses any that exceeds them."""

import msgspec
from msgspec.structs import replace

from glideway.common.messages.calls import MAX_MESSAGE_BYTES
from glideway.common.messages.report import Report

_ENVELOPE_BYTES = 16384
_LEAST_NEEDED_FIRST = (
    "account",
    "starts",
    "watched",
    "failures",
    "finished",
    "usage",
    "terms",
    "supply",
    "partitions",
)


def enforce_limits(report: Report) -> None:
    """Leaves out each part that is out of range or too large, with a note."""
    if _validation_error(report):
        _drop_invalid(report)
    for part in _LEAST_NEEDED_FIRST:
        if len(msgspec.json.encode(report)) < MAX_MESSAGE_BYTES - _ENVELOPE_BYTES:
            return
        if getattr(report, part):
            setattr(report, part, getattr(_blank(), part))
            report.add_note(f"`{part}` is left out: the report is too large")


def _drop_invalid(report: Report) -> None:
    """Drops the parts with values out of range, such as from a job that asks for 10**30 CPUs."""
    errors = {
        part: error
        for part in Report.__struct_fields__
        if (error := _validation_error(replace(_blank(), **{part: getattr(report, part)})))
    }
    for part in errors:
        setattr(report, part, getattr(_blank(), part))
    for part, error in errors.items():
        report.add_note(f"`{part}` is left out: {error}")
    if report.total is None and report.error is None:
        report.error = "the scheduler gave a value that no report can hold; run `glideway doctor`"


def _validation_error(report: Report) -> str | None:
    try:
        msgspec.json.decode(msgspec.json.encode(report), type=Report)
    except ValueError as error:
        return str(error)
    return None


def _blank() -> Report:
    return Report(id="-", time=0)
