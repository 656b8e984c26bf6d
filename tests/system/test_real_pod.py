"""Glideins in real pods, from the client's own manifest."""

import contextlib
import json
import shutil
import signal
import subprocess
import tempfile
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import pytest

from glideway.client import schedulers
from glideway.client.delivery.rpc_client import call
from glideway.client.glideins.logs import read_log
from glideway.client.schedulers.kubernetes.settings import KubernetesSettings
from glideway.client.settings import ClientSettings
from glideway.common.allocation.tags import new_tag
from glideway.common.messages.glideins import Shape
from glideway.common.messages.usage import RecordsPage
from glideway.common.runner import Runner
from tests.client.schedulers import launches
from tests.support import eventually, free_port, glideway
from tests.system import kubelet, worker
from tests.system.htcondor import condor, condor_q, pool  # noqa: F401
from tests.system.kubernetes import control_plane  # noqa: F401

# ruff: noqa: F811
PATIENCE = {"timeout": 180, "pause": 0.5}
JOB = {"count": 1, "cpus": 1, "memory": 100, "disk": 1, "gpus": 0, "os": None}


@pytest.fixture(scope="module")
def node(control_plane):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short, for sockets
        (node := kubelet.Node(control_plane, folder)).start(stack)
        yield node


@pytest.fixture(scope="module")
def collector(node):
    """A pool of this file's own, as the testbed's tells workers to call it on their loopback."""
    address = f"{kubelet.ADDRESS}:{free_port()}"
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        Path(folder).chmod(0o755)
        shutil.chown(folder, "condor")
        settings = {
            **dict.fromkeys(("LOG", "SPOOL", "LOCK", "RUN"), folder),
            **dict.fromkeys(("NETWORK_INTERFACE", "CONDOR_HOST"), kubelet.ADDRESS),
            "COLLECTOR_HOST": address,
            "USE_SHARED_PORT": "False",
        }
        for name, value in settings.items():
            patch.setenv(f"_CONDOR_{name}", value)
        with subprocess.Popen(["/usr/sbin/condor_master", "-f"]) as master:
            try:
                eventually(lambda: condor("condor_status", "-schedd"), **PATIENCE)
                yield address
            finally:
                master.send_signal(signal.SIGQUIT)


@pytest.fixture
def cluster(control_plane, node, monkeypatch):
    control_plane.log_in(monkeypatch)
    yield control_plane
    print(control_plane.kubectl("describe", "pods", "--namespace=glideway"))
    control_plane.kubectl("delete", "pods", "--all", "--namespace=glideway", "--grace-period=1")


class Site:
    """A client that starts one glidein, and whose cycles the test runs."""

    def __init__(self, cluster, collector, server, jobs, folder):
        self.cluster, self.collector, self.server = cluster, collector, server
        self.jobs, self.folder, self.config = jobs, folder, folder / "site.toml"

    def start(self, settings="", kind=""):
        self.config.write_text(f"""
            server = "{self.server.url}"
            site = "cedar"
            scheduler = "kubernetes"
            state_dir = "state"
            kubernetes.image = "{kubelet.IMAGE}"
            [glideins]
            collector = "{self.collector}"
            pool_token_file = "{self.jobs.token}"
            demand_file = "demand"
            {settings}
            [glideins.partitions.main]
            max_total = 1
            cpus = 1
            memory = "300 MB"
            disk = "50 MB"
            walltime = "30m"
            {kind}
            """)
        (self.folder / "demand").write_text(json.dumps([JOB]))
        self.run("client", "--once")
        (self.folder / "demand").write_text("[]")
        (pod,) = self.cluster.get("pods", "-A")
        return pod["metadata"]

    def run(self, *command):
        return glideway(*command, "--config", self.config).stdout

    def submit(self, code):
        return self.jobs.submit(code, "request_disk = 1M")

    def record(self):
        """Runs a cycle, and returns the ended glidein's record as the server has it."""
        self.run("client", "--once")
        (found,) = call(ClientSettings(server=self.server.url), "records", {}, RecordsPage).records
        return found.record

    def log(self):
        (file,) = (self.folder / "state" / "glidein-logs" / "ended").iterdir()
        print(text := file.read_text())
        assert self.jobs.token.read_text().strip() not in text
        return text, read_log(file)


@pytest.fixture
def site(collector, pool, cluster, start_server, tmp_path):
    return Site(cluster, collector, start_server("--no-auth"), worker.Site(pool), tmp_path)


def adapter(image=kubelet.IMAGE):
    tables = {"kubernetes": KubernetesSettings(image=image)}
    settings = ClientSettings(scheduler="kubernetes", site="cedar", tables=tables)
    return schedulers.create(settings, Runner(120))


def launch(folder, body, **options):
    return replace(launches.launch(folder, body, **options), tag=new_tag("cedar", "main"))


def final_status(cluster):
    def ended():
        (pod,) = cluster.get("pods", "-A")
        return pod["status"]["phase"] in ("Succeeded", "Failed") and pod["status"]

    return eventually(ended, **PATIENCE)


def times(container):
    ended = container["state"]["terminated"]
    return [datetime.fromisoformat(ended[key]).timestamp() for key in ("startedAt", "finishedAt")]


def wait_until_told(site, pod, text):
    log = "logs", "--namespace=glideway", pod["name"]
    eventually(lambda: text in site.cluster.kubectl(*log), **PATIENCE)


