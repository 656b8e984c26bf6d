"""The kubernetes adapter on a real API server, with no more rights than deploy/kubernetes gives."""

import base64
import contextlib
import json
import os
import re
import shutil
import subprocess
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from glideway.client import schedulers
from glideway.client.monitoring.metrics import summarize
from glideway.client.schedulers.kubernetes import api
from glideway.client.schedulers.kubernetes.settings import KubernetesSettings, Toleration
from glideway.client.settings import ClientSettings
from glideway.common.allocation.tags import new_tag
from glideway.common.errors import RejectedError, SchedulerError
from glideway.common.messages.glideins import Shape
from glideway.common.messages.report import Amount
from glideway.common.runner import Runner
from tests.client.schedulers import launches
from tests.client.schedulers.launches import logs, queued
from tests.support import eventually, glideway, glideway_json
from tests.system.kubernetes import cluster, container, control_plane, now, pod  # noqa: F401

# ruff: noqa: F811
GPU = "nvidia.com/gpu"


def adapter(**settings):
    kubernetes = KubernetesSettings(image="worker", **settings)
    client = ClientSettings(scheduler="kubernetes", site="cedar", tables={"kubernetes": kubernetes})
    return schedulers.create(client, Runner(60))


def launch(log_dir, **options):
    return replace(launches.launch(log_dir, **options), tag=new_tag("cedar", "main"))


def names(cluster, kind):
    return {each["metadata"]["name"] for each in cluster.get(kind, "--namespace=glideway")}


def placements(cluster):
    """How many of our pods kube-scheduler has placed ("True") or found no room for ("False")."""
    pods = cluster.get("pods", "--namespace=glideway")
    return Counter(c["status"] for each in pods for c in each["status"].get("conditions", []))


@contextlib.contextmanager
def without(cluster, role, resource, verb):
    """Takes one right from a shipped role. The API server learns of that a moment later."""

    def set_rules(rules, allowed):
        patch = json.dumps({"rules": rules})
        cluster.kubectl("patch", role, "glideway", "-n", "glideway", "--type=merge", "-p", patch)
        name, _, subresource = resource.partition("/")
        asked = {"resource": name, "subresource": subresource, "verb": verb}
        asked["namespace"] = "glideway" if role == "role" else ""
        spec = {"user": "system:serviceaccount:glideway:glideway", "resourceAttributes": asked}
        ask = "create", "--raw=/apis/authorization.k8s.io/v1/subjectaccessreviews", "-f", "-"
        eventually(
            lambda: (
                json.loads(cluster.kubectl(*ask, stdin={"spec": spec}))["status"]["allowed"]
                == allowed
            )
        )

    shipped = rights(cluster, role)
    rules = {(r, v): {"apiGroups": [""], "resources": [r], "verbs": [v]} for r, v in shipped}
    set_rules([rule for right, rule in rules.items() if right != (resource, verb)], False)
    try:
        yield
    finally:
        set_rules(list(rules.values()), True)


def rights(cluster, role):
    (found,) = cluster.get(role, "-n", "glideway", "--field-selector=metadata.name=glideway")
    return {(r, v) for rule in found["rules"] for r in rule["resources"] for v in rule["verbs"]}


def test_counts_equal_kubectls_own(cluster):
    cluster.add_node("n1")
    phases = ["Running"] * 3 + ["Succeeded", "Failed"]
    cluster.create(
        *(pod(f"placed{n}", container(cpu="1"), nodeName="n1") for n in range(len(phases))),
        *(pod(f"waiting{n}") for n in range(4)),
        pod("gated", schedulingGates=[{"name": "example.org/hold"}]),
        pod("service", container(cpu="2"), nodeName="n1", restartPolicy="Always"),
    )
    for n, phase in enumerate(phases):
        cluster.set_status(f"placed{n}", phase, "others")
    table = cluster.kubectl("get", "pods", "-A", "--field-selector=spec.restartPolicy!=Always")
    shown = Counter(line.split()[3] for line in table.splitlines())

    report = glideway_json("snapshot", "--scheduler", "kubernetes")
    for section in (report["total"], report["partitions"]["others"]):
        counts = [section["jobs"][state] for state in ("running", "idle", "held")]
        assert counts == [shown["Running"], shown["Pending"], shown["SchedulingGated"]] == [3, 4, 1]
        assert section["capacity"]["cpus"] == {"total": 8, "free": 3}


