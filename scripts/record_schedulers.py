"""Fills a queue in the testbed, and records a reading of it in tests/fixtures/schedulers.

Run it as root: scripts/in-testbed .venv/bin/python -m scripts.record_schedulers [SCHEDULER...]

The jobs here and the expected numbers in tests/client/schedulers/test_recordings.py go together.
"""

import contextlib
import multiprocessing
import os
import pwd
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from glideway.client import schedulers
from glideway.client.settings import ClientSettings
from glideway.common.allocation.tags import new_tag
from glideway.common.config.loader import load
from glideway.common.messages.glideins import Shape
from glideway.common.runner import Runner
from tests.client.schedulers.launches import launch
from tests.fixtures.schedulers import recording
from tests.support import eventually
from tests.system import htcondor, kubernetes

US, OTHER, SITE = "pilot", "other", "testbed"
GLIDEIN = Shape(cpus=1, memory_mb=1000, disk_mb=10, gpus=0, walltime=1800)


def run(line: str, user: str = "root", stdin: str = "") -> str:
    words = ["runuser", "-u", user, "--", *shlex.split(line)]
    done = subprocess.run(words, input=stdin, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, f"{line}: {done.stdout}{done.stderr}"
    return done.stdout


def as_us(action: Callable[[], object]) -> None:
    """Calls the function in a process of the account that runs the client."""

    def call() -> None:
        account = pwd.getpwnam(US)
        os.setgid(account.pw_gid)
        os.setuid(account.pw_uid)
        os.environ.update(HOME=account.pw_dir, USER=US, LOGNAME=US)
        action()

    process = multiprocessing.get_context("fork").Process(target=call)
    process.start()
    process.join()
    assert process.exitcode == 0


class Site:
    """One recording in the making. `account` is the text of its scheduler-account.txt."""

    def __init__(self, scheduler: str, table: str = "") -> None:
        self.scheduler, self.began, self.account = scheduler, int(time.time()), []
        self.settings = f'scheduler = "{scheduler}"\n{table}'
        self.folder = Path(tempfile.mkdtemp())
        shutil.chown(self.folder, US)

    def run(self, line: str, user: str = OTHER, stdin: str = "") -> str:
        output = run(line, user, stdin)
        script = f" <<< {shlex.quote(stdin)}" if stdin else ""
        self.account.append(f"{user}$ {line}{script}\n{output}")
        return output.strip()

    def submit_glideins(self, queue: str, count: int = 1) -> None:
        (file := self.folder / "site.toml").write_text(self.settings)
        shutil.chown(file, US)
        adapter = schedulers.create(load(ClientSettings, file), Runner(60))
        logs = Path(f"/home/{US}/logs")
        glideins = launch(logs, count=count, queue=queue, shape=GLIDEIN, memory_margin=1)
        as_us(lambda: adapter.submit(replace(glideins, tag=new_tag(SITE, "main"))))
        self.account.append(f"# Glideway submitted {count} to {queue!r}: {GLIDEIN}\n")

    def record(self, *listings: str) -> None:
        """Records a reading, and then the batch system's own listings."""
        as_us(lambda: recording.record(self.folder, self.settings, US, self.began))
        for line in listings:
            self.run(line, "root")
        (self.folder / "scheduler-account.txt").write_text("".join(self.account))
        target = recording.FOLDER / self.scheduler
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir()
        for file in self.folder.iterdir():
            shutil.copyfile(file, target / file.name)


def wait_for(listing: str, column: int, **states: int) -> None:
    """Waits until a column of the listing has just these states, each so many times."""

    def check() -> bool:
        rows = [line.split() for line in run(listing).splitlines()]
        shown = Counter(row[column] for row in rows if row and row[0][0].isdigit())
        assert shown == states, run(listing)
        return True

    eventually(check, timeout=90, pause=0.5)


def record_slurm() -> None:
    for number in range(4):
        Path(f"/run/gpu{number}").touch()
    Path("/etc/slurm/gres.conf").write_text("Name=gpu Type=a100 File=/run/gpu[0-3]\n")
    config = Path("/etc/slurm/slurm.conf")
    config.write_text(
        config.read_text().replace("RealMemory=32000", "RealMemory=32000 Gres=gpu:a100:4")
        + "GresTypes=gpu\n"
        + "NodeName=broken NodeAddr=127.0.0.1 Port=6820 CPUs=8 RealMemory=8000 State=DOWN\n"
        + "PartitionName=gpu Nodes=testbed,broken DefMemPerCPU=1000 MaxTime=1-0\n"
    )
    run("scontrol reconfigure")
    eventually(lambda: run("sinfo -h -p main -o %T,%G") == "idle,gpu:a100:4\n", timeout=60)
    site = Site("slurm", 'tool_attribute = "name"\n')

    def sbatch(options: str, script: str = "sleep 600", user: str = OTHER) -> str:
        return site.run(f"sbatch --parsable -o /dev/null {options} --wrap '{script}'", user)

    def wait(**states: int) -> None:
        wait_for("squeue -h -r -o '%i %t'", 1, **states)

    sbatch("-J succeeds -t 5", "sleep 3")
    sbatch("-J fails -t 5", "exit 3")
    site.run("scancel " + sbatch("-J cancelled -t 5 --hold"))
    wait()
    suspended = sbatch("-J suspended -t 10 --mem=700")
    wait(R=1)
    site.run(f"scontrol suspend {suspended}", "root")
    first = sbatch("-J plain -t 60 -c 2 --mem=2G")
    sbatch("-J gpus -t 120 -p gpu -c 2 --mem-per-cpu=1500 --gres=gpu:a100:3")
    sbatch("-J throttled -t 20 --mem=500 --array=1-6%2")
    sbatch("-J no-glidein -t 15 --mem=300", user=US)
    site.submit_glideins("main", count=2)
    wait(R=7, S=1, PD=4)
    site.submit_glideins("closed")
    sbatch("-J wide -t 1-0 -p main,gpu -c 12 --mem=12G")
    sbatch("-J more-gpus -t 30 -p gpu -n 2 --gpus-per-task=1 --mem=4G")
    steps = sbatch("-J steps -t 40 -p closed --array=1-9:2")
    site.run(f"scontrol uhold {steps}_5")
    sbatch("-J held -t 41 --hold")
    sbatch(f"-J dependent -t 42 --dependency=afterok:{first}")
    sbatch("-J later -t 43 --begin=now+1day")
    wait(R=7, S=1, PD=15)
    time.sleep(5)  # for Slurm to give each waiting job its reason
    site.record(
        "sinfo --version",
        "squeue --array --states=all -o '%.8i %.12j %.6u %.9P %.10T %.3C %.7m %.11l %r'",
        "sinfo --Node -O NodeList:9,Partition:10,Available:6,StateLong:8,CPUsState:15,"
        "Memory:7,AllocMem:9,Gres:12,GresUsed:22",
    )


def record_gridengine() -> None:
    def qconf(flag: str, text: str) -> None:
        Path("/tmp/global").write_text(text)  # for -Mconf, the file's name is the host's
        run(f"qconf {flag} /tmp/global")

    consumables = "h_vmem h_vmem MEMORY <= YES YES 500M 0\ngpu gpu INT <= YES YES 0 0"
    qconf("-Mc", re.sub(r"(?m)^h_vmem.*", consumables, run("qconf -sc")))
    settings = run("qconf -sconf").partition("\n")[2]
    qconf("-Mconf", settings.replace("flush_time=00:00:15", "flush_time=00:00:01"))
    qconf(
        "-Ap",
        "pe_name smp\nslots 99\nuser_lists NONE\nxuser_lists NONE\nstart_proc_args NONE\n"
        "stop_proc_args NONE\nallocation_rule $pe_slots\ncontrol_slaves FALSE\n"
        "job_is_first_task TRUE\nurgency_slots min\naccounting_summary FALSE\nqsort_args NONE\n",
    )
    run("qconf -mattr queue pe_list smp main")
    qconf("-Aq", re.sub(r"(?m)^slots.*", "slots 4", run("qconf -sq main").replace("main", "side")))
    run("qconf -rattr exechost complex_values slots=18,h_vmem=32G,gpu=4 testbed")
    qconf("-Arqs", "{\nname caps\nenabled TRUE\nlimit users {*} to slots=100\n}\n")
    run("qmod -d side")
    site = Site("gridengine", 'tool_attribute = "name"\n')

    def qsub(options: str, script: str = "sleep 600", user: str = OTHER) -> str:
        return site.run(f"qsub -terse -o /dev/null -j y {options}", user, script).split(".")[0]

    def wait(**states: int) -> None:
        wait_for("qstat -u * -g d", 4, **states)

    qsub("-N succeeds -l h_rt=300", "sleep 3")
    qsub("-N fails -l h_rt=300", "exit 3")
    wait()
    suspended = qsub("-N suspended -l h_rt=600,h_vmem=700M")
    wait(r=1)
    site.run(f"qmod -sj {suspended}")
    first = qsub("-N parallel -pe smp 4 -l h_rt=1:0:0,h_vmem=1G")
    qsub("-N gpus -l h_rt=2:0:0,h_vmem=2G,gpu=3")
    qsub("-N throttled -q main -l h_rt=1200 -t 1-6 -tc 2")
    qsub("-N no-glidein -l h_rt=900,h_vmem=300M", user=US)
    site.submit_glideins("main", count=2)
    wait(r=7, s=1, qw=4)
    site.submit_glideins("side")
    qsub("-N wide -pe smp 12 -l h_rt=24:0:0,h_vmem=1G")
    qsub("-N more-gpus -q main -pe smp 2 -l h_rt=1800,h_vmem=2G,gpu=1")
    steps = qsub("-N steps -q side -l h_rt=2400 -t 1-9:2")
    site.run(f"qhold {steps}.5")
    qsub("-N held -q main -l h_rt=2460 -h")
    qsub(f"-N dependent -q main -l h_rt=2520 -hold_jid {first}")
    qsub(f"-N later -q main -l h_rt=2580 -a {time.gmtime().tm_year + 2}01010000")
    qsub("-N broken -q main -l h_rt=2640 -wd /missing")
    wait(r=7, s=1, qw=12, hqw=3, Eqw=1)
    time.sleep(3)  # for the accounting file
    site.record("qstat -u * -g d", "qstat -g c", "qhost -F slots,h_vmem,gpu", "qacct -o")


def record_htcondor() -> None:
    pool = htcondor.Pool()
    serves = 'Group = "{0}"\nSTARTD_ATTRS = Group\nSTART = TARGET.Group =?= "{0}"\n'.format
    pool.start_worker(cpus=8, memory_mb=16384, extra=serves("main"))
    gpus = "MACHINE_RESOURCE_GPUs = GPU0 GPU1 GPU2 GPU3"
    pool.start_worker(cpus=4, memory_mb=8192, extra=serves("gpu") + gpus)
    site = Site("htcondor", 'tool_attribute = "name"\n[htcondor]\npartition_attribute = "Group"\n')

    def submit(name: str, *lines: str, count: int = 1, user: str = OTHER) -> str:
        usual = "executable=/bin/sleep arguments=600 transfer_executable=false request_disk=1024"
        usual += ' should_transfer_files=yes request_memory=512 +Group="main"'
        description = "\n".join([*usual.split(), f"batch_name={name}", *lines, f"queue {count}\n"])
        return site.run("condor_submit -terse", user, description).split(".")[0]

    def wait(running: int = 0, idle: int = 0, held: int = 0) -> None:
        states = +Counter({"2": running, "1": idle, "5": held})
        wait_for("condor_q -allusers -af ClusterId JobStatus", 1, **states)

    submit("succeeds", "arguments=3", "+MaxRuntime=300")
    submit("fails", "arguments=never", "+MaxRuntime=300")
    site.run("condor_rm " + submit("cancelled", "hold=true", "+MaxRuntime=300"))
    wait()
    submit("plain", "request_cpus=2", "request_memory=2048", "+MaxRuntime=3600")
    submit("gpus", '+Group="gpu"', "request_gpus=3", "request_memory=3072", "+MaxRuntime=7200")
    submit("throttled", "max_materialize=2", count=6)
    submit("no-glidein", "request_memory=256", user=US)
    site.submit_glideins("main", count=2)
    wait(running=7)
    site.submit_glideins("closed")
    submit("wide", "request_cpus=12", "request_memory=12288", count=3)
    submit("more-gpus", '+Group="gpu"', "request_gpus=2", "request_memory=4096")
    some = submit("some-held", "requirements=false", "+MaxRuntime=2400", count=5)
    site.run(f"condor_hold {some}.2")
    submit("held", "hold=true", "+MaxRuntime=2460")
    submit("later", "deferral_time=time()+86400", "+MaxRuntime=2580")
    submit("on-submit-host", "universe=scheduler")
    wait(running=8, idle=10, held=2)
    time.sleep(15)  # for the workers to tell the collector what is left
    columns = "Owner JobBatchName Group JobStatus RequestCpus RequestMemory RequestGpus MaxRuntime"
    site.record(
        "condor_version",
        f"condor_q -allusers -af:jh {columns}",
        "condor_q -allusers -factory",
        f"condor_history -af:jh {columns} ExitCode",
        "condor_status -af:h SlotType Group State Cpus Memory Gpus",
    )
    pool.close()


def record_kubernetes() -> None:
    container, pod, gpu = kubernetes.container, kubernetes.pod, "nvidia.com/gpu"
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        cluster = kubernetes.Cluster(folder, stack)
        cluster.start()
        os.environ["KUBECONFIG"] = f"{cluster.site}:{cluster.admin}"  # the first is the default
        site = Site("kubernetes", 'tool_attribute = "name"\n[kubernetes]\nimage = "worker"\n')
        cluster.add_node("n1")
        cluster.add_node("n2", cpu="4", memory="8Gi", **{gpu: "4"})
        cluster.add_node("cordoned", cpu="2", memory="4Gi", spec={"unschedulable": True})
        taints = [{"key": "team", "value": "physics", "effect": "NoSchedule"}]
        cluster.add_node("tainted", labels={"pool": "batch"}, spec={"taints": taints})
        small = container(cpu="1", memory="512Mi")
        sidecar = container("sidecar", cpu="1", memory="1Gi") | {"restartPolicy": "Always"}
        cluster.create(
            pod("succeeds", small, nodeName="n1", activeDeadlineSeconds=300),
            pod("fails", small, nodeName="n1", activeDeadlineSeconds=300),
            pod("plain", container(cpu="2", memory="2Gi"), nodeName="n1"),
            pod("gpus", container(cpu="1000m", memory="3Gi", **{gpu: "3"}), nodeName="n2"),
            pod("service", container(cpu="1", memory="1Gi"), nodeName="n1", restartPolicy="Always"),
            pod("no-image", container(cpu="1", memory="256Mi"), nodeName="n1"),
            pod("wide", container(cpu="11", memory="11Gi"), initContainers=[sidecar]),
            pod("more-gpus", container(cpu="500m", memory="4Gi", **{gpu: "2"})),
            pod("gated", small, schedulingGates=[{"name": "example.org/hold"}]),
        )
        site.submit_glideins("")
        [glidein] = cluster.get("pods", "--namespace=glideway")
        cluster.run(glidein["metadata"]["name"])
        site.submit_glideins("")
        started = {"startedAt": kubernetes.now()}
        for name in ("plain", "gpus", "service"):
            cluster.set_status(name, "Running", "others", running=started)
        cluster.set_status("no-image", "Pending", "others", waiting={"reason": "ImagePullBackOff"})
        time.sleep(3)
        ran = started | {"finishedAt": kubernetes.now()}
        cluster.set_status("succeeds", "Succeeded", "others", terminated=ran | {"exitCode": 0})
        cluster.set_status("fails", "Failed", "others", terminated=ran | {"exitCode": 3})
        admin = "kubectl --context=admin"
        site.record(f"{admin} version", f"{admin} get pods -A -o wide", f"{admin} describe nodes")


RECORDERS = {
    "slurm": record_slurm,
    "gridengine": record_gridengine,
    "htcondor": record_htcondor,
    "kubernetes": record_kubernetes,
}


def main() -> None:
    if not Path("/run/testbed").exists():
        sys.exit(f"This changes the batch systems' settings, so it needs the testbed.\n{__doc__}")
    # Jobs remember the folder and the variables that they were submitted with.
    os.chdir("/tmp")
    os.environ.clear()
    os.environ.update(PATH=f"/usr/sbin:/usr/bin:{kubernetes.BIN}", TZ="UTC0")
    os.environ.update(SGE_ROOT="/var/lib/gridengine", SGE_CELL="default")
    if subprocess.run(["id", OTHER], capture_output=True).returncode:
        run(f"useradd --create-home {OTHER}")
    for name in sys.argv[1:] or RECORDERS:
        RECORDERS[name]()


if __name__ == "__main__":
    main()
