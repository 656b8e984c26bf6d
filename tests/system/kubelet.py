"""A real node for the cluster of kubernetes.py: a kubelet, containerd and runc.

They get namespaces of their own, in which one cgroup of the test's stands for the machine's whole
tree, and plain files for its sysctls. Pods have their own addresses, and reach the node at ADDRESS.
"""

import contextlib
import json
import os
import subprocess
import time
import uuid
from pathlib import Path

from tests.support import eventually, free_port
from tests.system import worker_image
from tests.system.htcondor import condor as run
from tests.system.kubernetes import BIN

NAME, ADDRESS, IMAGE = "real", "10.99.0.1", "localhost/worker:1"
CGROUPS, PREFIX = Path("/sys/fs/cgroup"), "glideway-test."
# The kubelet insists on these values, and would set them for the whole machine.
SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}
CONTAINERD = """
version = 2
root = "{folder}/disk/containerd"
state = "{folder}/disk/state"
grpc.address = "{folder}/socket"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni" }}
"""


def sysctls():
    return {name: Path("/proc/sys", name).read_text() for name in SYSCTLS}


def parent_cgroups():
    """Where the node's cgroup goes in each hierarchy, by the hierarchy's mount point.

    With v1 that is this process's cgroup, whose limits thus still hold. With v2, only the root may
    have both processes and children with limits.
    """
    if (CGROUPS / "cgroup.controllers").exists():
        return {CGROUPS: CGROUPS}
    found = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        if (mount := CGROUPS / (controllers.removeprefix("name=") or "unified")).is_dir():
            found[mount] = mount / own.lstrip("/")
    return found


def remove_cgroup(cgroup):
    """Returns whether it is gone. It cannot go before its last process has."""
    with contextlib.suppress(OSError):
        for folder, _, _ in os.walk(cgroup, topdown=False):
            Path(folder).rmdir()
    return not cgroup.exists()


@contextlib.contextmanager
def cgroup_in(parent, name):
    for other in parent.glob(f"{PREFIX}*"):  # a testbed that is killed leaves its own, empty
        if int(other.name.split(".")[1]) < time.time() - 3600:
            remove_cgroup(other)
    try:
        for made in parent / name, parent / name / "daemons":
            made.mkdir()
            if (made / "cpuset.mem_exclusive").exists():
                for file in "cpuset.cpus", "cpuset.mems":  # with v1, they start empty
                    (made / file).write_text((parent / file).read_text())
        yield parent / name
    finally:
        eventually(lambda: remove_cgroup(parent / name), timeout=120)


class Node:
    def __init__(self, cluster, folder):
        self.cluster, self.folder = cluster, folder

    def start(self, stack):
        before = sysctls()
        run("ip", "address", "add", f"{ADDRESS}/32", "dev", "lo")
        stack.callback(run, "ip", "address", "delete", f"{ADDRESS}/32", "dev", "lo")
        name = f"{PREFIX}{int(time.time())}.{uuid.uuid4().hex}"
        cgroups = {
            mount: stack.enter_context(cgroup_in(parent, name))
            for mount, parent in parent_cgroups().items()
        }
        self.configure()
        worker_image.write(self.folder / "image.tar", IMAGE)
        stack.enter_context(self.daemons(cgroups))
        stack.enter_context(self.cluster.component("kube-scheduler"))
        eventually(lambda: " Ready " in self.cluster.kubectl("get", "nodes"), 180, pause=0.5)
        assert sysctls() == before

    def configure(self):
        folder = self.folder
        addresses = {"type": "host-local", "subnet": "10.98.0.0/24", "dataDir": f"{folder}/leases"}
        link = {"type": "ptp", "ipam": addresses | {"routes": [{"dst": f"{ADDRESS}/32"}]}}
        network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [link]}
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": f"unix://{folder}/socket",
            "address": ADDRESS,
            "port": free_port(),
            "healthzPort": 0,
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "podLogsDir": f"{folder}/logs",
            "protectKernelDefaults": True,
            "makeIPTablesUtilChains": False,
            "failSwapOn": False,
            "singleProcessOOMKill": True,  # as cgroups v1 always do
            "evictionHard": {"memory.available": "0%"},  # which turns off the other thresholds too
            "imageGCHighThresholdPercent": 100,
            "syncFrequency": "2s",
            "nodeStatusUpdateFrequency": "1s",
            "volumeStatsAggPeriod": "2s",
        }
        for made in "cni", "disk", "cgroups", "logs":
            (folder / made).mkdir()
        (folder / "cni" / "pods.conflist").write_text(json.dumps(network))
        (folder / "kubelet.json").write_text(json.dumps(kubelet))
        (folder / "containerd.toml").write_text(CONTAINERD.format(folder=folder, image=IMAGE))

    def script(self, cgroups):
        """What the first process of the node's namespaces does."""
        folder, view = self.folder, self.folder / "cgroups"
        lines = ["mount -t tmpfs tmpfs disk", "mount -t tmpfs tmpfs cgroups"]
        for mount, cgroup in cgroups.items():
            place = view / mount.relative_to(CGROUPS)
            lines += [f"mkdir -p {place}", f"mount --bind {cgroup} {place}"]
        lines += [f"umount -R {CGROUPS}", f"mount --rbind {view} {CGROUPS}", f"umount -R {view}"]
        for name, value in SYSCTLS.items():
            file = name.replace("/", ".")
            lines += [f"echo {value} >{file}", f"mount --bind {file} /proc/sys/{name}"]
        return [
            *lines,
            "mount --bind /dev/null /dev/kmsg",
            "containerd --config=containerd.toml &>containerd.log &",
            "until [ -S socket ]; do kill -0 $!; sleep 0.1; done",
            f"ctr --address={folder}/socket --namespace=k8s.io images import image.tar",
            "rm image.tar",
            f"{BIN}/kubelet --config=kubelet.json --kubeconfig={self.cluster.admin} "
            f"--root-dir={folder}/disk/kubelet --cert-dir={folder}/certificates "
            f"--hostname-override={NAME} --node-ip={ADDRESS} --oom-score-adj=0 &",
            "wait $!",
        ]

    @contextlib.contextmanager
    def daemons(self, cgroups):
        """Runs the node. When its first process is killed, all its pods and mounts go with it."""
        (self.folder / "node.sh").write_text("\n".join(self.script(cgroups)))
        join = "".join(f"echo 0 >{cgroup}/cgroup.procs; " for cgroup in cgroups.values())
        leave = "".join(f"echo 0 >{cgroup}/daemons/cgroup.procs; " for cgroup in cgroups.values())
        # The cgroup namespace is rooted where its maker is. With v2, no process may stay there.
        inner = f"{leave}exec unshare --mount --pid --mount-proc --kill-child bash -e node.sh"
        command = ["sh", "-ec", f"{join}exec unshare --cgroup sh -ec '{inner}'"]
        with (self.folder / "kubelet.log").open("w") as log:
            options = {"cwd": self.folder, "env": {"PATH": "/usr/sbin:/usr/bin"}}
            process = subprocess.Popen(command, stdout=log, stderr=log, **options)
        try:
            yield
        finally:
            process.kill()
            process.wait()
            for file in self.folder.glob("*.log"):
                print(file.read_text(errors="replace")[-4000:])