def test_long_lists_come_in_pages(cluster, monkeypatch):
    monkeypatch.setattr(api, "PAGE_SIZE", 10)
    cluster.create(*(pod(f"p{n}") for n in range(35)))
    scheduler = adapter()
    scheduler.runner.transcript = []
    found = [job.id for job in scheduler.read(None).jobs]
    assert sorted(found) == sorted(each["metadata"]["uid"] for each in cluster.get("pods", "-A"))
    assert [each.output.count('"uid"') for each in scheduler.runner.transcript[1:5]] == [10] * 3 + [
        5
    ]


def test_kube_scheduler_places_as_many_glideins_as_there_are_free_cpus(cluster, tmp_path):
    batch, taint = {"pool": "batch"}, {"key": "gpu", "value": "yes", "effect": "NoSchedule"}
    cluster.add_node("n1", labels=batch, cpu="7910m", **{GPU: "2"})
    cluster.add_node("tolerated", labels=batch, cpu="1", spec={"taints": [taint]})
    cluster.add_node("tainted", labels=batch, spec={"taints": [taint | {"value": "no"}]})
    cluster.add_node("cordoned", labels=batch, spec={"unschedulable": True})
    cluster.add_node("full", labels=batch, pods="1")
    cluster.add_node("unselected")
    sidecar = container("sidecar", cpu="0.5") | {"restartPolicy": "Always"}
    cluster.create(
        *(pod(f"small{n}", container(cpu="100m"), nodeName="n1") for n in range(4)),
        pod("init", nodeName="n1", initContainers=[sidecar, container("init", cpu="2")]),
        pod("whole", container(**{GPU: "1"}), nodeName="n1", resources={"requests": {"cpu": "2"}}),
        pod("filler", nodeName="full"),
    )
    scheduler = adapter(node_selector=batch, tolerations=[Toleration("gpu", "yes", None)])
    capacity = summarize(scheduler.read(None))[0].capacity
    assert (capacity.cpus, capacity.gpus) == (Amount(40, 4), Amount(2, 1))

    for _ in range(capacity.cpus.free + 1):
        scheduler.submit(launch(tmp_path))
    with cluster.component("kube-scheduler"):
        eventually(lambda: placements(cluster) == {"True": 4, "False": 1}, timeout=120, pause=0.5)
    assert summarize(scheduler.read(None))[0].capacity.cpus.free == 0


def test_cancelling_spares_a_glidein_that_starts_just_before_its_deletion(cluster, tmp_path):
    cluster.add_node("n1")
    scheduler, shape = adapter(), Shape(2, 100, 10, 1, 600)
    waiting, stuck, late = (scheduler.submit(launch(tmp_path, shape=shape)) for _ in range(3))
    cluster.place(stuck)
    cluster.set_status(stuck, "Pending", waiting={"reason": "ImagePullBackOff"})
    snapshot, run = scheduler.read(None), scheduler.runner.run
    assert sorted((j.state, j.gpus) for j in snapshot.jobs) == [("held", 1), *[("idle", 1)] * 2]
    assert snapshot.notes == ["glideins that cannot start: 1 in ImagePullBackOff"]

    def start_at_the_last_moment(command, **options):
        if "delete" in command and late in " ".join(command):
            cluster.run(late)
        return run(command, **options)

    scheduler.runner.run = start_at_the_last_moment
    scheduler.cancel_pending(snapshot.jobs)
    pods = {each["metadata"]["name"]: each["metadata"] for each in cluster.get("pods", "-A")}
    assert {name: "deletionTimestamp" in pods[name] for name in pods} == {stuck: True, late: False}
    assert sorted(job.state for job in scheduler.read(None).jobs) == ["ended", "running"]
    eventually(lambda: waiting not in names(cluster, "secrets"), timeout=120, pause=0.5)


@pytest.mark.parametrize(
    ("directive", "cause"),
    [
        ('"hostNetwork": true', "PodSecurity"),
        ('"priorityClasName": "low"', "unknown field"),
        ('"hostname": "-"', "invalid"),
    ],
)
@pytest.mark.parametrize("method", ["submit", "test_submit"])
def test_a_pod_that_the_server_refuses_is_rejected(cluster, tmp_path, directive, cause, method):
    with pytest.raises(RejectedError, match=cause):
        getattr(adapter(), method)(launch(tmp_path, directives=[directive]))
    assert names(cluster, "pods,secrets") == set()


def test_a_huge_amount_spoils_only_its_pod(cluster):
    cluster.add_node("n1")
    huge, large = container(cpu="1e102", memory="1Mi"), container(cpu="2", memory="1Pi")
    cluster.create(pod("huge", huge), pod("large", large))
    snapshot = adapter().read(None)
    sizes = [(job.cpus, job.memory_mb, job.user) for job in snapshot.jobs]
    assert sizes == [(0, 1, "others"), (2, 2**30, "others")]
    assert snapshot.notes == ["pods whose size could not be read: 1"]
    assert summarize(snapshot)[0].capacity.cpus == Amount(8, 8)


