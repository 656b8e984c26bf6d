"""Joins what LSF says of hosts, host groups and queues. Bad text raises ValueError."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from glideway.client.schedulers.lsf.format import parse_count, parse_megabytes
from glideway.client.snapshot import Node
from glideway.common.messages.report import Resources

Table = Mapping[str, Sequence[str]]


class Host(Struct, rename=str.upper, gc=False):
    host_name: str
    status: str
    max: str
    njobs: str  # slots in use: running, suspended and reserved
    ngpus: str = ""
    ngpus_alloc: str = ""


class Queue(NamedTuple):
    name: str
    open: bool
    hosts: list[str]  # as configured: hosts, groups and keywords


def parse_queues(output: str) -> list[Queue]:
    """From `bqueues -l`."""
    queues = []
    for block in re.split(r"^QUEUE: *", output, flags=re.MULTILINE)[1:]:
        status = re.search(r"^ *\d+ +-?\d+ +((?:Open|Closed):\w+)", block, re.MULTILINE)
        if not status:
            raise ValueError("a queue has no status")
        hosts = re.search(r"^HOSTS:(.*)", block, re.MULTILINE)  # a forwarding queue may have none
        members = hosts[1].split() if hosts else []
        queues.append(Queue(block.split()[0], status[1] == "Open:Active", members))
    if not queues or not output.endswith("\n"):
        raise ValueError("the output is cut off")
    return queues


def parse_table(output: str, heading: str) -> Table:
    """The words of each line below the heading, by the first of them."""
    lines = output[output.index(heading) :].splitlines()[1:]
    if not output.endswith("\n"):
        raise ValueError("the output is cut off")
    return {words[0]: words[1:] for words in map(str.split, lines) if words}


def served_hosts(words: Iterable[str], groups: Table, everyone: set[str]) -> set[str]:
    """From a list such as "big/+2 n7 others ~n3". `groups` are expanded already."""
    included: set[str] = set()
    excluded: set[str] = set()
    for word in words:
        name = re.sub(r"/?!?(\+\d+)?$", "", word.lstrip("~"))
        if name in groups:
            members = served_hosts(groups[name], {}, everyone)
        else:
            members = everyone if name in ("all", "others") else {name}
        (excluded if word.startswith("~") else included).update(members)
    return included - excluded


def to_nodes(
    hosts: Sequence[Host],
    queues: Sequence[Queue],
    groups: Table,
    hardware: Table,
    load: Table,
    reserved: Counter[str],
) -> list[Node]:
    """`hardware` is from `lshosts -w`, and `load` from `lsload -w -I mem`."""
    everyone = {host.host_name for host in hosts}
    served = {queue.name: served_hosts(queue.hosts, groups, everyone) for queue in queues}
    nodes = []
    for host in hosts:
        name = host.host_name
        processors, memory = hardware.get(name, ["-"] * 5)[3:5]
        slots = parse_count(processors if host.max == "-" else host.max)
        if not slots:  # such as the management host
            continue
        total = Resources(slots, int(parse_megabytes(memory)), parse_count(host.ngpus))
        _, *measured = load.get(name, ["unavail"])
        free_memory = [int(parse_megabytes(text.lstrip("*"))) for text in measured]
        unused = Resources(
            max(0, slots - parse_count(host.njobs)),
            max(0, min([total.memory_mb - reserved[name], *free_memory])),
            max(0, total.gpus - parse_count(host.ngpus_alloc)),
        )
        partitions = tuple(queue for queue, members in served.items() if name in members)
        usable = host.status in ("ok", "closed_Full")
        nodes.append(
            Node(name=name, partitions=partitions, total=total, unused=unused, usable=usable)
        )
    return nodes
