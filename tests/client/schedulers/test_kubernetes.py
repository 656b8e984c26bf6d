import json
import os
import subprocess
import time
from dataclasses import replace
from itertools import starmap

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from glideway.client.glidein_settings import GlideinSettings, Kind, S3Settings
from glideway.client.glideins.limits.fitting import fit_all
from glideway.client.glideins.logs import parse_ending
from glideway.client.monitoring.metrics import summarize
from glideway.client.schedulers.kubernetes import adapter as kubernetes
from glideway.client.schedulers.kubernetes import manifests, parse, quotas
from glideway.client.schedulers.kubernetes.adapter import Kubernetes
from glideway.client.schedulers.kubernetes.api import ObjectList, decode
from glideway.client.schedulers.kubernetes.last_words import saved_log
from glideway.client.schedulers.kubernetes.parse import (
    NodeObject,
    Pod,
    PodSpec,
    amounts,
    thousandths,
)
from glideway.client.schedulers.kubernetes.settings import KubernetesSettings
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import Node, Snapshot
from glideway.common.allocation.tags import new_tag
from glideway.common.config.loader import load
from glideway.common.errors import ConfigError, RejectedError, SchedulerError
from glideway.common.messages.glideins import Shape
from glideway.common.messages.report import Amount, Resources
from glideway.common.runner import CommandError
from tests.client.glideins.test_job_script import render
from tests.client.schedulers.launches import launch
from tests.client.schedulers.standins import Cluster, stand_in
from tests.client.schedulers.standins.kubernetes import stamp
from tests.support import shared_data, write_command

SETTINGS = KubernetesSettings(image="worker")


@pytest.fixture
def system():
    return stand_in("kubernetes", Cluster())


def configured(folder, table):
    (folder / "site.toml").write_text(f"[kubernetes]\n{table}")
    return load(ClientSettings, folder / "site.toml").table(KubernetesSettings)


def capture(name):
    return shared_data(f"captures/kubernetes/{name}.json").read_text()


def read_captures(system, folder, table=""):
    system.get = lambda path, _: (
        capture(path) if "/" not in path else '{"items": [], "metadata": {}}'
    )
    return system.adapter(folder, kubernetes=configured(folder, table)).read(0)


def test_captured_pods(system, tmp_path):
    jobs = read_captures(system, tmp_path).jobs
    states = [(job.state, job.succeeded) for job in jobs]
    assert states == [("ended", True), ("idle", False), ("ended", False), ("running", False)]
    assert (jobs[0].ended_at - jobs[0].started_at, jobs[1].started_at) == (300, 0)
    assert {job.partitions for job in jobs} == {("user1",)}


def test_captured_nodes(system, tmp_path):
    for machine in decode(capture("nodes"), ObjectList[NodeObject]).items:
        allocatable = amounts(machine.status.allocatable)
        assert (allocatable["cpu"], allocatable["memory"]) == (7910, 31127824 * 1024 * 1000)
    capacity = summarize(read_captures(system, tmp_path))[0].capacity
    assert (capacity.cpus, capacity.memory_mb) == (Amount(14, 0), Amount(2 * 30398, 0))


@pytest.mark.parametrize(
    ("table", "usable"),
    [
        ('tolerations = ["type"]', 2),
        ('tolerations = ["other", "type=hound:NoSchedule"]', 2),
        ('tolerations = ["type=", "type=cat", "type:NoExecute"]', 0),
        ('tolerations = ["type"]\nnode_selector = { "example.org/pool" = "batch" }', 0),
    ],
)
def test_tolerations_and_selectors(system, tmp_path, table, usable):
    assert sum(node.usable for node in read_captures(system, tmp_path, table).nodes) == usable


@pytest.mark.parametrize("ready", ["False", "Unknown"])
def test_a_node_that_is_not_ready_offers_nothing(system, tmp_path, ready):
    system.edit_output = lambda output: output.replace('"True"', f'"{ready}"')
    assert summarize(system.adapter(tmp_path).read(None))[0].capacity.cpus == Amount(64, 0)


