"""Draws configurations of real Slurm, fills them with jobs, and lets Slurm judge what we say.

For more configurations than these, set SLURM_ORACLE_SEEDS to a range such as 100-160.
"""

import math
import os
import random
from typing import NamedTuple

import pytest

from tests.system.pilot import AsPilot
from tests.system.slurm import SELECT, allocate, release, reserve, restored, run

FIRST, LAST = map(int, os.environ.get("SLURM_ORACLE_SEEDS", "1-20").split("-"))
LIMITS = [
    "MaxTime=60",
    "MaxMemPerNode=6000",
    "MaxMemPerCPU=1500",
    "MaxCPUsPerNode=6",
    "MaxCPUsPerSocket=4",
    "OverSubscribe=EXCLUSIVE",
    "OverSubscribe=FORCE:1",
    "OverSubscribe=FORCE:2",
    "OverSubscribe=YES:2",
    "ExclusiveUser=YES",
    "AllowGroups=root,pilot",
    "AllocNodes=other,testbed",
    "Hidden=YES",
]
BARS = [
    "AllowGroups=root",
    "AllocNodes=login[1-2]",
    "RootOnly=YES",
    "ReqResv=YES",
    "MaxNodes=0",
    "State=DRAIN",
    "State=INACTIVE",
    "State=DOWN",
]


class Request(NamedTuple):
    partition: str
    cpus: int = 1
    memory_mb: int = 100
    gpus: int = 0
    minutes: int = 10

    def allocate(self):
        size = [f"-c{self.cpus}", f"--mem={self.memory_mb}", f"--time={self.minutes}"]
        gpus = [f"--gres=gpu:{self.gpus}"] if self.gpus else []
        return allocate(f"-p{self.partition}", "-N1", "-n1", *size, *gpus)


@pytest.fixture(scope="module")
def configure():
    with restored() as configure:
        yield configure


def draw_cluster(draw, configure):
    """Sets up a node with the partitions `a`, `b` and `barred`."""
    threads = draw.choice([1, 2])
    unit = draw.choice(["CR_Core_Memory", "CR_Core_Memory", "CR_CPU_Memory", "CR_Socket_Memory"])
    set_aside = draw.choice(["", "CoreSpecCount=2", "CpuSpecList=0-1"])
    node = [
        f"Sockets=2 CoresPerSocket={draw.choice([4, 6])} ThreadsPerCore={threads}",
        f"RealMemory=32000 MemSpecLimit={draw.choice([0, 4000])}",
        "" if "Socket" in unit else set_aside,  # Slurm would give out no socket with such a core
        "Gres=gpu:2,shard:8",
    ]
    lines = ["GresTypes=gpu,shard", f"EnforcePartLimits={draw.choice(['NO', 'ALL'])}"]
    for name, options in {
        "a": draw.sample(LIMITS, 1),
        "b": draw.sample(LIMITS, 3),
        "barred": draw.sample(BARS, 1),
    }.items():
        distinct = {option[:6]: option for option in options}.values()  # these exclude each other
        lines.append(f"PartitionName={name} Nodes=testbed {' '.join(distinct)}")
    print(*node, unit, *lines, sep="\n")
    configure(
        "\n".join(lines),
        node=" ".join(node),
        select=SELECT.replace("CR_Core_Memory", unit),
        gres="Name=gpu File=/run/gpu[0-1]\nName=shard Count=8\n",
    )


def fill(draw):
    """Makes reservations, and starts jobs of ours and of another user."""
    if draw.random() < 0.4:
        reserve("part", "corecnt=2", users=draw.choice(["root", "root,pilot"]))
        if draw.random() < 0.5:
            allocate("--reservation=part", "-c1", "--mem=500", "-t10", as_pilot=False)
    if draw.random() < 0.4:
        reserve("soon", "flags=maint", start="now+30minutes")
    for _ in range(draw.randint(1, 3)):
        options = [f"-c{draw.randint(1, 3)}", f"--mem={draw.choice([500, 3000, 9000])}", "-t10"]
        options += draw.choice([[], ["--gres=gpu:1"], ["--gres=shard:3"]])
        options += draw.choice([[]] * 5 + [["-pa"], ["-pb"], ["--exclusive=user"]])
        print(options, allocate(*options, as_pilot=draw.random() < 0.5))
    print(run("scontrol", "--details", "show", "node"), run("scontrol", "show", "reservation"))


