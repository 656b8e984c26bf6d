"""kubectl, as far as the adapter uses it. Our pods are in `glideway`, others in their queue."""

import json
import time
import zlib
from urllib.parse import parse_qsl, urlsplit

from glideway.client.schedulers.kubernetes.settings import KubernetesSettings
from glideway.common.runner import CommandError
from tests.client.schedulers.standins import StandIn

PHASES = {"running": "Running", "done": "Succeeded", "failed": "Failed", "cancelled": "Failed"}
HOME = "namespaces/glideway"


def stamp(seconds):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def refusal(reason):
    return CommandError("kubectl", "exited with code 1", 1, f"Error from server ({reason}): no\n")


def container_state(task):
    if task.state == "error":
        return {"waiting": {"reason": "ImagePullBackOff", "message": "Back-off pulling image"}}
    if task.state == "running":
        return {"running": {"startedAt": stamp(task.started_at)}}
    times = {"startedAt": stamp(task.started_at), "finishedAt": stamp(task.ended_at)}
    code, reason = (0, "Completed") if task.state == "done" else (1, "Error")
    return {"terminated": {"exitCode": code, "reason": reason, **times}}


def pod_name(task):
    return task.name.replace(".", "-") if is_tagged(task) else f"{task.name}-{task.number}"


def is_tagged(task):
    return task.name.startswith("glideway.")


def version(task):
    return str(zlib.crc32(task.state.encode()))


class Commands(StandIn):
    lacks = frozenset({"arrays", "dependent"})
    directive = '"priorityClassName": "low"'
    server = "https://cluster.example.org:6443"
    minor = 34
    quotas = ()

    def adapter(self, state_dir, **settings):
        settings.setdefault("kubernetes", KubernetesSettings(image="worker"))
        return super().adapter(state_dir, **settings)

    def answer(self, command, env, stdin):
        match command[1:]:
            case ["config", "view", "--minify", "-o=jsonpath={..cluster.server}"]:
                return self.server
            case ["version", "--client"]:
                return f"Client Version: v1.{self.minor}.3\nKustomize Version: v5.7.1\n"
            case ["get", "--raw", url]:
                return self.get(*self.locate(url))
            case ["create", "--raw", url, "-f", "-"]:
                return self.create(self.locate(url)[0], json.loads(stdin))
            case ["delete", "--raw", url, "-f", "-"]:
                return self.delete(self.locate(url)[0], json.loads(stdin)["preconditions"])
            case ["delete", "pods", "--namespace=glideway", "--wait=false", flag, *names]:
                assert flag == "--ignore-not-found"
                tasks = self.cluster.tasks
                tasks[:] = [t for t in tasks if not (t.own and pod_name(t) in names)]
                return "".join(f'pod "{name}" deleted\n' for name in names)
        raise AssertionError(command)

    def locate(self, url):
        dropped = urlsplit(self.server).path if self.minor < 34 else ""
        root, parts = f"{dropped}/api/v1/", urlsplit(url)
        assert parts.path.startswith(root)
        return parts.path.removeprefix(root), dict(parse_qsl(parts.query))

    def get(self, path, query):
        if path.endswith("/log"):
            return "the last line\n"
        if path in (f"{HOME}/resourcequotas", f"{HOME}/limitranges"):
            return self.page("List", self.quotas if "quotas" in path else [], dict, query)
        if path == "nodes":
            return self.page("NodeList", self.cluster.machines, self.node, query)
        tasks = self.cluster.tasks
        if path != "pods":
            assert path == f"{HOME}/pods"
            tasks = [task for task in tasks if task.own]
        if selector := query.pop("labelSelector", None):
            assert selector == "glideway-tag"
            tasks = list(filter(is_tagged, tasks))
        return self.page("PodList", tasks, self.pod, query)

    def page(self, kind, members, show, query):
        start = int(query.pop("continue", 0))
        end = start + int(query.pop("limit"))
        assert not query
        metadata = {"resourceVersion": "7"} | ({"continue": str(end)} if end < len(members) else {})
        items = list(map(show, members[start:end]))
        return json.dumps({"kind": kind, "apiVersion": "v1", "metadata": metadata, "items": items})

    def create(self, path, manifest):
        if path == f"{HOME}/secrets":
            return json.dumps(manifest)
        assert path == f"{HOME}/pods"
        self.before_submission(["kubectl"])
        size = manifest["spec"]["containers"][0]["resources"]["requests"]
        size = {"cpus": int(size["cpu"]), "memory_mb": int(size["memory"].removesuffix("Mi"))}
        tag = manifest["metadata"]["labels"]["glideway-tag"]
        (task,) = self.cluster.add("idle", age=0, name=tag, own=True, **size)
        return json.dumps(self.pod(task))

    def delete(self, path, preconditions):
        for task in self.cluster.tasks:
            if task.own and path == f"{HOME}/pods/{pod_name(task)}":
                pod = self.pod(task)
                if not preconditions.items() <= pod["metadata"].items():
                    raise refusal("Conflict")
                self.cluster.tasks.remove(task)
                return json.dumps(pod)
        raise refusal("NotFound")

    def pod(self, task):
        size = {"cpu": str(task.cpus), "memory": f"{task.memory_mb}Mi"}
        size |= {"nvidia.com/gpu": str(task.gpus)} if task.gpus else {}
        container = {"name": "main", "image": "worker", "resources": {"requests": size}}
        spec = {"containers": [container], "restartPolicy": "Never"}
        spec["activeDeadlineSeconds"] = task.walltime
        status = {"phase": PHASES.get(task.state, "Pending"), "qosClass": "Burstable"}
        if task.state == "held":
            spec["schedulingGates"] = [{"name": "example.org/hold"}]
        elif task.state not in ("idle", "cancelled"):
            spec["nodeName"] = self.cluster.machines[0].name
            status["startTime"] = stamp(task.started_at or task.submitted_at)
            status["containerStatuses"] = [{"name": "main", "state": container_state(task)}]
        metadata = {
            "name": pod_name(task),
            "namespace": "glideway" if task.own else task.queue,
            "uid": f"994d1241-168b-4546-{task.index or 0:04x}-{task.number:012x}",
            "resourceVersion": version(task),
            "creationTimestamp": stamp(task.submitted_at),
            "labels": {"glideway-tag": task.name} if is_tagged(task) else {"app": "batch"},
        }
        return {"metadata": metadata, "spec": spec, "status": status}

    def node(self, machine):
        size = {"cpu": str(machine.cpus), "memory": f"{machine.memory_mb * 1024}Ki", "pods": "110"}
        size["nvidia.com/gpu"] = str(machine.gpus)
        ready = [{"type": "Ready", "status": "True"}]
        return {
            "metadata": {"name": machine.name, "uid": machine.name, "creationTimestamp": stamp(1)},
            "spec": {"unschedulable": True} if machine.closed else {},
            "status": {"capacity": size, "allocatable": size, "conditions": ready},
        }