@pytest.mark.parametrize("line", ['tolerations = ["a:Never"]', 'namespace = "../nodes"'])
def test_bad_settings_are_named(tmp_path, line):
    with pytest.raises(ConfigError, match=f"kubernetes.{line.split()[0]}"):
        configured(tmp_path, line)


def test_forms_of_quantities():
    forms = {"100m": 100, ".5": 500, "+2.": 2000, "1500u": 2, "1n": 1, "1.5Ki": 1536000}
    forms |= {"12e2": 1200000, "1E3": 10**6, "1E": 10**21, "1Ei": 1000 * 2**60, "1e-3": 1, "0": 0}
    assert {text: thousandths(text) for text in forms} == forms


@pytest.mark.parametrize(
    "text", ["", "Mi", "1K", "1 Gi", "1e999999999", "1.2.3", "NaN", "1e102", "1E"]
)
def test_an_amount_that_we_cannot_read_spoils_only_its_pod(system, tmp_path, text):
    system.cluster.add("idle", cpus=777, memory_mb=5)
    system.cluster.add("idle", cpus=2, memory_mb=10)
    system.edit_output = lambda output: output.replace('"777"', f'"{text}"')
    snapshot = system.adapter(tmp_path).read(None)
    assert [(job.cpus, job.memory_mb) for job in snapshot.jobs] == [(0, 5), (2, 10)]
    assert snapshot.notes == ["pods whose size could not be read: 1"]


def test_a_pod_or_node_in_an_odd_form_spoils_only_itself(system, tmp_path):
    system.cluster.add("running", cpus=777, own=True, name=(tag := new_tag("cedar", "main")))
    system.cluster.add("idle")
    system.cluster.machines.append(replace(system.cluster.machines[0], name="odd", cpus=777))
    system.edit_output = lambda output: output.replace('"777"', "[]")
    snapshot = system.adapter(tmp_path).read(None)
    assert [(job.state, job.label) for job in snapshot.jobs] == [("unknown", tag), ("idle", "")]
    assert (snapshot.nodes[0].unused.cpus, snapshot.nodes[-1].total.cpus) == (0, 0)
    assert [note.split()[0] for note in snapshot.notes] == ["pods", "nodes"]


@given(
    st.lists(st.tuples(st.integers(0, 64), st.integers(1000, 10**5), st.integers(0, 4))),
    st.tuples(st.integers(1, 99), st.integers(10**4, 10**5), st.integers(0, 9)),
)
def test_no_more_is_free_than_the_quota_has_left(sizes, left):
    nodes = [
        Node(name="n", partitions=("p",), total=size, unused=size, usable=True)
        for size in starmap(Resources, sizes)
    ]

    def free():
        capacity = summarize(Snapshot(time=0, jobs=[], nodes=nodes))[0].capacity
        return [amount.free for amount in msgspec.structs.astuple(capacity)]

    before = free()
    hard = {"cpu": f"{left[0] + 2}", "limits.memory": f"{left[1]}Mi", "requests.a/b": f"{left[2]}"}
    quota = quotas.Quota(status=quotas.QuotaStatus(hard, used={"cpu": "1500m"}))
    quotas.keep_within(nodes, [quota], "a/b")
    assert free()[0] == min(before[0], left[0])
    assert all(now <= min(most) for now, *most in zip(free(), before, left, strict=True))


def test_a_kind_of_any_name_goes_to_the_namespace_and_meets_its_quota(system, tmp_path):
    kinds = {"main": Kind(), "named": Kind(queue="glideway"), "astray": Kind(queue="other")}
    adapter = system.adapter(tmp_path, glideins=GlideinSettings(kinds, collector="pool"))
    system.quotas = [{"status": {"hard": {"cpu": "3"}}}]
    fits = fit_all(adapter, adapter.read(None))
    offered = {name: fit.kind.max_cpus for name, fit in fits.items() if fit.offered}
    assert offered == {"main": 3, "named": 3}


