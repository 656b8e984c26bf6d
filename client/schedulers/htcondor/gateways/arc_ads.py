"""What a glidein's ad means if its gateway is ARC."""

import re

from classad2 import ClassAd

from glideway.client.snapshot import EndCause
from glideway.common.htcondor.values import number, text, timestamp

UNLISTED = "ARC answers, but does not list the job; did the token's subject change?"

_ONE_POLL = 20  # seconds; less than HTCondor leaves between two
_BEFORE_THE_START = re.compile(r"ARC job failed: .*(submission to LRMS|Data download failed)")
_CAUSES: dict[str, EndCause] = {  # ARC's words for Slurm and for HTCondor
    "Job timeout|job killed: (wall|cput)": "timed_out",
    "job killed: vmem": "out_of_memory",
    "Node fail": "node_failed",
}


def is_arc(ad: ClassAd) -> bool:
    return text(ad, "GridResource").lower().startswith("arc ")


def never_started(ad: ClassAd) -> bool:
    """Whether ARC failed a job on its way to the batch system. HTCondor counts that as a start."""
    return bool(_BEFORE_THE_START.match(_hold_reason(ad)))


def failed_unseen(ad: ClassAd) -> bool:
    """Whether a job is listed as running only because it has failed, which it did at once."""
    seen_for = timestamp(ad, "LastRemoteStatusUpdate") - timestamp(ad, "JobCurrentStartDate")
    failed = text(ad, "GridJobStatus") in ("FAILED", "None")  # the second, as ARC deletes it
    return is_arc(ad) and failed and seen_for < _ONE_POLL


def end_cause(ad: ClassAd) -> EndCause:
    """Why the batch system killed a job, which HTCondor then put on hold."""
    reason = _hold_reason(ad) if is_arc(ad) else ""
    return next((cause for words, cause in _CAUSES.items() if re.search(words, reason)), "")


def run_seconds(ad: ClassAd) -> float:
    """How long a completed job ran by ARC's count, or 0 if the ad does not tell.

    ARC multiplies that by the CPUs, and HTCondor adds the time for which it saw the job run.
    """
    changed_at = timestamp(ad, "EnteredCurrentStatus")
    watched = changed_at - timestamp(ad, "JobCurrentStartDate", changed_at)
    seconds = (number(ad, "RemoteWallClockTime") - watched) / max(1, number(ad, "RequestCpus"))
    return seconds if 1 <= seconds <= changed_at - timestamp(ad, "QDate") else 0


def _hold_reason(ad: ClassAd) -> str:
    return text(ad, "HoldReason") or text(ad, "LastHoldReason")
