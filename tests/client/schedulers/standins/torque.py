"""Torque 6."""

from xml.sax.saxutils import escape

from tests.client.schedulers.standins._pbs_family import EXIT_CODES, Family, hms


def as_xml(members):
    return "".join(
        f"<{tag}>{as_xml(value) if isinstance(value, dict) else escape(str(value))}</{tag}>"
        for tag, value in members.items()
    )


def document(tag, records):
    return "<Data>" + "".join(as_xml({tag: record}) for record in records) + "</Data>\n"


def as_text(heading, **attributes):
    return f"{heading}\n" + "".join(f"    {k} = {v}\n" for k, v in attributes.items()) + "\n"


class Commands(Family):
    name_pattern = r"[A-Za-z]\S{,255}"
    size_pattern = r"ppn=(?P<cpus>\d+)(:gpus=(?P<gpus>\d+))?\n#PBS -l mem=(?P<memory_mb>\d+)mb"

    def show(self, command, env):
        match command:
            case ["qstat", "-t", "-x"]:
                tasks = (t for t in self.visible() if self.keeps_history or not t.ended_at)
                return '<?xml version="1.0"?>\n' + document("Job", map(self.job, tasks))
            case ["qstat", "-B", "-f"]:
                server = {"server_state": "Active", "total_jobs": len(self.cluster.tasks)}
                server |= {"query_other_jobs": True} if self.shows_others else {}
                server |= {"keep_completed": 300} if self.keeps_history else {}
                return as_text("Server: head", **(server | self.server), pbs_version="6.1.2")
            case ["qstat", "-Q", "-f"]:
                return "".join(as_text(f"Queue: {n}", **q) for n, q in self.all_queues().items())
            case ["pbsnodes", "-x"]:
                return document("Node", map(self.node, self.cluster.machines))
        raise AssertionError(command)

    def job(self, task):
        times = dict.fromkeys(["ctime", "qtime"], task.submitted_at)
        times |= {"start_time": task.started_at, "comp_time": task.ended_at}
        times |= {"mtime": max(times.values()), "etime": task.state == "idle" and task.submitted_at}
        nodes = f"1:ppn={task.cpus}" + (f":gpus={task.gpus}" if task.gpus else "")
        wanted = {"mem": f"{task.memory_mb}mb", "nodes": nodes, "walltime": hms(task.walltime)}
        in_array = {"Job_Name": f"{task.name}-{task.index}", "job_array_id": task.index}
        return {
            "Job_Id": self.id(task),
            **self.common(task, "C"),
            **{name: at for name, at in times.items() if at},
            "Resource_List": wanted,
            "Variable_List": "PBS_O_HOME=/home/alice,PS1=\x1b[0m",
            **({"exit_status": EXIT_CODES[task.state]} if task.state in EXIT_CODES else {}),
            **({} if task.index is None else in_array),
        }

    def node(self, machine):
        slots, used = [], 0
        for task in self.running_on(machine):
            last = f"-{used + task.cpus - 1}" if task.cpus > 1 else ""
            slots.append(f"{used}{last}/{self.id(task)}")
            used += task.cpus
        state = "job-exclusive" if used >= machine.cpus else "free"
        return {
            "name": machine.name,
            "state": "offline" if machine.closed else state,
            "power_state": "Running",
            "np": machine.cpus,
            **({"jobs": ",".join(slots)} if slots else {}),
            "status": f"opsys=linux,physmem={machine.memory_mb * 1024}kb,state=free",
            "gpus": machine.gpus,
        }