def test_a_missing_right_is_told_without_the_users_name(system, tmp_path):
    get, text = system.get, 'Error from server (Forbidden): User "alice@example.org" cannot list it'

    def without_quotas(path, query):
        if "quotas" in path:
            raise CommandError("kubectl", "exited with code 1", 1, text)
        return get(path, query)

    system.get = without_quotas
    (note,) = system.adapter(tmp_path).read(None).notes
    assert note.endswith("(Forbidden): this account cannot list it")


def test_limit_ranges_are_read_rarely_and_quotas_each_time(system, tmp_path):
    adapter = system.adapter(tmp_path)
    adapter.read(None)
    system.quotas = [{"status": {"hard": {"count/pods": "0"}}}]
    snapshot = adapter.read(None)
    assert "allows no pods" in adapter.limits_for(Kind(), "", snapshot).denied
    assert summarize(snapshot)[0].capacity.cpus.free == 0
    assert sum("limitranges" in call[-1] for call in system.calls) == 1


def test_the_time_that_the_image_took_to_pull_is_taken_off_the_walltime(tmp_path):
    write_command(tmp_path, "start", 'echo "left $WALLTIME"')
    body, _ = render(start_script=tmp_path / "start")
    (start := tmp_path / "job").write_text(manifests.script(launch(tmp_path, body)))
    os.utime(start, (written := int(time.time()) - 300, written))
    log = subprocess.check_output(["bash", start], text=True, env=os.environ | {"TMPDIR": tmp_path})
    left = int(log.split("left ")[1].split()[0])
    assert written + 3300 - time.time() <= left <= 3300 - 300


millicores = st.integers(0, 10**6)


@given(st.lists(st.tuples(millicores, st.booleans())), st.lists(millicores), millicores)
def test_a_pod_asks_for_the_most_that_it_ever_runs_at_once(inits, mains, overhead):
    def container(cpu, sidecar=False):
        return {"resources": {"requests": {"cpu": f"{cpu}m"}}, "restartPolicy": "Always" * sidecar}

    spec = {
        "initContainers": [container(*init) for init in inits],
        "containers": list(map(container, mains)),
        "overhead": {"cpu": f"{overhead}e-3"},
    }
    steps = [cpu for cpu, _ in inits] + [sum(mains)]
    moments = [cpu + sum(c for c, stays in inits[:n] if stays) for n, cpu in enumerate(steps)]
    assert parse.requests(msgspec.convert(spec, PodSpec))["cpu"] == max(moments) + overhead


@pytest.mark.parametrize(
    ("phase", "stage", "placed_for", "state"),
    [
        ("Pending", {"waiting": {"reason": "ContainerCreating"}}, 60, "idle"),
        ("Pending", {"waiting": {"reason": "ContainerCreating"}}, 1000, "held"),
        ("Pending", {"waiting": {"reason": "ErrImagePull"}}, 60, "held"),
        ("Pending", {"waiting": {"reason": "InvalidImageName"}}, 60, "held"),
        ("Pending", {"waiting": {"reason": "CreateContainerConfigError"}}, 60, "held"),
        ("Pending", {"running": {"startedAt": stamp(5)}}, 1000, "running"),
        ("Running", {"waiting": {"reason": "CrashLoopBackOff"}}, 60, "running"),
        ("Unknown", {}, 60, "unknown"),
    ],
)
def test_states(system, phase, stage, placed_for, state):
    pod, now = system.pod(*system.cluster.add("idle")), system.cluster.now
    pod["status"] = {"phase": phase, "startTime": stamp(now - placed_for)}
    pod["status"]["initContainerStatuses"] = [{"state": stage}]
    assert parse.state_of(msgspec.convert(pod, Pod), now) == state


ENDING = "glideway-ending outcome=unjoined code=143 seconds=9 busy=0 node=n1 job=7\n"


def ended_pod(system, phase, state, **status):
    pod = system.pod(*system.cluster.add("idle"))
    pod["status"] = {"phase": phase, "containerStatuses": [{"state": {"terminated": state}}]}
    pod["status"] |= status
    return msgspec.convert(pod, Pod)


