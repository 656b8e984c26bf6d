"""Reads a schedd's jobs in bounded memory: in groups of equal jobs, or else page by page."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from classad2 import ClassAd
from htcondor2 import HTCondorException, QueryOpt, Schedd

from glideway.common.htcondor.values import number, text

# What the bindings raise when a daemon cannot be reached, refuses us or hangs up.
FAILURES = (HTCondorException, OSError, RuntimeError, ValueError)

# The bindings hold a whole answer in memory, even with `callback=`, at some 2 kB an ad.
PAGE_ADS = 20_000
MAX_PAGES = 16

_JOB_ID = re.compile(r"\d+\.\d+")
# Every job has these three. A group has one only if the attributes that were asked for refer to it.
_LACKS_ONE = "MyType is undefined || QDate is undefined || GlobalJobId is undefined"
_IS_GROUP = f"JobIds isnt undefined && ({_LACKS_ONE})"


class JobGroup(NamedTuple):
    """One job, or several that are equal in the attributes that were asked for."""

    ad: ClassAd
    first_id: str
    size: int


def queue_summary(schedd: Schedd) -> ClassAd:
    """The schedd's job counts and its clock."""
    # With a limit the schedd answers from its counters, without a walk through the queue.
    [summary] = schedd.query(opts=QueryOpt.SummaryOnly, limit=1)
    return summary


def grouped_jobs(schedd: Schedd, constraint: str, attributes: list[str]) -> list[JobGroup] | None:
    """The jobs that match, as the schedd groups them; None if it cannot, or makes too many groups.

    An empty list means that no job matches. The schedd adds whatever the attributes refer to.
    """
    # The schedd tests the constraint on each job, and again on each group, which lacks most
    # attributes. Without a limit it answers with no ads at all.
    job_or_group = f"({_IS_GROUP}) || ({constraint})"
    found = schedd.query(job_or_group, attributes, opts=QueryOpt.GroupBy, limit=PAGE_ADS)
    if not found:  # also the answer of a schedd that failed to group, so look for a job
        return None if schedd.query(constraint, ["ClusterId"], limit=1) else []
    if len(found) >= PAGE_ADS:
        return None
    groups = []
    for ad in found:
        first, size = _JOB_ID.match(text(ad, "JobIds")), number(ad, "JobCount")
        if not first or not size:
            return None
        groups.append(JobGroup(ad, first[0], size))
    return groups


def single_jobs(
    schedd: Schedd, constraint: str, attributes: list[str], expected: int
) -> Iterator[JobGroup]:
    """Each job that matches as a group of its own, read in enough pages for `expected` jobs.

    A job's id decides its page, so none comes twice while the queue changes.
    """
    pages = min(MAX_PAGES, math.ceil(expected / PAGE_ADS) or 1)
    for page in range(pages):
        on_page = f"(ClusterId + ProcId) % {pages} == {page} && ({constraint})"
        for ad in schedd.query(on_page, [*attributes, "ClusterId", "ProcId"]):
            yield JobGroup(ad, job_id(ad), 1)


def job_id(ad: ClassAd) -> str:
    return f"{ad['ClusterId']}.{ad['ProcId']}"