def test_resized_and_terminating_pods_hold_what_kube_scheduler_counts(cluster, tmp_path):
    cluster.add_node("n1", cpu="12", **{GPU: "2", "nvidia.com/mig-1g.5gb": "7"})
    asked = {"shrinking": "1", "growing": "3", "refused": "99", "terminating": "2"}
    cluster.create(*(pod(name, container(cpu=cpu), nodeName="n1") for name, cpu in asked.items()))
    cluster.create(pod("slice", container(**{"nvidia.com/mig-1g.5gb": "1"}), nodeName="n1"))
    has = {"resources": {"requests": {"cpu": "2"}}, "allocatedResources": {"cpu": "2"}}
    running = {"name": "glidein", "state": {"running": {"startedAt": now()}}, **has}
    for name in asked:
        reason = "Infeasible" if name == "refused" else "Deferred"
        pending = [{"type": "PodResizePending", "status": "True", "reason": reason}]
        status = {"phase": "Running", "containerStatuses": [running], "conditions": pending}
        cluster.patch_status(name, "others", **status)
    cluster.kubectl("delete", "pod", "terminating", "--namespace=others", "--wait=false")
    scheduler = adapter()
    capacity = summarize(scheduler.read(None))[0].capacity
    assert (capacity.cpus, capacity.gpus) == (Amount(12, 3), Amount(2, 2))

    for _ in range(capacity.cpus.free + 1):
        scheduler.submit(launch(tmp_path))
    with cluster.component("kube-scheduler"):
        eventually(lambda: placements(cluster) == {"True": 3, "False": 1}, timeout=120, pause=0.5)