@pytest.mark.parametrize("fetched", ["unable to retrieve container logs", f"first\nlast\n{ENDING}"])
def test_an_evicted_pods_log_has_its_ending_once_and_the_cause(system, fetched):
    state = {"reason": "Error", "message": f"st\n{ENDING}"}
    pod = ended_pod(system, "Failed", state, reason="Evicted", message="Too much\nstorage. ")
    log = saved_log(pod, fetched)
    assert log.count(ENDING) == 1
    assert parse_ending(log).log_tail.endswith(f"Kubernetes says: Too much storage.\n{ENDING}")
    assert log.endswith("the pod ended as Failed, Evicted, Error\n")


def test_the_log_says_why_a_container_could_not_start(system):
    pod = ended_pod(system, "Failed", {"reason": "StartError", "message": '"bash": not found'})
    assert '"bash": not found\n' in saved_log(pod, "")


@pytest.mark.parametrize(("phase", "cause"), [("Failed", "out_of_memory"), ("Succeeded", "")])
def test_only_a_pod_that_failed_was_ended_for_memory(system, phase, cause):
    pod = ended_pod(system, phase, {"reason": "OOMKilled"})
    options = replace(SETTINGS, namespace=pod.metadata.namespace)
    assert parse.to_job(pod, parse.requests(pod.spec), options, None, 0).end_cause == cause


@pytest.mark.parametrize("uploads", [False, True])
def test_a_log_for_s3_is_fetched_whole(system, tmp_path, uploads):
    s3 = S3Settings("https://s3.example.org", "logs", tmp_path / "keys") if uploads else None
    adapter = system.adapter(tmp_path)
    glideins = GlideinSettings({"main": Kind()}, start_script=tmp_path / "start", s3=s3)
    adapter.settings = replace(adapter.settings, glideins=glideins)
    system.cluster.add("done", own=True, name=new_tag("cedar", "main"))
    adapter.tidy_up(adapter.read(None), tmp_path / "logs")
    (asked,) = [call[-1] for call in system.calls if "/log?" in call[-1]]
    assert ("tailLines" in asked) is not uploads


def test_a_failed_later_page_makes_the_queue_unknown(system, tmp_path):
    def expire(command):
        if "continue=" in command[-1]:
            raise CommandError("kubectl", "failed", 1, "Error from server (Expired): too old")

    system.cluster.add("idle", tasks=1001)
    assert len(system.adapter(tmp_path).read(None).jobs) == 1001
    system.before_call = expire
    with pytest.raises(SchedulerError, match="Expired"):
        system.adapter(tmp_path).read(None)


def test_pages_that_never_end_are_an_error(system, tmp_path):
    system.get = lambda *_: '{"metadata": {"continue": "again"}, "items": []}'
    with pytest.raises(SchedulerError, match="twice"):
        system.adapter(tmp_path).read(None)


@pytest.mark.parametrize(("minor", "root"), [(33, "/k8s/c1"), (34, "")])
def test_a_gateways_path_is_added_where_kubectl_drops_it(system, tmp_path, minor, root):
    system.server, system.minor = "https://rancher.example.org/k8s/c1", minor
    system.adapter(tmp_path).read(None)
    assert f"{root}/api/v1/nodes?limit=1000" in [call[-1] for call in system.calls]


def test_own_jobs_only_names_no_other_namespace(system, tmp_path):
    system.cluster.add("running", queue="alice", cpus=4)
    total, partitions = summarize(system.adapter(tmp_path, own_jobs_only=True).read(None))
    assert (list(partitions), total.capacity.cpus.free) == (["glideway"], 60)


@pytest.mark.parametrize("variable", ["KUBECONFIG", "KUBERNETES_SERVICE_HOST"])
def test_kubectl_alone_is_not_a_cluster(tmp_path, monkeypatch, variable):
    monkeypatch.setenv("PATH", str(tmp_path))
    write_command(tmp_path, "kubectl", "exit 1")
    assert not Kubernetes.installed()
    monkeypatch.setenv(variable, "set")
    assert Kubernetes.installed()