def held_cpus(request, snapshot):
    limits = snapshot.limits[request.partition]
    if limits.whole_nodes:
        return max(request.cpus, snapshot.nodes[0].total.cpus)
    for_memory = math.ceil(request.memory_mb / (limits.memory_per_cpu_mb or math.inf))
    return math.ceil(max(request.cpus, for_memory) / limits.cpu_step) * limits.cpu_step


def never_fits(request, snapshot):
    limits, total = snapshot.limits[request.partition], snapshot.nodes[0].total
    bounded = [
        (request.minutes * 60, limits.max_walltime),
        (request.cpus, limits.max_cpus),
        (request.memory_mb, limits.max_memory_mb),
    ]
    return (
        bool(limits.denied)
        or any(limit and amount > limit.amount for amount, limit in bounded)
        or any(getattr(request, key) > getattr(total, key) for key in total.__struct_fields__)
    )


def fits_now(request, snapshot):
    (node,) = snapshot.nodes
    free = node.free_in({request.partition})
    return (
        not never_fits(request, snapshot)
        and snapshot.partitions[request.partition]
        and all(snapshot.time + request.minutes * 60 < outage.start for outage in node.outages)
        and held_cpus(request, snapshot) <= free.cpus
        and request.memory_mb <= free.memory_mb
        and request.gpus <= free.gpus
    )


def at_the_edges(snapshot, partition, size):
    """Requests for exactly a size or a limit, and for one more, in one resource at a time."""
    limits = snapshot.limits[partition]
    edges = [(key, getattr(size, key)) for key in size.__struct_fields__]
    edges += [("minutes", 25), ("minutes", 120)]
    for key, limit, unit in (
        ("minutes", limits.max_walltime, 60),
        ("cpus", limits.max_cpus, 1),
        ("memory_mb", limits.max_memory_mb, 1),
    ):
        edges += [(key, limit.amount // unit)] if limit else []
    wanted = [{key: amount + more} for key, amount in edges for more in (0, 1) if amount + more]
    return [Request(partition), *(Request(partition, **each) for each in wanted)]


def starts(request, snapshot):
    """Whether Slurm starts the job at once. It must then hold no more CPUs than we say."""
    if job := request.allocate():
        held = int(run("squeue", "--all", "--noheader", f"--jobs={job}", "--format=%C"))
        release(job)
        assert held <= held_cpus(request, snapshot), request
    return bool(job)


@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
def test_slurm_starts_what_fits_now_and_never_what_cannot_fit(seed, configure):
    draw = random.Random(seed)
    draw_cluster(draw, configure)
    with AsPilot("slurm") as slurm:
        empty = slurm.read(None)
        assert empty.notes == []
        assert not fits_now(Request("barred"), empty)
        assert not starts(Request("barred"), empty)
        for partition in "ab":
            requests = at_the_edges(empty, partition, empty.nodes[0].total)
            for request in (each for each in requests if never_fits(each, empty)):
                assert not starts(request, empty), request
        whole = Request("main", empty.nodes[0].total.cpus, empty.nodes[0].total.memory_mb, 2)
        assert starts(whole, empty)

        fill(draw)
        busy = slurm.read(None)
    print(busy.nodes, busy.limits)
    # `main` has no rules of its own, so there we must not even understate what is free.
    for request in at_the_edges(busy, "main", busy.nodes[0].unused):
        assert starts(request, busy) == fits_now(request, busy), request
    for partition in "ab":
        requests = at_the_edges(busy, partition, busy.nodes[0].free_in({partition}))
        for request in (each for each in requests if fits_now(each, busy)):
            assert starts(request, busy), request
