"""PBS Pro, with the faults of its JSON writer and the job names of its older releases."""

import calendar
import re
import time
from collections import defaultdict

from tests.client.schedulers.standins._pbs_family import ENDED, EXIT_CODES, Family, hms

BARE = re.compile(r"[-+]?(\d+\.?\d*(e\d+)?|inf|nan)", re.IGNORECASE | re.ASCII)


def as_json(members, indent="    "):
    """Quotes and backslashes stay as they are, and whatever looks like a number is bare."""
    lines = []
    for key, value in members.items():
        if isinstance(value, dict):
            value = as_json(value, indent + "    ")
        elif not BARE.fullmatch(str(value)):
            value = '"' + value.replace("\n", "\\n") + '"'
        lines.append(f'\n{indent}"{key}":{value}')
    return "{" + ",".join(lines) + f"\n{indent[4:]}}}"


def nested(attributes):
    """Turns "resources_max.mem" into a member of "resources_max", as PBS's JSON has it."""
    members = defaultdict(dict)
    for path, value in attributes.items():
        name, _, resource = path.partition(".")
        members[name] = members[name] | {resource: value} if resource else value
    return members


def document(now, **sections):
    heading = {"timestamp": now, "pbs_version": "2022.1.7", "pbs_server": "head"}
    return as_json(heading | {name: body for name, body in sections.items() if body}) + "\n"


class Commands(Family):
    name_pattern = r"[\w+-]{1,230}"
    size_pattern = r"select=1:ncpus=(?P<cpus>\d+):mem=(?P<memory_mb>\d+)mb(:ngpus=(?P<gpus>\d+))?"
    qsub_flags = "f"

    def show(self, command, env):
        now, utc = self.cluster.now, env.get("TZ") == "UTC0"
        match command:
            case ["qstat", "-t", "-f", "-F", "json"]:
                live = [tasks for tasks in self.families().values() if not over(tasks)]
                return document(now, Jobs=self.jobs(live, utc))
            case ["qstat", "-x", "-t", "-E", "-f", "-F", "json", *ids] if ids:
                families = self.families()
                return document(now, Jobs=self.jobs([families[id] for id in ids], utc))
            case ["qselect", "-H", changed, *owner] if owner in ([], ["-u", "pilot"]):
                date = time.strptime(changed, "-tm.ge.%Y%m%d%H%M.%S")
                since = calendar.timegm(date) if utc else time.mktime(date)
                ended = {id: tasks for id, tasks in self.families().items() if over(tasks)}
                ended = {id: tasks for id, tasks in ended.items() if tasks[0].own or not owner}
                recent = (
                    id for id, tasks in ended.items() if max(t.ended_at for t in tasks) >= since
                )
                return "".join(f"{id}\n" for id in recent)
            case ["qstat", "-B", "-f", "-F", "json"]:
                server = {"server_state": "Active", "query_other_jobs": str(self.shows_others)}
                server["job_history_enable"] = str(self.keeps_history)
                return document(now, Server={"head": nested(server | self.server)})
            case ["qstat", "-Q", "-f", "-F", "json"]:
                return document(now, Queue={n: nested(q) for n, q in self.all_queues().items()})
            case ["id", name]:
                return f"uid=1000({name}) gid=100(users) groups=100(users)\n"
            case ["pbsnodes", "-a", "-v", "-F", "json"]:
                return document(now, nodes={m.name: self.node(m) for m in self.cluster.machines})
        raise AssertionError(command)

    def families(self):
        families = defaultdict(list)
        for task in self.visible():
            families[f"{task.number}{'' if task.index is None else '[]'}.head"].append(task)
        return families

    def jobs(self, families, utc):
        jobs = {}
        for tasks in families:
            finished, first = over(tasks), tasks[0]
            if first.index is not None:
                array = self.job(first, "F", utc) | {"array": "True"}
                if finished or any(task.started_at for task in tasks):
                    array["job_state"] = "F" if finished else "B"
                jobs[f"{first.number}[].head"] = array
            for task in tasks:
                job = jobs[self.id(task)] = self.job(task, "F" if finished else "X", utc)
                if task.index is not None and job["job_state"] == "H":
                    job["job_state"] = "Q"  # the hold is the array's
        return jobs

    def job(self, task, ended_letter, utc):
        times = dict.fromkeys(["ctime", "qtime"], task.submitted_at)
        times |= {"stime": task.started_at, "obittime": task.ended_at}
        times |= {"mtime": max(times.values()), "etime": task.state == "idle" and task.submitted_at}
        split = time.gmtime if utc else time.localtime
        size = {"mem": f"{task.memory_mb}mb", "ncpus": task.cpus, "ngpus": task.gpus}
        select = "1:" + ":".join(f"{name}={value}" for name, value in size.items())
        return {
            **self.common(task, ended_letter),
            **{name: time.asctime(split(at)) for name, at in times.items() if at},
            "Resource_List": size | {"nodect": 1, "select": select, "walltime": hms(task.walltime)},
            "Variable_List": {"PBS_O_HOME": "/home/alice", "PS1": '\\d "\x1b[0m', "RUN": "007"},
            **({"Exit_status": EXIT_CODES[task.state]} if task.state in EXIT_CODES else {}),
            "project": "_pbs_project_default",
        }

    def node(self, machine):
        def amounts(parts):
            cpus, memory, gpus = (sum(getattr(p, key) for p in parts) for key in keys)
            return {"mem": f"{memory * 1024}kb", "ncpus": cpus, "ngpus": gpus}

        keys = ("cpus", "memory_mb", "gpus")
        return {
            "Mom": machine.name,
            "ntype": "PBS",
            "state": "offline" if machine.closed else "free",
            "jobs": ", ".join(f"{self.id(task)}/0" for task in self.running_on(machine)),
            "resources_available": amounts([machine]),
            "resources_assigned": amounts(self.running_on(machine)),
        }


def over(tasks):
    return all(task.state in ENDED for task in tasks)
