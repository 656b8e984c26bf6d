"""Reads the Standard Workload Format of the Parallel Workloads Archive."""

import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import webencodings
from msgspec import Struct

from glideway.common.errors import GlidewayError

MAX_JOBS = 5_000_000
MAX_LINE = 10_000
MAX_CHARACTERS = 2**30
_MAX_VALUE = 10**10  # three centuries, in seconds
_FIELDS = 18
_NEEDED_FIELDS = 9
_USER_FIELD = 12
_SIZE = re.compile(r";\s*max(procs|nodes)\s*:\s*([0-9]{1,9})\b", re.IGNORECASE)


class TraceError(GlidewayError):
    """A workload log cannot be read."""


class LoggedJob(Struct, frozen=True, gc=False):
    """One job of a workload log. Times are in seconds."""

    number: int
    submit: float
    wait: float | None  # None if unknown, as for a job cancelled in the queue
    run: float
    cpus: int
    walltime: int  # 0 if unknown
    user: str = ""  # empty if unknown


class WorkloadLog(Struct):
    """The jobs of a log, and the size of the cluster if its header gives one."""

    jobs: list[LoggedJob]  # by time of submission
    cpus: int | None = None
    nodes: int = 0
    undated: int = 0  # jobs left out, as they have no time of submission


def read_trace(path: Path) -> WorkloadLog:
    """Reads a log file, plain or gzip. Raises TraceError."""
    try:
        return parse(_lines(path))
    except TraceError as error:
        raise TraceError(f"{path}: {error}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise TraceError(f"{path}: the gzip data is damaged or cut off; fetch it again") from None
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from None


def parse(lines: Iterable[str]) -> WorkloadLog:
    trace, sizes = WorkloadLog([]), {}
    for number, line in enumerate(lines, 1):
        if size := _SIZE.match(line.lstrip()):
            sizes[size[1].lower()] = int(size[2])
        elif (fields := line.partition(";")[0].split()) and not fields[0].startswith("#"):
            job = _job(fields, number)
            if job.submit < 0:
                trace.undated += 1
            else:
                trace.jobs.append(job)
            if len(trace.jobs) > MAX_JOBS:
                raise TraceError(f"it has more than {MAX_JOBS:,} jobs; replay a part of it")
    if not trace.jobs:
        raise TraceError("it holds no job; expected a log in the Standard Workload Format")
    trace.jobs.sort(key=lambda job: (job.submit, job.number))
    trace.cpus, trace.nodes = sizes.get("procs") or None, sizes.get("nodes", 0)
    return trace


def _lines(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        chunks, _ = webencodings.iter_decode(iter(lambda: stream.read(1 << 16), b""), "utf-8")
        size = 0
        for line in _split_lines(chunks):
            size += max(len(line) + 1, 32)  # so that endless blank lines are refused soon, too
            if len(line) > MAX_LINE:
                raise TraceError(f"a line is over {MAX_LINE:,} characters; is it an SWF log?")
            if size > MAX_CHARACTERS:
                raise TraceError("it is larger than 1 GiB unpacked; replay a part of it")
            yield line.strip("\ufeff\x1a")  # left by joining files, and by DOS


def _split_lines(chunks: Iterable[str]) -> Iterator[str]:
    """Yields the lines, however they end. Stops at one that is too long, to bound the memory."""
    newlines, rest = io.IncrementalNewlineDecoder(None, translate=True), ""
    for chunk in chunks:
        *lines, rest = (rest + newlines.decode(chunk)).split("\n")
        yield from lines
        if len(rest) > MAX_LINE:
            break
    yield rest


def _job(fields: list[str], line: int) -> LoggedJob:
    if len(fields) < _NEEDED_FIELDS:
        raise TraceError(
            f"line {line} has {len(fields)} of the {_FIELDS} fields of a job; "
            "fields are numbers with spaces between, and comments begin with ';'"
        )
    values = [_number(text, line, at) for at, text in enumerate(fields[:_NEEDED_FIELDS], 1)]
    number, submit, wait, run, allocated, cpu_time, _, requested, walltime = values
    user = fields[_USER_FIELD - 1] if len(fields) >= _USER_FIELD else ""
    return LoggedJob(
        number=int(number),
        submit=submit,
        wait=wait if wait >= 0 else None,
        run=next((time for time in (run, cpu_time, walltime) if time >= 0), 0),
        cpus=max(1, int(requested if requested > 0 else allocated)),
        walltime=max(0, int(walltime)),
        user="" if user.startswith("-") else user,
    )


def _number(text: str, line: int, field: int) -> float:
    try:
        if abs(value := float(text.replace(",", "."))) <= _MAX_VALUE:
            return value
    except ValueError:
        pass
    raise TraceError(
        f"line {line}, field {field}: {text[:20]!r} is not a number up to {_MAX_VALUE:,}; "
        "write -1 for an unknown value"
    )
