"""Builds a glidein's pod, and the Secret that carries its script and files."""

import base64
import json
from pathlib import PurePath
from typing import Any

from glideway.client.schedulers.kubernetes.parse import TAG_LABEL
from glideway.client.schedulers.kubernetes.settings import KubernetesSettings, Toleration
from glideway.client.schedulers.launch import Launch
from glideway.common.errors import RejectedError

Manifest = dict[str, Any]
MAX_SECRET_BYTES = 2**20  # the API server's limit
# The kubelet keeps this file equal to this annotation of the pod, and empty while there is none.
RETIRE_ANNOTATION, RETIRE_FILE = "glideway-retire", PurePath("/glideway/pod/retire")
_NOBODY = 65534  # some jobs need an account with a name, and nearly every image has this one
_WHEREABOUTS = {"GLIDEWAY_NODE": "spec.nodeName", "GLIDEWAY_POD_UID": "metadata.uid"}
_OF_CONTAINER = {"env", "envFrom", "imagePullPolicy", "volumeMounts"}
_FIXED = {"containers", "restartPolicy", "activeDeadlineSeconds", "automountServiceAccountToken"}


def pod_name(launch: Launch) -> str:
    return launch.tag.replace(".", "-")


def pod(launch: Launch, settings: KubernetesSettings) -> Manifest:
    """Returns the pod's manifest, with the site's `directives` merged in."""
    _check(launch, settings)
    container = _container(launch, settings)
    spec: Manifest = {
        "restartPolicy": "Never",
        "activeDeadlineSeconds": launch.shape.walltime,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            **dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), _NOBODY),
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "nodeSelector": settings.node_selector,
        "tolerations": list(map(_toleration, settings.tolerations)),
        "containers": [container],
        "volumes": [
            {"name": "work", "emptyDir": {}},
            {"name": "given", "secret": {"secretName": pod_name(launch), "defaultMode": 0o440}},
        ],
    }
    if launch.can_retire:
        field = {"fieldPath": f"metadata.annotations['{RETIRE_ANNOTATION}']"}
        files = {"items": [{"path": RETIRE_FILE.name, "fieldRef": field}]}
        spec["volumes"].append({"name": "glideway-pod", "downwardAPI": files})
        mount = {"name": "glideway-pod", "mountPath": str(RETIRE_FILE.parent)}
        container["volumeMounts"].append(mount)  # a mount with `subPath` would never change
    for line in launch.directives([]):
        for name, value in _fields(line).items():
            target = container if name in _OF_CONTAINER else spec
            target[name] = _merged(target.get(name), value)
    return {"apiVersion": "v1", "kind": "Pod", "metadata": _metadata(launch), "spec": spec}


def secret(launch: Launch, data: dict[str, str], pod_uid: str) -> Manifest:
    """Returns the Secret's manifest.

    The pod owns it, so the cluster deletes it with the pod even if this client is gone.
    """
    owner = {"apiVersion": "v1", "kind": "Pod", "name": pod_name(launch), "uid": pod_uid}
    metadata = _metadata(launch) | {"ownerReferences": [owner]}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data}


def script(launch: Launch) -> str:
    """Returns the job script, after lines that tell it where it is and when its walltime began.

    `activeDeadlineSeconds` runs from when the kubelet takes the pod, and no pod is told that time.
    But the kubelet writes this script just then, before it pulls the image.
    """
    where = "gw_node=$GLIDEWAY_NODE gw_job=$GLIDEWAY_POD_UID"  # the host's name is the pod's
    return f'gw_walltime_began=$(stat -Lc %Y "$0")\n{where}\n{launch.body}'


def secret_data(launch: Launch) -> dict[str, str]:
    """Returns the Secret's contents: the script and the input files, in base64."""
    files = {"job": script(launch).encode()}
    for number, path in enumerate(launch.inputs):
        try:
            with path.open("rb") as file:
                files[f"input{number}"] = file.read(MAX_SECRET_BYTES + 1)
        except OSError as error:
            raise RejectedError(f"cannot read {path} ({error.strerror})") from None
        if sum(map(len, files.values())) > MAX_SECRET_BYTES:
            raise RejectedError(f"{path} does not fit in a Secret of 1 MB; put it in the image")
    return {key: base64.b64encode(content).decode() for key, content in files.items()}


def _check(launch: Launch, settings: KubernetesSettings) -> None:
    if not settings.image:
        raise RejectedError("set `kubernetes.image` to an image that has bash and HTCondor")
    if launch.kind.submit_arguments:
        raise RejectedError("kubernetes takes no `submit_arguments`; use `directives`")
    if launch.kind.queue not in (None, "", settings.namespace):
        raise RejectedError(
            "kubernetes has no queues; remove `queue`, and set `kubernetes.namespace` instead"
        )


def _metadata(launch: Launch) -> Manifest:
    return {"name": pod_name(launch), "labels": {TAG_LABEL: launch.tag}}


def _container(launch: Launch, settings: KubernetesSettings) -> Manifest:
    shape = launch.shape
    size = {"cpu": str(shape.cpus), "memory": f"{launch.memory_mb}Mi"}
    if shape.disk_mb:
        size["ephemeral-storage"] = f"{shape.disk_mb}Mi"
    if shape.gpus:
        size[settings.gpu_resource] = str(shape.gpus)
    inputs = [
        {"name": "given", "mountPath": f"/work/{path.name}", "subPath": f"input{number}"}
        for number, path in enumerate(launch.inputs)
    ]
    whereabouts = [
        {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}
        for name, path in _WHEREABOUTS.items()
    ]
    return {
        "name": "glidein",
        "image": settings.image,
        "command": ["bash", "/glideway/job"],
        "workingDir": "/work",
        "env": [*({"name": name, "value": "/work"} for name in ("HOME", "TMPDIR")), *whereabouts],
        "terminationMessagePolicy": "FallbackToLogsOnError",  # see last_words.py
        "resources": {"requests": size, "limits": size},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [
            {"name": "work", "mountPath": "/work"},
            {"name": "given", "mountPath": "/glideway/job", "subPath": "job"},
            *inputs,
        ],
    }


def _toleration(toleration: Toleration) -> Manifest:
    operator = "Exists" if toleration.value is None else "Equal"
    return {k: v for k, v in toleration._asdict().items() if v} | {"operator": operator}


def _fields(directive: str) -> Manifest:
    """Parses one of the site's `directives` into fields of the pod's spec."""
    try:
        fields: Manifest = json.loads(f"{{{directive}}}")
    except (ValueError, RecursionError):
        raise RejectedError(
            "on kubernetes, each of `directives` is a field of the pod's spec in JSON, such as "
            f"""'"priorityClassName": "low"'; fix the one that begins {directive[:20]!r}"""
        ) from None
    for name in _FIXED.intersection(fields):
        raise RejectedError(f"Glideway sets a pod's {name} itself; remove it from `directives`")
    return fields


def _merged(ours: object, theirs: object) -> object:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours | theirs
    if isinstance(ours, list) and isinstance(theirs, list):
        return ours + theirs
    return theirs
