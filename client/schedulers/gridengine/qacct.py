"""Reads finished jobs from the output of `qacct -j`. Bad text raises ValueError."""

import re
from collections.abc import Iterator

from glideway.client.schedulers.gridengine.format import Complexes, parse_seconds, parse_time
from glideway.client.snapshot import Job, State

_FIELD = re.compile(r"^(\w+) +(.*)|^={20,}$", re.MULTILINE)
_NEEDED = {"qname", "owner", "jobname", "jobnumber", "qsub_time", "start_time", "end_time"}
_NEEDED |= {"taskid", "slots", "failed", "exit_status"}


def parse_finished(output: str, complexes: Complexes, user: str, tool: str | None) -> list[Job]:
    """Of a job that ran several times, the last run."""
    if not output.endswith("\n"):
        raise ValueError("the output is cut off")
    ran = (record for record in _records(output) if _is_a_run(record))
    jobs = (_to_job(record, complexes, user, tool) for record in ran)
    return list({job.id: job for job in jobs}.values())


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
    """Not the closing summary, a failed start or a part of a parallel job."""
    if "qname" not in record:
        return False
    if not record.keys() >= _NEEDED:
        raise ValueError("a field is missing")
    return record["start_time"] != "-/-" and record.get("pe_taskid", "NONE") == "NONE"


def _to_job(record: dict[str, str], complexes: Complexes, user: str, tool: str | None) -> Job:
    number, task, own = record["jobnumber"], record["taskid"], record["owner"] == user
    requests = dict(re.findall(r"(\w+)=([^,\s]*)", record.get("category", "")))
    size = complexes.size(requests, int(record["slots"]))
    tool_text = record.get("jobname" if tool == "name" else tool or "", "")
    return Job(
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
        label=record["jobname"] if own else "",
    )