def test_a_pod_runs_the_pools_jobs_and_retires(site, cluster):
    looks = site.submit("""
        id -un; stat -c %a /work/pool.token /work/glideway.*/given/tokens/pool; echo "${PWD%%.*}"
        while read -r name _ value; do
            [[ $name =~ ^Total(Cpus|Memory|Disk)$ ]] && echo "$value"
        done <.machine.ad""")
    overeats = site.submit("head -c 600M /dev/zero | tail -n 1 >/dev/null; echo $?")
    pod = site.start()
    assert looks().split() == ["nobody", "440", "600", "/work/glideway", "1.0", "51200", "300"]
    assert overeats().split()[-1] == "137"
    site.run("retire")

    status = final_status(cluster)
    record, (_, ending) = site.record(), site.log()
    assert (status["phase"], ending.node, ending.job) == ("Succeeded", kubelet.NAME, pod["uid"])
    started, finished = times(*status["containerStatuses"])
    assert (record.outcome, record.node) == ("worked", kubelet.NAME)
    assert record.ended - record.started == pytest.approx(finished - started, abs=0.01)
    assert sum(row.jobs for row in ending.activity.work) == 2
    eventually(lambda: not cluster.get("pods,secrets", "--namespace=glideway"), **PATIENCE)


def test_a_user_without_a_name_joins_and_leaves_when_idle(site, cluster):
    user = '"securityContext": {"runAsUser": 12345, "runAsGroup": 0, "fsGroup": 12000}'
    site.start("idle_exit = 1", f"directives = ['{user}']")
    assert final_status(cluster)["phase"] == "Succeeded"
    assert site.record().outcome == "unclaimed"
    assert "leaving after 1 s without a job" in site.log()[0]


def test_a_pod_that_is_evicted_for_its_disk_is_charged_and_tells_why(site, cluster):
    site.submit("until [ -e /work/go ]; do sleep 0.1; done; head -c 70M /dev/zero >big; sleep 600")
    pod = site.start()
    wait_until_told(site, pod, " running,")
    eventually(lambda: cluster.get("pods", "-A")[0]["status"]["phase"] == "Running", **PATIENCE)
    site.run("client", "--once")
    cluster.kubectl("exec", "--namespace=glideway", pod["name"], "--", "touch", "/work/go")
    status = final_status(cluster)
    record, (text, ending) = site.record(), site.log()
    assert (status["reason"], record.outcome) == ("Evicted", "preempted")
    assert record.started < record.ended
    assert "storage usage exceeds" in ending.log_tail
    # The kubelet sometimes deletes the container before it has read its last words and times.
    assert ("glideway-ending" in text) == ("glideway-ending" in str(status))


def test_stop_ends_the_worker_in_order_and_its_job_goes_back(site, cluster, node):
    site.submit("sleep 600")
    pod = site.start()
    wait_until_told(site, pod, " running,")
    (file,) = node.folder.glob(f"logs/*{pod['uid']}/glidein/0.log")
    with file.open() as log:  # the kubelet deletes it with the pod
        site.run("stop")
        eventually(lambda: not cluster.get("pods", "-A"), **PATIENCE)
        assert "glideway-ending outcome=worked code=143 " in log.read()
    eventually(lambda: condor_q("JobStatus") == ["1"], **PATIENCE)


def test_a_pod_that_is_killed_for_memory_is_reported_with_its_node(site, cluster):
    pod = site.start('setup = ["printf -v all %900000000s"]')
    assert "glideway-began" in str(final_status(cluster))
    assert site.record().outcome == "out_of_memory"
    (failure,) = site.server.site("cedar")["failures"]
    assert (failure["node"], failure["job"]) == (kubelet.NAME, pod["uid"])
    assert "OOMKilled" in failure["log_tail"]


def test_the_walltime_runs_from_before_the_container_and_ends_it(cluster, tmp_path):
    rights = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    slow = {"name": "slow", "image": kubelet.IMAGE, "command": ["sleep", "2"]}
    delay = f'"initContainers": {json.dumps([slow | {"securityContext": rights}])}'
    scheduler = adapter()
    scheduler.submit(late := launch(tmp_path, 'echo "$gw_walltime_began"', directives=[delay]))
    status = final_status(cluster)
    scheduler.tidy_up(scheduler.read(None), tmp_path)
    began = int(launches.logs(late)[0].split()[0])
    taken = datetime.fromisoformat(status["startTime"]).timestamp()
    assert taken - 1 <= began <= times(*status["initContainerStatuses"])[0]

    eventually(lambda: not cluster.get("pods", "-A"), **PATIENCE)
    stays = "trap 'exit 143' TERM; sleep 600 & wait"
    scheduler.submit(launch(tmp_path, stays, shape=Shape(1, 100, 10, 0, 4)))
    final_status(cluster)
    assert [job.end_cause for job in scheduler.read(None).jobs] == ["timed_out"]


def test_a_pod_whose_image_is_missing_is_held_and_can_be_cancelled(cluster, tmp_path):
    scheduler = adapter(f"127.0.0.1:{free_port()}/missing:1")
    scheduler.submit(launch(tmp_path, "true"))
    (note,) = eventually(lambda: scheduler.read(None).notes, **PATIENCE)
    assert note.startswith("glideins that cannot start: 1 in ") and "ImagePull" in note

    def cancelled():
        scheduler.cancel_pending(jobs := scheduler.read(None).jobs)
        return not jobs

    eventually(cancelled, **PATIENCE)
