"""Reads the job lines that worker/activity.sh prints into a glidein's log.

    glideway-jobs SCOPE joined=SECONDS WORD... end

With the scope `all`, a line lists all jobs that have ended; with `more`, those since the line
before. `unknown` says that the worker cannot tell. Times are seconds since the glidein started, and
names are percent-encoded. The words are:

    FATE,START,END,CORE_SECONDS,JOBS,USER,GROUP    jobs that have ended
    running,START,CORES,JOBS,USER,GROUP            jobs that run; each line lists them all
    job,CLUSTER.PROC.QDATE,SECONDS,STARTS,STATED   an outlasted job; each line lists them all

A pool job can write to the log, so whatever does not have this form is skipped.
"""

import re
from typing import Any
from urllib.parse import unquote

from msgspec import Struct

from glideway.client.glideins.activity.merging import Row, merge
from glideway.common.messages.fields import MAX_NAME
from glideway.common.messages.usage import MAX_WORK, Activity, Work

OPEN_END = 1e9  # of jobs that ran when a glidein was killed; its record says when that was
_MAX_WORDS = 5000  # the worker prints fewer from one `all` line to the next
_MAX_REPEATED = 300  # of the words of each sort that every line lists
_MAX_CORES = 1e6

_ANY_LINE = re.compile(r"^\n?glideway-jobs .*\n?", re.MULTILINE)
_LINE = re.compile(
    r"^glideway-jobs (all|more|unknown) joined=([0-9]{0,9})( .*)? end\r?$", re.MULTILINE
)
_TIME, _COUNT, _NAME = "([0-9]{1,9})", "([1-9][0-9]{0,8})", "([A-Za-z0-9._@%-]{0,140})"
_ENDED = re.compile(
    f"(completed|killed|outlasted),{_TIME},{_TIME},([0-9]{{1,15}}),{_COUNT},{_NAME},{_NAME}"
)
_RUNNING = re.compile(f"running,{_TIME},{_COUNT},{_COUNT},{_NAME},{_NAME}")
_OUTLASTED = re.compile(rf"job,((?:[0-9]{{1,11}}\.){{2}}[0-9]{{1,11}}),{_TIME},{_TIME},([01])")


class OutlastedJob(Struct, frozen=True):
    """A pool job that was killed because its glidein's time was up."""

    id: str  # its cluster, process and time of submission, between dots
    seconds: float  # that it had run
    earlier_starts: int  # anywhere in the pool
    stated: bool  # whether it has a MaxRuntime


def without_job_lines(text: str) -> str:
    return _ANY_LINE.sub("", text)


def read_activity(text: str, seconds: float | None) -> tuple[Activity | None, list[OutlastedJob]]:
    """What the end of a log says of a glidein that ran for `seconds`, or for an unknown time.

    There is no activity without an `all` line, because missing jobs would pass for idle time.
    """
    lines: list[re.Match[str]] = []
    for line in _LINE.finditer(text):
        if line[1] == "all":
            lines = [line]
        elif line[1] == "unknown":
            lines = []
        elif lines:
            lines.append(line)
    if not lines:
        return None, []
    end = OPEN_END if seconds is None else seconds
    words = " ".join(line[3] or "" for line in lines).split(maxsplit=_MAX_WORDS)[:_MAX_WORDS]
    latest = (lines[-1][3] or "").split()[:_MAX_WORDS]
    ended = [_ended(*fields, limit=end) for fields in _matching(_ENDED, words)]
    running = [_running(*fields, end=end) for fields in _matching(_RUNNING, latest)[:_MAX_REPEATED]]
    running = merge(running, max(MAX_WORK - len(ended), MAX_WORK // 2), same_end=True)
    work = [_work(row) for row in merge(ended, MAX_WORK - len(running)) + running]
    starts = [each.start for each in work] + ([min(int(lines[-1][2]), end)] if lines[-1][2] else [])
    outlasted = {
        job: OutlastedJob(job, min(int(ran), end), int(earlier), stated == "1")
        for job, ran, earlier, stated in _matching(_OUTLASTED, latest)[:_MAX_REPEATED]
    }
    return Activity(min(starts, default=None), work), list(outlasted.values())


def _matching(pattern: re.Pattern[str], words: list[str]) -> list[tuple[Any, ...]]:
    return [found.groups() for found in map(pattern.fullmatch, words) if found]


def _ended(*fields: Any, limit: float) -> Row:
    fate, first, last, core_seconds, jobs, user, group = fields
    end = min(int(last), limit)
    start = min(int(first), end)
    return Row(fate, _name(user), _name(group), start, end, int(core_seconds), int(jobs))


def _running(*fields: Any, end: float) -> Row:
    first, cores, jobs, user, group = fields
    start = min(int(first), end)
    core_seconds = int(cores) * (end - start)
    return Row("killed", _name(user), _name(group), start, end, core_seconds, int(jobs))


def _name(encoded: str) -> str:
    return "".join(each if each.isprintable() else "?" for each in unquote(encoded))[:MAX_NAME]


def _work(row: Row) -> Work:
    cores = min(row.core_seconds / (row.end - row.start), _MAX_CORES) if row.end > row.start else 0
    return Work(row.start, row.end, cores, row.fate, row.jobs, row.user, row.group)
