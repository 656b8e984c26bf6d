#!/usr/bin/env python3
"""toyq: a toy batch system for one machine. It exists only to try and test the example with.

    toyq list                         print the node and the jobs, as JSON
    toyq submit [OPTIONS] < SCRIPT    queue a bash script; `#TOYQ` lines in it add options
    toyq hold|release|delete ID...    change jobs
    toyq serve                        start the waiting jobs that fit, until it is interrupted

The queue is the file ~/.toyq/queue.json.
"""

import argparse
import contextlib
import fcntl
import json
import os
import pwd
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

Record = dict[str, Any]
USER = pwd.getpwuid(os.getuid()).pw_name
NODE = {"name": "toy", "cpus": 4, "memory": 8192}
PRIVATE = ("script", "output", "nice")  # the fields of a job that `list` leaves out


class Failure(Exception):
    """The command's message for stderr."""


class SubmitParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Failure(f"toyq: refused: {message}")


def execute(queue: Record, arguments: list[str], stdin: str, now: float) -> str:
    """Applies one command to the queue, and returns its output."""
    match arguments:
        case ["list"]:
            jobs = [{k: v for k, v in job.items() if k not in PRIVATE} for job in queue["jobs"]]
            node = queue["node"] | {f"free_{k}": free(queue, k) for k in ("cpus", "memory")}
            return json.dumps({"time": now, "served": queue["served"], "node": node, "jobs": jobs})
        case ["submit", *options]:
            return submit(queue, options, stdin, now)
        case ["hold" | "release" | "delete" as verb, *ids] if ids:
            return change(queue, verb, ids, now)
    raise Failure(__doc__)


def free(queue: Record, resource: str) -> int:
    taken = sum(job[resource] for job in queue["jobs"] if job["state"] == "running")
    return int(queue["node"][resource] - taken)


def submit(queue: Record, options: list[str], script: str, now: float) -> str:
    parser = SubmitParser(add_help=False)
    parser.add_argument("--name", default="job")
    parser.add_argument("--queue", choices=["main"], default="main")
    parser.add_argument("--output", default=os.devnull)  # %j stands for the job's id
    for name, default in {"cpus": 1, "memory": 1024, "walltime": 3600, "nice": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    lines = [line for line in script.splitlines() if line.startswith("#TOYQ ")]
    directives = [word for line in lines for word in shlex.split(line)[1:]]
    job = vars(parser.parse_args(directives + options))
    del job["queue"]
    if any(job[resource] > queue["node"][resource] for resource in ("cpus", "memory")):
        parser.error("the job is bigger than the node")
    job["id"] = max((other["id"] for other in queue["jobs"]), default=0) + 1
    job |= {"user": USER, "state": "waiting", "script": script}
    queue["jobs"].append(job | {"submitted": now, "started": 0, "ended": 0, "exit_code": None})
    return str(job["id"])


def change(queue: Record, verb: str, ids: list[str], now: float) -> str:
    """Holding a job that runs, or releasing one that is not held, does nothing."""
    queued = {str(job["id"]): job for job in queue["jobs"] if job["state"] != "ended"}
    for job in filter(None, map(queued.get, ids)):
        match verb, job["state"]:
            case "hold", "waiting":
                job["state"] = "held"
            case "release", "held":
                job["state"] = "waiting"
            case "delete", _:
                job.update(state="ended", ended=now)
    if gone := [f"toyq: job {each} is not in the queue" for each in ids if each not in queued]:
        raise Failure("\n".join(gone))
    return ""


@contextlib.contextmanager
def locked_queue() -> Iterator[Record]:
    """Yields the queue, and saves it afterwards."""
    folder = Path.home() / ".toyq"
    folder.mkdir(mode=0o700, exist_ok=True)
    file, new = folder / "queue.json", folder / "queue.new"
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        empty = {"served": 0, "node": NODE, "jobs": []}
        queue = json.loads(file.read_text()) if file.exists() else empty
        try:
            yield queue
        finally:
            new.write_text(json.dumps(queue))
            new.replace(file)


def serve() -> None:
    """Runs the jobs as its own children, and kills them when it ends."""
    children: dict[int, subprocess.Popen[bytes]] = {}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while True:
            with locked_queue() as queue:
                queue["served"] = time.time()
                for job in queue["jobs"]:
                    advance(queue, job, children)
            time.sleep(0.2)
    except KeyboardInterrupt:
        pass
    finally:
        for child in children.values():
            end(child)


def advance(queue: Record, job: Record, children: dict[int, subprocess.Popen[bytes]]) -> None:
    """Starts the job if it waits and fits. Ends it if it is done, deleted or out of time."""
    now, child = time.time(), children.get(job["id"])
    if job["state"] == "waiting" and all(job[k] <= free(queue, k) for k in ("cpus", "memory")):
        output = job["output"].replace("%j", str(job["id"]))
        command = ["nice", "-n", str(job["nice"]), "bash", "-c", job["script"]]
        redirect = ["sh", "-c", 'exec "$@" </dev/null >"$0" 2>&1', output]
        children[job["id"]] = subprocess.Popen([*redirect, *command], start_new_session=True)
        job.update(state="running", started=now)
    elif child:
        overdue = now > job["started"] + job["walltime"]
        if child.poll() is not None or job["state"] == "ended" or overdue:
            job.update(state="ended", ended=now, exit_code=end(children.pop(job["id"])))
    elif job["state"] == "running":  # under an earlier `toyq serve`
        job.update(state="ended", ended=now)


def end(child: subprocess.Popen[bytes]) -> int:
    """Ends the job unless it has exited, and returns its exit code. It gets 5 s to clean up."""
    for number in signal.SIGTERM, signal.SIGKILL:
        if child.poll() is None:
            os.killpg(child.pid, number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(5)
    return child.wait()


def main(arguments: list[str]) -> None:
    if arguments == ["serve"]:
        serve()
        return
    stdin = sys.stdin.read() if arguments[:1] == ["submit"] else ""
    try:
        with locked_queue() as queue:
            output = execute(queue, arguments, stdin, time.time())
    except Failure as failure:
        sys.exit(str(failure))
    print(output, end="\n" if output else "")


if __name__ == "__main__":
    main(sys.argv[1:])