def test_the_api_server_takes_as_much_as_we_say_that_its_limits_allow(cluster, tmp_path):
    def rule(kind, name, **spec):
        metadata = {"name": name, "namespace": "glideway"}
        return {"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec}

    def sized(cpus=2, memory_mb=100, gpus=0):
        glidein = launch(tmp_path, shape=Shape(cpus, memory_mb, 10, gpus, 600))
        return replace(glidein, kind=replace(glidein.kind, memory_margin=1))

    for name in "n1", "n2":
        cluster.add_node(name, **{GPU: "2"})
    hard = {"requests.cpu": "5", "limits.memory": "2Gi", f"requests.{GPU}": "1"}
    bounds = {"type": "Pod", "min": {"cpu": "1500m"}, "max": {"cpu": "3500m"}}
    cluster.create(
        rule("ResourceQuota", "ours", hard=hard, scopes=["Terminating"]),
        rule("ResourceQuota", "services", hard={"pods": "0"}, scopes=["NotTerminating"]),
        rule("LimitRange", "sizes", limits=[bounds]),
    )
    eventually(lambda: all(q["status"] for q in cluster.get("quota", "-A")), timeout=120, pause=0.5)
    scheduler = adapter()
    limits = scheduler.limits_for(sized().kind, "", scheduler.read(None))
    found = limits.min_cpus, limits.max_cpus, limits.max_memory_mb, limits.max_gpus
    assert ([limit.amount for limit in found], limits.denied) == ([2, 3, 2048, 1], "")
    for glidein in sized(2), sized(3, 2048, 1):
        eventually(lambda: "accept" in scheduler.test_submit(glidein))  # noqa: B023
    for glidein in sized(1), sized(4), sized(memory_mb=2049), sized(gpus=2):
        with pytest.raises(RejectedError, match=r"usage per Pod|exceeded quota"):
            scheduler.test_submit(glidein)
    assert names(cluster, "pods,secrets") == set()

    scheduler.submit(sized(3, 1000))
    free = summarize(scheduler.read(None))[0].capacity
    assert (free.cpus, free.memory_mb.free, free.gpus) == (Amount(16, 2), 1048, Amount(4, 1))
    assert "wait for room" in scheduler.test_submit(sized(3))
    scheduler.submit(sized(2, 1048, 1))
    assert summarize(scheduler.read(None))[0].capacity.cpus.free == 0


def test_only_an_image_that_is_never_tried_again_never_starts(cluster, tmp_path):
    cluster.add_node("n1")
    scheduler = adapter()
    for reason in "InvalidImageName", "ImagePullBackOff":
        cluster.place(name := scheduler.submit(launch(tmp_path)))
        cluster.set_status(name, "Pending", waiting={"reason": reason})
    reasons = sorted(job.never_starts for job in scheduler.read(None).jobs)
    assert reasons == ["", "InvalidImageName"]


def whole_life(cluster, log_dir):
    """Reads, submits, cancels, retires, removes and fetches a log. Returns what the client got."""
    scheduler, glideins = adapter(), [launch(log_dir) for _ in range(3)]
    ended, *_ = map(scheduler.submit, glideins)
    cluster.place(ended)
    cluster.finish(ended, "last words")
    scheduler.cancel_pending(queued(scheduler, glideins[1]))
    scheduler.ask_to_retire(queued(scheduler, glideins[2]), log_dir)
    scheduler.remove(queued(scheduler, glideins[2]))
    scheduler.tidy_up(snapshot := scheduler.read(None), log_dir)
    assert names(cluster, "pods") == set()
    return "\n".join(snapshot.notes + logs(glideins[0]))


NEEDED = {
    ("clusterrole", "pods", "list"): "jobs and capacity are unknown",
    ("clusterrole", "nodes", "list"): 'capacity is unknown.*cannot list resource "nodes"',
    ("role", "pods", "list"): 'cannot list resource "pods"',
    ("role", "pods", "create"): 'cannot create resource "pods"',
    ("role", "pods", "patch"): 'cannot patch resource "pods"',
    ("role", "pods", "delete"): 'cannot delete resource "pods"',
    ("role", "pods/log", "get"): 'could not be read.*cannot get resource "pods/log"',
    ("role", "resourcequotas", "list"): 'quotas and limits are unknown.*"resourcequotas"',
    ("role", "limitranges", "list"): 'LimitRanges are unknown.*"limitranges"',
    ("role", "secrets", "create"): 'cannot create resource "secrets"',
}


def test_the_shipped_rights_suffice(cluster, tmp_path):
    cluster.add_node("n1")
    expected = "last words\nglideway: the pod ended as Succeeded, Completed\n"
    assert whole_life(cluster, tmp_path) == expected
    assert "tailLines=200" in cluster.kubelet.paths[-1]
    shipped = {(role, *r) for role in ("role", "clusterrole") for r in rights(cluster, role)}
    assert shipped == set(NEEDED)


@pytest.mark.parametrize("right", NEEDED, ids=" ".join)
def test_each_shipped_right_is_needed(cluster, tmp_path, right):
    cluster.add_node("n1")
    with contextlib.ExitStack() as stack:
        if right == ("role", "pods", "list"):  # the cluster's role includes it
            stack.enter_context(without(cluster, "clusterrole", "pods", "list"))
        stack.enter_context(without(cluster, *right))
        try:
            told = whole_life(cluster, tmp_path)
        except SchedulerError as error:
            told = str(error)
    assert re.search(NEEDED[right], told)
    assert "system:serviceaccount" not in told
    if right[1] == "secrets":
        assert names(cluster, "pods") == set()


def test_with_rights_in_one_namespace_only_glideins_are_known(cluster, tmp_path):
    cluster.add_node("n1")
    cluster.create(pod("hidden"))
    adapter().submit(launch(tmp_path))
    with without(cluster, "clusterrole", "pods", "list"):
        total = summarize(adapter().read(None), "cedar")[0]
    assert (total.jobs, total.capacity, total.glideins.idle) == (None, None, 1)


def test_the_context_chooses_the_login(cluster, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", f"{cluster.kubeconfig('stale', 'expired')}:{cluster.site}")
    with pytest.raises(SchedulerError, match="logged in"):
        adapter().read(None)
    assert adapter(context="site").read(None).nodes == []


def test_a_path_in_the_servers_url_is_kept(cluster, monkeypatch):
    port = cluster.kubelet.server_port  # only to see what kubectl asks for
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig("gateway", "x", port, "/clusters/c1")))
    with pytest.raises(SchedulerError):
        adapter().read(None)
    assert cluster.kubelet.paths[-1] == "/clusters/c1/api/v1/pods?limit=1000"


def test_inside_a_pod_no_kubeconfig_is_needed(cluster, monkeypatch, tmp_path):
    cluster.create(pod("waiting"))
    monkeypatch.delenv("KUBECONFIG")
    pod_variables = {
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "KUBERNETES_SERVICE_PORT": cluster.port,
    }
    for name, value in {"HOME": tmp_path, **pod_variables}.items():
        monkeypatch.setenv(name, str(value))
    mounted = Path("/var/run/secrets/kubernetes.io/serviceaccount")  # in the testbed's own /run
    mounted.mkdir(parents=True)
    try:
        (mounted / "token").write_text(cluster.token)
        shutil.copy(cluster.folder / "ca.pem", mounted / "ca.crt")
        assert glideway_json("snapshot", "--scheduler", "kubernetes")["total"]["jobs"]["idle"] == 1
    finally:
        shutil.rmtree(mounted)