def test_directives_add_to_the_pod(tmp_path):
    directives = [
        '"volumes": [{"name": "cvmfs"}], "volumeMounts": [{"name": "cvmfs"}]',
        '"securityContext": {"runAsUser": 7}',
    ]
    glidein = launch(tmp_path, shape=Shape(2, 1000, 50, 1, 600), directives=directives)
    spec = manifests.pod(glidein, replace(SETTINGS, gpu_resource="amd.com/gpu"))["spec"]
    (container,) = spec["containers"]
    assert [volume["name"] for volume in spec["volumes"]] == ["work", "given", "cvmfs"]
    assert container["volumeMounts"][-1] == {"name": "cvmfs"}
    assert spec["securityContext"].items() >= {"runAsUser": 7, "runAsNonRoot": True}.items()
    size = {"cpu": "2", "memory": "1050Mi", "ephemeral-storage": "50Mi", "amd.com/gpu": "1"}
    assert container["resources"] == {"requests": size, "limits": size}
    fixed = "restartPolicy", "activeDeadlineSeconds", "automountServiceAccountToken"
    assert [spec[name] for name in fixed] == ["Never", 600, False]


@pytest.mark.parametrize(
    ("kind", "image", "cause"),
    [
        ({}, None, "kubernetes.image"),
        ({"directives": ["#SBATCH --account=x"]}, "worker", "in JSON"),
        ({"directives": ['"restartPolicy": "Always"']}, "worker", "restartPolicy"),
        ({"submit_arguments": ["-v"]}, "worker", "submit_arguments"),
        ({"queue": "other"}, "worker", "kubernetes.namespace"),
    ],
)
def test_what_a_pod_cannot_be_is_refused_before_any_call(system, tmp_path, kind, image, cause):
    glidein = launch(tmp_path)
    adapter = system.adapter(tmp_path, kubernetes=KubernetesSettings(image=image))
    with pytest.raises(RejectedError, match=cause):
        adapter.submit(replace(glidein, kind=replace(glidein.kind, **kind)))
    assert system.calls == []


def test_inputs_must_exist_and_fit(system, tmp_path):
    glidein = launch(tmp_path, inputs=(tarball := tmp_path / "condor.tar.gz",))
    with pytest.raises(RejectedError, match="cannot read"):
        system.adapter(tmp_path).submit(glidein)
    tarball.write_bytes(bytes(2**20))
    with pytest.raises(RejectedError, match="put it in the image"):
        system.adapter(tmp_path).submit(glidein)
    assert system.calls == []


def test_the_token_is_in_no_argument_or_rendering(system, tmp_path):
    (token := tmp_path / "pool.token").write_text("sesame")
    adapter, glidein = system.adapter(tmp_path), launch(tmp_path, inputs=(token,))
    adapter.submit(glidein)
    shown, encoded = json.dumps(system.calls) + adapter.render(glidein), "c2VzYW1l"
    assert manifests.secret_data(glidein)["input0"] == encoded
    assert "sesame" not in shown and encoded not in shown


def test_logs_are_fetched_a_few_at_a_time_and_only_ours(system, tmp_path, monkeypatch):
    monkeypatch.setattr(kubernetes, "LOGS_PER_CYCLE", 3)
    cluster, adapter = system.cluster, system.adapter(tmp_path)
    others = cluster.add("done", own=True, name=new_tag("another-site", "main"))
    others += cluster.add("running", own=True, name=new_tag("cedar", "main"))
    others += cluster.add("done", own=True, name="mine")
    for _ in range(5):
        cluster.add("failed", own=True, name=new_tag("cedar", "main"))
    for fetched in (3, 5, 5):
        adapter.tidy_up(adapter.read(None), tmp_path / "logs")
        assert len(list((tmp_path / "logs").iterdir())) == fetched
    assert cluster.tasks == others
