"""A real Kubernetes API server on loopback. Tests set each status, or add kubelet.py's node."""

import contextlib
import json
import os
import ssl
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import trustme

from tests.client.schedulers.standins.kubernetes import stamp
from tests.support import ROOT, eventually, free_port

BIN = Path("/opt/kubernetes/bin")
DEPLOY = ROOT / "deploy" / "kubernetes"


class Kubelet(BaseHTTPRequestHandler):
    """Serves the logs that a test has put in `server.logs`."""

    def do_GET(self):
        self.server.paths.append(self.path)
        pod = self.path.split("/")[3]
        self.send_response(200 if pod in self.server.logs else 404)
        self.end_headers()
        self.wfile.write(self.server.logs.get(pod, "").encode())

    def log_message(self, *_):
        pass


class Cluster:
    def __init__(self, folder, stack):
        self.folder, self.stack, self.port = folder, stack, free_port()
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        self.certificate = authority.issue_cert("127.0.0.1")
        self.admin = self.kubeconfig("admin", "admin-token")
        self.kubelet = ThreadingHTTPServer(("127.0.0.1", 0), Kubelet)

    def start(self):
        folder, etcd = self.folder, f"http://127.0.0.1:{free_port()}"
        key, certificate = folder / "key.pem", folder / "cert.pem"
        self.certificate.private_key_pem.write_to_path(key)
        self.certificate.cert_chain_pems[0].write_to_path(certificate)
        (folder / "tokens.csv").write_text("admin-token,admin,1,system:masters\n")
        self.stack.enter_context(
            self.running(
                *("etcd", f"--data-dir={folder}/etcd", "--unsafe-no-fsync"),
                *(f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
                f"--listen-peer-urls=http://127.0.0.1:{free_port()}",
            )
        )
        self.stack.enter_context(
            self.running(
                *("kube-apiserver", f"--etcd-servers={etcd}", f"--secure-port={self.port}"),
                *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
                *(f"--tls-cert-file={certificate}", f"--tls-private-key-file={key}"),
                *(f"--service-account-{use}-file={key}" for use in ("key", "signing-key")),
                *("--service-account-issuer=testbed", "--service-cluster-ip-range=10.0.0.0/24"),
                *(f"--token-auth-file={folder}/tokens.csv", "--authorization-mode=RBAC"),
                *(
                    "--endpoint-reconciler-type=none",
                    "--kubelet-preferred-address-types=InternalIP",
                ),
                "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            )
        )
        eventually(lambda: self.kubectl("get", "--raw=/readyz"), timeout=180, pause=0.5)
        controllers = "--controllers=garbagecollector,resourcequota"
        self.stack.enter_context(self.component("kube-controller-manager", controllers))
        self.start_kubelet()
        self.kubectl("create", "namespace", "others")
        self.kubectl("apply", "-f", DEPLOY / "namespace.yaml", "-f", DEPLOY / "cluster.yaml")
        self.token = self.kubectl("create", "token", "glideway", "--namespace=glideway").strip()
        self.site = self.kubeconfig("site", self.token)

    def start_kubelet(self):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.certificate.configure_cert(tls)
        self.kubelet.socket = tls.wrap_socket(self.kubelet.socket, server_side=True)
        self.kubelet.logs, self.kubelet.paths = {}, []
        threading.Thread(target=self.kubelet.serve_forever, daemon=True).start()
        self.stack.enter_context(self.kubelet)
        self.stack.callback(self.kubelet.shutdown)

    @contextlib.contextmanager
    def running(self, program, *flags):
        with (self.folder / f"{program}.log").open("w") as log:
            process = subprocess.Popen([BIN / program, *flags], stdout=log, stderr=log)
        try:
            yield
        finally:
            if process.poll() is not None:
                print(Path(log.name).read_text()[-2000:])
            process.kill()
            process.wait()

    def component(self, program, *flags):
        usual = f"--kubeconfig={self.admin}", "--leader-elect=false", "--secure-port=0"
        return self.running(program, *usual, *flags)

    def kubeconfig(self, name, token, port=None, path=""):
        server = f"https://127.0.0.1:{port or self.port}{path}"
        cluster = {"server": server, "certificate-authority": str(self.folder / "ca.pem")}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name,
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        }
        (file := self.folder / f"{name}.kubeconfig").write_text(json.dumps(config))
        return file

    def log_in(self, monkeypatch):
        """Makes Glideway use this cluster, as the shipped service account."""
        monkeypatch.setenv("KUBECONFIG", str(self.site))
        monkeypatch.setenv("KUBECACHEDIR", str(self.folder / "cache"))
        monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{BIN}")

    def kubectl(self, *arguments, stdin=None):
        result = subprocess.run(
            [BIN / "kubectl", f"--kubeconfig={self.admin}", *arguments],
            input=json.dumps(stdin),
            env={"HOME": str(self.folder)},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    def get(self, *arguments):
        return json.loads(self.kubectl("get", "-o=json", *arguments))["items"]

    def create(self, *items):
        listed = {"apiVersion": "v1", "kind": "List", "items": items}
        self.kubectl("create", "--validate=false", "-f", "-", stdin=listed)

    def add_node(self, name, ready="True", labels=None, spec=None, **size):
        size = {"cpu": "8", "memory": "16Gi", "pods": "110", "ephemeral-storage": "1Ti"} | size
        status = {
            "capacity": size,
            "conditions": [{"type": "Ready", "status": ready}],
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self.kubelet.server_port}},
        }
        about = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}}
        self.create(about | {"spec": spec, "status": status})

    def set_status(self, name, phase, namespace="glideway", **state):
        containers = [{"name": "glidein", "state": state}] if state else []
        self.patch_status(
            name, namespace, phase=phase, startTime=now(), containerStatuses=containers
        )

    def patch_status(self, name, namespace, **status):
        patch = "--subresource=status", "--type=merge", "-p", json.dumps({"status": status})
        self.kubectl("patch", "pod", name, f"--namespace={namespace}", *patch)

    def place(self, name, node="n1"):
        target = {"target": {"kind": "Node", "name": node}, "metadata": {"name": name}}
        path = f"/api/v1/namespaces/glideway/pods/{name}/binding"
        self.kubectl("create", "--raw", path, "-f", "-", stdin=target)

    def run(self, name):
        self.place(name)
        self.set_status(name, "Running", running={"startedAt": now()})

    def finish(self, name, log):
        self.kubelet.logs[name] = log
        ending = {"exitCode": 0, "reason": "Completed", "startedAt": now(), "finishedAt": now()}
        self.set_status(name, "Succeeded", terminated=ending)

    def clear(self):
        for path in ("namespaces/glideway/pods", "namespaces/others/pods", "nodes"):
            options = {"gracePeriodSeconds": 0}
            self.kubectl("delete", "--raw", f"/api/v1/{path}", "-f", "-", stdin=options)
        self.kubectl("delete", "secrets,resourcequotas,limitranges", "--all", "-n", "glideway")


def now():
    return stamp(time.time())


def container(name="glidein", **requests):
    limits = {key: value for key, value in requests.items() if "/" in key}
    return {"name": name, "image": "x", "resources": {"requests": requests, "limits": limits}}


def pod(name, *containers, **spec):
    """Another user's."""
    spec = {"restartPolicy": "Never", "containers": containers or [container()], **spec}
    metadata = {"name": name, "namespace": "others"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    assert BIN.is_dir(), "the testbed has no Kubernetes; install micromamba, and it will add it"
    with contextlib.ExitStack() as stack:
        cluster = Cluster(tmp_path_factory.mktemp("kubernetes"), stack)
        cluster.start()
        yield cluster


@pytest.fixture
def cluster(control_plane, monkeypatch):
    control_plane.log_in(monkeypatch)
    yield control_plane
    control_plane.clear()
