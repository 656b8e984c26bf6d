"""Reads finished jobs from the output of qacct. Bad text raises ValueError."""

import re
from collections.abc import Iterator

from glideway.client.schedulers.gridengine.parse import Complexes, parse_seconds, parse_time
from glideway.client.snapshot import EndCause, Job, State
from glideway.common.text import counted

_FIELD = re.compile(r"^(\w+) +(.*)|^={20,}$", re.MULTILINE)
_NEEDED = {"qname", "owner", "jobname", "jobnumber", "qsub_time", "start_time", "end_time"}
_NEEDED |= {"taskid", "slots", "failed", "exit_status"}


def parse_finished(
    output: str, complexes: Complexes, user: str, tool: str | None, notes: list[str]
) -> list[Job]:
    """Returns the jobs in the output of `qacct -j`. Of several runs, the last one counts."""
    if not output.endswith("\n"):
        raise ValueError("the output is cut off")
    jobs, unread = {}, 0
    for record in _records(output):
        try:
            if _is_a_run(record):
                job = _to_job(record, complexes, user, tool)
                jobs[job.id] = job
        except ValueError:
            unread += 1
    if unread:
        notes.append(f"{counted(unread, 'record')} of qacct could not be read")
    return list(jobs.values())


def _records(output: str) -> Iterator[dict[str, str]]:
    record: dict[str, str] = {}
    for match in _FIELD.finditer(output):
        if match[1]:
            record.setdefault(match[1], match[2].strip())
        elif record:
            yield record
            record = {}
    yield record


def _is_a_run(record: dict[str, str]) -> bool:
    """Whether it is a job's run, and not the summary, a failed start or part of a parallel job."""
    if "qname" not in record:
        return False
    if not record.keys() >= _NEEDED:
        raise ValueError("a field is missing")
    return record["start_time"] != "-/-" and record.get("pe_taskid", "NONE") == "NONE"


def _to_job(record: dict[str, str], complexes: Complexes, user: str, tool: str | None) -> Job:
    number, task, own = record["jobnumber"], record["taskid"], record["owner"] == user
    requests = dict(re.findall(r"(\w+)=([^,\s]*)", record.get("category", "")))
    size = complexes.size(requests, max(0, int(record["slots"])))
    tool_text = record.get("jobname" if tool == "name" else tool or "", "")
    job = Job(
        id=f"{number}.{task}" if task.isdecimal() else number,
        array_id=number if task.isdecimal() else "",
        state=State.ENDED,
        partitions=(record["qname"],),
        cpus=size.cpus,
        memory_mb=size.memory_mb,
        gpus=size.gpus,
        submitted_at=parse_time(record["qsub_time"]),
        started_at=parse_time(record["start_time"]),
        ended_at=parse_time(record["end_time"]),
        succeeded=record["failed"] == record["exit_status"] == "0",
        walltime=parse_seconds(requests.get("h_rt", "")),
        tool_text="" if tool_text == "NONE" else tool_text,
        own=own,
        user=record["owner"],
        label=record["jobname"] if own else "",
    )
    if own:
        job.node, job.end_cause = record.get("hostname", ""), _end_cause(job, record)
    return job


def _end_cause(job: Job, record: dict[str, str]) -> EndCause:
    """Only some forks name who deleted a job. In others, qdel looks like any other signal."""
    if record.get("deleted_by", "NONE") != "NONE":
        return "cancelled"
    # The clock of h_rt starts a moment before the job does.
    return "timed_out" if 0 < job.walltime <= job.ended_at - job.started_at + 1 else ""


def has_usage(summary: str) -> bool:
    """Returns whether qacct's "Total System Usage" counts any run time."""
    return bool(re.search(r"^=+\n *0*[1-9]", summary, re.MULTILINE))
