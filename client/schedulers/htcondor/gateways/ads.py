"""Reads from a glidein's ad in the grid universe what is known of it at its gateway."""

import re

from classad2 import ClassAd

from glideway.client.schedulers.htcondor.gateways import arc_ads
from glideway.client.schedulers.htcondor.gateways.holds import RETRIES
from glideway.client.snapshot import Job, Passage, State
from glideway.common.htcondor.values import number, text, timestamp

ATTRIBUTES = [
    *("GridResource", "LastRemoteStatusUpdate", "GridResourceUnavailableTime"),
    *("HoldReason", "LastHoldReason", "NumSystemHolds", "JobStatusOnRelease", "GridJobStatus"),
]
SILENT_AFTER = 900  # seconds; HTCondor itself then calls a job's status unknown

_REMOVED, _COMPLETED, _HELD = 3, 4, 5
_HELD_BY_USER = 1
_ARC_LAG = 120  # seconds; ARC updates its states once a minute, and HTCondor asks as often
_TOKEN = re.compile(r"eyJ[\w-]+\.[\w.-]+")
_MAX_REASON = 250


def add_passage(job: Job, ad: ClassAd, status: int, now: float) -> None:
    """Sets the passage of a glidein, and corrects its state to what the gateway may still hold."""
    # It is undefined until the gateway takes the job, and 0 once the gateway has lost it.
    heard_at = timestamp(ad, "LastRemoteStatusUpdate", -1)
    job.passage = passage = Passage(_name(text(ad, "GridResource")), max(0, heard_at))
    if status == _COMPLETED:
        return
    if status == _REMOVED:
        if not is_leaving(ad):
            return
        passage.leaving, passage.hold_reason = True, _final_reason(ad)
    elif status == _HELD:
        _add_hold(passage, ad, has_arrived=heard_at >= 0)
    elif job.state is State.RUNNING and arc_ads.failed_unseen(ad):
        job.state, job.started_at = State.HELD, 0  # until ARC has told whether it ran
    if status in (_REMOVED, _HELD):
        job.started_at = _started_at(ad)
        job.state = State.RUNNING if job.started_at else State.HELD
    if status != _HELD:  # HTCondor does not ask after a job on hold
        passage.silent_since = _silent_since(ad, passage.heard_at, now)
        if passage.silent_since and job.state is State.IDLE:
            job.state, job.eligible_at = State.HELD, 0  # so other sites serve its demand
            is_down = timestamp(ad, "GridResourceUnavailableTime")
            if arc_ads.is_arc(ad) and passage.heard_at and not is_down:
                passage.hold_reason = arc_ads.UNLISTED  # HTCondor would wait for it for ever


def is_leaving(ad: ClassAd) -> bool:
    """Whether a gateway may still have a job that has been removed."""
    return timestamp(ad, "LastRemoteStatusUpdate") > 0 and text(ad, "Managed") != "ScheddDone"


def add_ending(job: Job, ad: ClassAd, *, completed: bool) -> None:
    """Sets the times of a glidein that has ended: the gateway's, or else the most it can have run.

    This schedd learns of every event late, and of none after a removal.
    """
    assert job.passage
    passage, changed_at = job.passage, timestamp(ad, "EnteredCurrentStatus")
    passage.left_at = left_at = max(changed_at, timestamp(ad, "JobFinishedHookDone"))
    passage.hold_reason = "" if completed else _final_reason(ad)
    started_at, seconds = _started_at(ad), number(ad, "RemoteWallClockTime")
    job.started_at, job.ended_at, job.node = started_at, left_at, ""
    passage.estimate = True
    passage.known_seconds = max(0, changed_at - started_at) if started_at else 0
    if not completed:
        if not started_at and 0 < passage.heard_at < left_at - SILENT_AFTER:
            job.started_at = passage.heard_at
    elif arc_ads.is_arc(ad):  # the start is when HTCondor saw it
        job.started_at = max(job.submitted_at, started_at - _ARC_LAG)
        if ran := arc_ads.run_seconds(ad):
            job.started_at = min(started_at or changed_at, changed_at - ran)
            job.ended_at = job.started_at + ran
            passage.estimate, passage.known_seconds = False, ran
    else:
        job.ended_at = timestamp(ad, "CompletionDate") or left_at
        if started_at or seconds:
            job.started_at = started_at or job.ended_at - seconds
            job.ended_at = job.started_at + seconds if seconds else job.ended_at
            passage.estimate, passage.known_seconds = False, job.ended_at - job.started_at
        else:  # it came and went between two of the gateway's own polls
            job.started_at = min(job.ended_at, max(job.submitted_at, job.ended_at - SILENT_AFTER))


def _started_at(ad: ClassAd) -> float:
    return 0 if arc_ads.never_started(ad) else timestamp(ad, "JobCurrentStartDate")


def _add_hold(passage: Passage, ad: ClassAd, *, has_arrived: bool) -> None:
    passage.hold_reason = _plain(text(ad, "HoldReason")) or "none is given"
    if number(ad, "JobStatusOnRelease") == _REMOVED:  # its removal failed
        passage.leaving = passage.beyond_retry = True
    elif number(ad, "HoldReasonCode") != _HELD_BY_USER or timestamp(ad, "JobCurrentStartDate"):
        passage.beyond_retry = has_arrived or number(ad, "NumSystemHolds") > RETRIES


def _final_reason(ad: ClassAd) -> str:
    """The reason of the hold from which a job was removed, if it was."""
    if number(ad, "LastJobStatus") != _HELD:
        return ""
    return _plain(text(ad, "HoldReason") or text(ad, "LastHoldReason"))


def _silent_since(ad: ClassAd, heard_at: float, now: float) -> float:
    if (down_at := timestamp(ad, "GridResourceUnavailableTime")) >= max(1, heard_at):
        return down_at
    since = max(heard_at, timestamp(ad, "EnteredCurrentStatus"))
    return since if now - since > SILENT_AFTER else 0


def _name(resource: str) -> str:
    """The schedd's name in "condor NAME POOL", or the address in "arc URL"."""
    return "".join(resource.split()[1:2])[:100]


def _plain(reason: str) -> str:
    return " ".join(_TOKEN.sub("(a token)", reason).split())[:_MAX_REASON]