def run_container(spec, data, root):
    """As a kubelet would, but with the mounts below `root`. Returns the log."""
    (main,) = spec["containers"]
    for mount in main["volumeMounts"]:
        if key := mount.get("subPath"):
            file = Path(f"{root}{mount['mountPath']}")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(base64.b64decode(data[key]))
    folders = {each["name"]: f"{root}{each['value']}" for each in main["env"] if "value" in each}
    env = {"PATH": os.defpath} | folders
    (shell, script), folder = main["command"], f"{root}{main['workingDir']}"
    return subprocess.check_output([shell, f"{root}{script}"], cwd=folder, env=env, text=True)


def test_a_clients_cycles(cluster, start_server, tmp_path):
    server = start_server("--no-auth")
    cluster.add_node("n1")
    (tmp_path / "pool.token").touch(0o600)
    token = subprocess.check_output(["condor_token_create", "-identity", "pilot@testbed"])
    (tmp_path / "pool.token").write_bytes(token)
    (tmp_path / "start.sh").write_text('#!/bin/sh\nwc -c <"$GLIDEWAY_TOKEN_FILE"\n')
    demand = {"count": 9, "cpus": 1, "memory": 1000, "disk": 1000, "gpus": 0, "os": None}
    (tmp_path / "demand").write_text(json.dumps([demand]))
    (config := tmp_path / "site.toml").write_text(f"""
        server = "{server.url}"
        site = "cedar"
        scheduler = "kubernetes"
        state_dir = "state"
        kubernetes = {{ image = "worker", tolerations = ["gpu:NoSchedule"] }}
        [glideins]
        pool_token_file = "pool.token"
        start_script = "start.sh"
        demand_file = "demand"
        partitions.main = {{ max_total = 3, cpus = 1, memory = "2 GB" }}
        """)

    def cycle():
        glideway("client", "--config", config, "--once")
        return server.site("cedar")

    cycle()
    first, *others = pods = cluster.get("pods", "--namespace=glideway")
    name = first["metadata"]["name"]
    assert len(pods) == 3
    assert not any(form.decode() in str(pods) for form in (token.strip(), base64.b64encode(token)))
    cluster.run(name)
    for stuck in (each["metadata"]["name"] for each in others):
        cluster.place(stuck)
        cluster.set_status(stuck, "Pending", waiting={"reason": "ImagePullBackOff"})
    site = cycle()
    assert [site["total"]["glideins"][state] for state in ("running", "idle", "held")] == [1, 0, 2]
    assert "2 in ImagePullBackOff" in str(site)
    assert len(names(cluster, "pods")) == 3

    (secret,) = cluster.get("secrets", "-A", f"--field-selector=metadata.name={name}")
    cluster.finish(name, run_container(first["spec"], secret["data"], tmp_path / "container"))
    cycle()
    (log,) = (tmp_path / "state" / "glidein-logs" / "ended").glob(f"glideway.*.{name}.log")
    assert f"\n{len(token)}\n\nglideway-ending outcome=unknown code=0" in log.read_text()
    eventually(lambda: name not in names(cluster, "pods,secrets"), timeout=120, pause=0.5)


def test_a_retiring_pod_gets_the_annotation_that_its_volume_shows(cluster, tmp_path):
    kubernetes = adapter()
    asked, spared = (replace(launch(tmp_path), can_retire=True) for _ in range(2))
    name, _ = map(kubernetes.submit, (asked, spared))
    for _ in range(2):
        kubernetes.ask_to_retire(queued(kubernetes, asked), tmp_path)
    pods = cluster.get("pods", "--namespace=glideway")
    (marked,) = [each for each in pods if each["metadata"].get("annotations")]
    assert (marked["metadata"]["name"], len(pods)) == (name, 2)

    ((key, value),) = marked["metadata"]["annotations"].items()
    volume, mount = (
        marked["spec"]["volumes"][-1],
        marked["spec"]["containers"][0]["volumeMounts"][-1],
    )
    (item,) = volume["downwardAPI"]["items"]
    assert (item["fieldRef"]["fieldPath"], value) == (f"metadata.annotations['{key}']", "true")
    assert mount == {"name": volume["name"], "mountPath": "/glideway/pod"}
    test = kubernetes.retire_test(asked.tag, asked.kind, tmp_path)
    assert test == f"test -s {mount['mountPath']}/{item['path']}"
