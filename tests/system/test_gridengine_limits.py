"""What is free and what can never start on Grid Engine, which is itself the oracle.

GRIDENGINE_SEEDS=20 draws more configurations.
"""

import os
import random
import re
import subprocess
import time

import pytest

from glideway.client.glidein_settings import Kind
from glideway.client.glideins.limits.fitting import fit
from glideway.client.monitoring.metrics import summarize
from glideway.client.schedulers.gridengine.adapter import GridEngine
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import Limit, Outage
from glideway.common.errors import RejectedError
from glideway.common.messages.glideins import Shape
from glideway.common.messages.report import Resources
from glideway.common.runner import Runner
from tests.client.schedulers.launches import launch
from tests.support import eventually
from tests.system.gridengine import cluster, qstat, qsub  # noqa: F401
from tests.system.gridengine import engine as engine
from tests.system.gridengine import qconf as qconf
from tests.system.htcondor import USER
from tests.system.htcondor import condor as run
from tests.system.pilot import AsPilot
from tests.system.pilot import folder as folder

LEAST_MB = 256  # for each slot; the job's shell needs some


def attempt(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


@pytest.fixture(autouse=True)
def policies(cluster, qconf):  # noqa: F811
    """Adds access lists and an exclusive resource, and at the end removes what a test added."""
    qconf("-Mc", run("qconf", "-sc") + "alone al BOOL EXCL YES YES 0 0\n")
    run("qconf", "-mattr", "pe", "control_slaves", "FALSE", "smp")  # so that jobs leave at once
    run("qconf", "-au", USER, "us")
    run("qconf", "-au", "root", "them")
    run("qmod", "-e", "side")
    yield
    attempt("qdel", "-f", "-u", USER)
    attempt("qrdel", "-f", "-u", "*")
    eventually(lambda: not qstat() and "<id>" not in run("qrstat", "-u", "*", "-xml"), timeout=90)
    attempt("qconf", "-drqs", "caps")
    for setting in ("user_lists", "xuser_lists", "projects", "subordinate_list", "complex_values"):
        run("qconf", "-rattr", "queue", setting, "NONE", "main", "side")
    run("qconf", "-rattr", "exechost", "xuser_lists", "NONE", "testbed")
    run("qconf", "-rattr", "exechost", "complex_values", "NONE", "global")
    attempt("qconf", "-dprj", "theirs")
    run("qconf", "-dul", "us,them")


def set_queue(queue, setting, value):
    run("qconf", "-rattr", "queue", setting, str(value), queue)


def set_host(values):
    run("qconf", "-rattr", "exechost", "complex_values", values, "testbed")


def quota(qconf, *rules):
    qconf("-Arqs", "{\nname caps\nenabled TRUE\n" + "".join(f"limit {r}\n" for r in rules) + "}\n")


def reserve(slots, *options):
    answer = run("qrsub", "-d", "900", "-pe", "smp", str(slots), *options)
    return re.search(r"\d+", answer)[0]


def in_an_hour():
    start = int(time.time()) + 3600
    return start, ("-a", time.strftime("%Y%m%d%H%M.%S", time.localtime(start)))


def listed():
    """Each job's priority and state, by its number."""
    rows = map(str.split, run("qstat", "-u", "*").splitlines()[2:])
    return {row[0]: (float(row[1]), row[4]) for row in rows}


def wait_until_running(*jobs):
    eventually(lambda: all(listed()[job][1] in ("r", "t") for job in jobs), timeout=60)


def left_waiting(jobs):
    """Those that still wait after a whole run of the scheduler, which gives jobs a priority."""
    for _ in range(2):
        marker = qsub("-l", "arch=none")
        eventually(lambda marker=marker: listed()[marker][0] > 0, timeout=60)
        run("qdel", marker)
    states = listed()
    return [job for job in jobs if states[job][1] == "qw"]


def read():
    """A snapshot by a new client, which has not kept an earlier configuration."""
    with AsPilot("gridengine") as adapter:
        snapshot = adapter.read(None)
    assert snapshot.notes == []
    return snapshot


def free(snapshot):
    queues = {name: section.capacity for name, section in summarize(snapshot)[1].items()}
    return {n: Resources(c.cpus.free, c.memory_mb.free, c.gpus.free) for n, c in queues.items()}


def draw_configuration(chance, qconf):
    """Configures the cluster, and returns whether memory is counted per slot."""
    per_slot = chance.random() < 0.6
    if not per_slot:
        qconf("-Mc", re.sub(r"(?m)^(h_vmem.*YES +)YES", r"\1JOB", run("qconf", "-sc")))
    slots = {"main": chance.randint(4, 10), "side": chance.randint(2, 6)}
    host_slots = chance.randint(4, 12)
    set_host(f"slots={host_slots},h_vmem={chance.choice([8, 12, 16])}G")
    for queue, count in slots.items():
        set_queue(queue, "slots", count)
        if chance.random() < 0.5:
            set_queue(queue, "h_rt", 1000)
            set_queue(f"{queue}@testbed", "h_rt", chance.choice([1800, 7200, 200000]))
        if chance.random() < 0.4:
            set_queue(queue, "h_vmem", chance.choice(["1G", "2G"]))
    if (when := chance.choice(["never", "now", "later"])) == "now":
        reserve(chance.randint(1, 3), "-q", "main", "-l", f"h_vmem={chance.choice([256, 1024])}M")
    elif when == "later":
        reserve(min(host_slots, sum(slots.values())), "-l", "h_vmem=256M", *in_an_hour()[1])
    access = chance.choice(
        ["user_lists us", "user_lists them", "xuser_lists us", "xuser_lists them"]
    )
    set_queue("side", *access.split())
    if chance.random() < 0.5:
        scope = chance.choice(["users {*}", "users @us queues main", "users {@them}", "hosts {*}"])
        quota(qconf, f"{scope} to slots={chance.randint(2, 6)}")
    return per_slot


def too_large(snapshot, queue):
    """Yields the CPUs, megabytes and seconds of jobs that we say cannot start, each only just."""
    limits, (node,) = snapshot.limits[queue], snapshot.nodes
    if limits.denied:
        yield 1, LEAST_MB, 600
        return
    cpus = min(limits.max_cpus.amount, node.total.cpus)
    yield cpus + 1, (cpus + 1) * LEAST_MB, 600
    memory = min(node.total.memory_mb, (limits.max_memory_mb or Limit(2**30, "")).amount)
    yield 1, memory + 1, 600
    yield cpus, memory + cpus, 600
    if limits.max_walltime:
        yield 1, LEAST_MB, limits.max_walltime.amount + 1
    for outage in node.outages:
        yield 1, LEAST_MB, int(outage.start - snapshot.time) + 1


@pytest.mark.parametrize("seed", range(int(os.environ.get("GRIDENGINE_SEEDS", 3))))
def test_what_we_say_fits_starts_and_what_we_say_cannot_does_not(seed, qconf):
    chance = random.Random(seed)
    per_slot = draw_configuration(chance, qconf)

    def submit(queue, cpus, memory_mb, seconds=600):
        memory = f"h_vmem={memory_mb // cpus if per_slot else memory_mb}M"
        return qsub("-q", queue, "-pe", "smp", str(cpus), "-l", f"{memory},h_rt={seconds}")

    empty = read()
    hopeless = [submit(queue, *size) for queue in empty.limits for size in too_large(empty, queue)]
    sizes = [
        (chance.randint(1, 2), chance.choice([512, 1024])) for _ in range(chance.randint(1, 3))
    ]
    assert left_waiting(hopeless) == hopeless
    run("qdel", *hopeless)
    fillers = [submit(chance.choice(["main", "side"]), *size) for size in sizes]
    attempt("qdel", *left_waiting(fillers))

    for queue in chance.sample(["main", "side"], 2):
        snapshot = read()
        room, limits = free(snapshot)[queue], snapshot.limits[queue]
        assert snapshot.nodes[0].total == empty.nodes[0].total
        cpus, memory = min(room.cpus, room.memory_mb // LEAST_MB), room.memory_mb
        if most := limits.max_memory_mb:  # of the largest job; a smaller one gets its share
            memory = min(
                memory, most.amount * cpus // (limits.max_cpus.amount if per_slot else cpus or 1)
            )
        if cpus:
            wait_until_running(submit(queue, cpus, memory))
    # Nor did we call anything taken that was free.
    room = free(read())
    full = [submit(queue, 1, LEAST_MB) for queue in room if not room[queue].cpus]
    assert left_waiting(full) == full


def test_exclusive_jobs_reservations_and_subordinate_queues():
    set_host("slots=18,h_vmem=32G,gpu=4,alone=true")
    alone = qsub("-l", "al")
    wait_until_running(alone)
    snapshot = read()
    assert free(snapshot) == {"main": Resources(), "side": Resources()}
    assert [(job.cpus, job.user) for job in snapshot.jobs] == [(18, USER)]
    run("qdel", "-f", alone)
    eventually(lambda: not qstat(), timeout=60)

    set_queue("main", "subordinate_list", "side=1")
    number = reserve(4, "-q", "main", "-l", "h_vmem=1G", "-u", USER)
    wait_until_running(
        qsub("-q", "main", "-pe", "smp", "2", "-l", "h_vmem=1G,h_rt=600"),
        qsub("-ar", number, "-pe", "smp", "1", "-l", "h_vmem=1G,h_rt=300"),
    )
    eventually(lambda: "side@" in run("qselect", "-qs", "S"))
    assert free(read()) == {"main": Resources(10, 26 * 1024, 4), "side": Resources()}


def test_forced_resources_global_consumables_and_a_queue_of_ones_own(qconf):
    qconf("-Mc", run("qconf", "-sc") + "ticket tk BOOL == FORCED NO 0 0\n")
    set_queue("side", "complex_values", "ticket=true,alone=true")
    run("qconf", "-rattr", "exechost", "complex_values", "gpu=3,slots=7", "global")
    without = qsub("-q", "side")
    wait_until_running(qsub("-q", "side", "-l", "tk,al,gpu=1,h_vmem=1G"))
    second = qsub("-q", "side", "-l", "tk")
    snapshot = read()
    assert snapshot.nodes[0].total == Resources(18, 32768, 4)
    assert free(snapshot) == {"main": Resources(6, 31 * 1024, 2), "side": Resources()}
    reasons = {job.id: job.never_starts for job in snapshot.jobs if job.never_starts}
    assert reasons == {without: "it does not request the forced resource ticket"}
    too_many = [qsub("-q", "main", "-l", "gpu=3"), qsub("-q", "main", "-pe", "smp", "7")]
    assert left_waiting([without, second, *too_many]) == [without, second, *too_many]
    wait_until_running(qsub("-q", "main", "-pe", "smp", "6", "-l", "h_vmem=256M"))


def test_unusual_kinds_that_start_are_not_withheld(engine, folder):
    set_host("slots=18")  # so nothing counts memory
    set_queue("main", "h_rt", "48:0:0")
    set_queue("side", "h_rt", 600)
    kinds = [
        ("main|side", 500, []),
        ("main", 10**6, []),
        ("", 500, ["#$ -soft -q side -hard"]),
        ("side", 500, ["#$ -l h_rt=500"]),
    ]
    adapter = GridEngine(ClientSettings(state_dir=folder), Runner(60))
    snapshot, jobs = adapter.read(None), []
    for queue, memory, directives in kinds:
        kind = Kind(cpus=1, memory=memory, directives=directives)
        limits = adapter.limits_for(kind, queue, snapshot)
        assert fit("k", kind, queue, limits, snapshot, 60).problem is None
        glidein = launch(folder, queue=queue, shape=kind.sizing.largest, directives=directives)
        jobs.append(engine.submit(glidein))
    wait_until_running(*jobs)


def test_limits_and_the_glideins_that_break_them(engine, folder, qconf):
    set_queue("main", "h_rt", "1:0:0")
    set_queue("main@testbed", "h_rt", "48:0:0")
    set_queue("main", "h_vmem", "2G")
    qconf("-Aprj", "name theirs\noticket 0\nfshare 0\nacl them\nxacl NONE\n")
    start, later = in_an_hour()
    reserve(18, *later)
    set_queue("side", "projects", "theirs")
    quota(qconf, "users root to slots=1", "users {@us,@missing} hosts {*} to slots=$num_proc*2")

    snapshot = engine.read(None)
    (node,), main = snapshot.nodes, snapshot.limits["main"]
    assert (snapshot.notes, snapshot.lists_all_partitions) == ([], True)
    assert (node.total, node.outages) == (Resources(18, 32768, 4), (Outage(start, start + 900),))
    assert main.max_walltime == Limit(48 * 3600, "the queue's h_rt")
    processors = int(re.search(r"num_proc=(\d+)", run("qconf", "-se", "testbed"))[1])
    assert main.max_cpus.amount == min(16, 2 * processors)
    assert "projects" in snapshot.limits["side"].denied

    fine = launch(folder, shape=Shape(2, 1000, 10, 0, 600))
    assert "found" in engine.test_submit(fine)
    wrong = {
        "h_rt": launch(folder, shape=Shape(1, 500, 10, 0, 49 * 3600)),
        "h_vmem": launch(folder, shape=Shape(1, 3000, 10, 0, 600)),
        "project": launch(folder, queue="side"),
    }
    for cause, glidein in [*wrong.items(), ("unknown queue", launch(folder, queue="none"))]:
        with pytest.raises(RejectedError, match=cause):
            engine.test_submit(glidein)
    assert not qstat()
    numbers = {cause: engine.submit(glidein) for cause, glidein in wrong.items()}
    assert left_waiting(numbers.values()) == list(numbers.values())
    reasons = {job.id: job.never_starts for job in engine.read(None).jobs}
    assert all(cause in reasons[number] for cause, number in numbers.items()), reasons


def test_queues_and_hosts_that_are_not_for_us():
    set_queue("side", "qtype", "INTERACTIVE")
    set_queue("side", "pe_list", "NONE")
    set_queue("main", "pe_list", "NONE")
    limits = read().limits
    assert ("qtype" in limits["side"].denied, limits["main"].max_cpus.amount) == (True, 1)
    run("qconf", "-au", f"@{USER}", "them")
    run("qconf", "-rattr", "exechost", "xuser_lists", "them", "testbed")
    snapshot = read()
    assert "the host's xuser_lists" in snapshot.limits["main"].denied
    assert summarize(snapshot)[0].capacity.cpus.free == 0
    job = qsub()
    assert left_waiting([job]) == [job]


def test_odd_amounts_slot_ranges_and_queue_expressions(engine):
    sizes = {"1024T": 2**30, "0x100M": 256, "010M": 8, "1e3M": 1000}
    numbers = {qsub("-h", "-l", f"h_vmem={text}"): size for text, size in sizes.items()}
    numbers[qsub("-h", "-pe", "smp", "3,5-", "-l", "h_vmem=1M", "-q", "!side")] = 3
    snapshot = engine.read(None)
    assert {job.id: job.memory_mb for job in snapshot.jobs} == numbers
    assert snapshot.jobs[-1].partitions == ("main",)
    assert snapshot.notes == []
