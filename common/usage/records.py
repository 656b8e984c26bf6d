"""Which records are taken, which of two versions counts, and the form in which they are kept."""

import hashlib
import math
import operator
import zlib

import msgspec
from msgspec.structs import asdict, astuple, replace

from glideway.common.messages.usage import GlideinRecord
from glideway.common.storage.usage import RecordRow
from glideway.common.usage.amounts import CHARGED, COMPLETED, DAY, KILLED, Amounts, nothing
from glideway.common.usage.timeline import MAX_SECONDS, deadline

MAX_CPUS = 1_000_000  # of one glidein; also the most GPUs
MAX_AGE = 3650 * DAY
MAX_WORK_DAYS = 1000  # the whole days that the work of one record spans, added up
_LAPSED_SECONDS = 365 * DAY  # how much longer than `retention` a record waits for its end

Shares = dict[tuple[str, str, str], Amounts]  # by kind, group and user


class Kept(msgspec.Struct, gc=False):
    """A record as its site sent it, and how far that site's clock was ahead."""

    sent: GlideinRecord
    clock_offset: float = 0

    def record(self) -> GlideinRecord:
        """Returns the record with its times by our clock."""
        sent, offset = self.sent, self.clock_offset
        if not offset:
            return sent
        return replace(
            sent,
            submitted=max(0, sent.submitted - offset),
            started=None if sent.started is None else max(0, sent.started - offset),
            ended=None if sent.ended is None else max(0, sent.ended - offset),
        )


def digest_of(site: str, record_id: str) -> int:
    """Returns the 64 bits by which a record is known, also after it has been pruned."""
    digest = hashlib.blake2b(msgspec.msgpack.encode((site, record_id)), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def refusal(record: GlideinRecord, now: float) -> str | None:
    """Returns why a record cannot be true, or None."""
    times = [time for time in (record.started, record.ended) if time is not None]
    first, last = min(times or [record.submitted]), max(times or [record.submitted])
    if max(record.cpus, record.gpus) > MAX_CPUS:
        return f"it has more than {MAX_CPUS:,} CPUs or GPUs"
    if first > now + DAY or (last > now + DAY and not record.estimate):
        return "it lies in the future; check the clocks of the site and its scheduler"
    if first < now - MAX_AGE:
        return "it is more than ten years old; check the clocks of the site and its scheduler"
    if last - first > MAX_SECONDS:
        return f"it ran for more than {MAX_SECONDS // DAY} days"
    return None


def has_too_much_work(record: GlideinRecord) -> bool:
    """Says whether the record's work would take too many rows of daily sums."""
    if not record.activity or record.started is None or record.ended is None:
        return False
    length = record.ended - record.started
    spans = (max(0, min(work.end, length) - work.start) for work in record.activity.work)
    return sum(span // DAY for span in spans) > MAX_WORK_DAYS


def merged(old: Kept, new: Kept) -> Kept:
    """Returns what is known of a glidein from two versions of its record.

    The more certain version gives the times and the size, and of two equal ones the later does.
    The other fills in what that one lacks.
    """
    best, other = (new, old) if _certainty(new.sent) >= _certainty(old.sent) else (old, new)
    record = replace(
        best.sent,
        job=best.sent.job or other.sent.job,
        node=best.sent.node or other.sent.node,
        outcome=best.sent.outcome or other.sent.outcome,
        activity=best.sent.activity or other.sent.activity,
    )
    # An offset is measured anew for each call, which must not move a glidein that is known.
    same_start = record.started == old.sent.started
    return Kept(record, old.clock_offset if same_start else best.clock_offset)


def _certainty(record: GlideinRecord) -> tuple[bool, bool, bool]:
    ended = record.ended is not None
    return ended, ended or record.started is not None, not record.estimate


def as_ended(record: GlideinRecord) -> GlideinRecord:
    """Returns the record, with the end of its walltime as an estimate if it never got an end."""
    if record.started is None or record.ended is not None:
        return record
    return replace(record, ended=deadline(record), estimate=True, activity=None)


def to_row(digest: int, site: str, kept: Kept, now: float) -> RecordRow:
    record = kept.record()
    started = record.submitted if record.started is None else record.started
    ended = max(started, as_ended(record).ended or 0)
    is_open = record.started is not None and record.ended is None
    kept_from = math.ceil(max(now, ended)) + _LAPSED_SECONDS * (record.ended is None)
    running = int(is_open and ended >= now)
    body = _pack((astuple(kept.sent), kept.clock_offset))
    return RecordRow(digest, site, started, ended, running, kept_from, body)


def from_row(row: RecordRow) -> Kept:
    sent, clock_offset = _decode_kept(_unzip(row.body))
    return Kept(GlideinRecord(**asdict(sent)), clock_offset)


def pack_shares(shares: Shares) -> bytes:
    """Packs them column by column and by user, which compresses best."""
    rows = [(group, user, kind, *each) for (kind, group, user), each in shares.items() if any(each)]
    columns = list(zip(*sorted(rows), strict=True)) or [()] * (3 + len(nothing()))
    groups, users, kinds, *amounts = columns
    del amounts[CHARGED]  # it is the sum of two others
    return _pack((kinds, groups, users, amounts))


def unpack_shares(body: bytes) -> Shares:
    kinds, groups, users, amounts = _decode_shares(_unzip(body))
    amounts.insert(CHARGED, [])
    amounts[CHARGED] = list(map(operator.add, amounts[COMPLETED], amounts[KILLED]))
    keys = zip(kinds, groups, users, strict=True)
    return dict(zip(keys, map(list, zip(*amounts, strict=True)), strict=True))


class _BareRecord(GlideinRecord, array_like=True):
    """A record as it is read from disk, where it has no names of fields."""


_decode_kept = msgspec.msgpack.Decoder(tuple[_BareRecord, float]).decode
_decode_shares = msgspec.msgpack.Decoder(
    tuple[list[str], list[str], list[str], list[list[int]]]
).decode


def _pack(value: object) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(value))


def _unzip(body: bytes) -> bytes:
    try:
        return zlib.decompress(body)
    except zlib.error as error:
        raise msgspec.DecodeError(str(error)) from None
