"""Reads Slurm's amounts: time limits, memory, and lists of TRES and GRES."""

import functools
import math
import re

from glideway.client.schedulers.slurm.records import numbers

_GRES_ENTRY = re.compile(r"(?:[^,(]|\([^()]*\))+")
_GPU_PARTS = ("shard", "mps")


@functools.lru_cache(maxsize=1024)
def parse_time_limit(text: str) -> int:
    """Returns the seconds in "[days-][hours:]minutes:seconds", or 0 for a word like UNLIMITED."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)
    days, hours, minutes, seconds = map(int, match.groups("0")) if match else (0, 0, 0, 0)
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def count_gres(gres: str, wanted: str) -> int:
    """Counts one resource in a list like "gpu:t4:1(S:0),gpu:l4:2", as any release spells it."""
    count = 0
    for entry in re.sub(r"\([^()]*\)", "", gres).split(","):
        name, *details = re.split("[:=]", re.sub("^gres[:/]", "", entry))
        if name == wanted:
            count += int(details[-1]) if details and details[-1].isdecimal() else 1
    return count


@functools.lru_cache(maxsize=1024)
def count_gpus(gres: str) -> int:
    return count_gres(gres, "gpu")


@functools.lru_cache(maxsize=1024)
def busy_gpus(gres: str, used: str) -> int:
    """Counts a node's GPUs that jobs hold, whole or as shards or MPS shares."""
    busy = count_gpus(used)
    for entry in _GRES_ENTRY.findall(used):
        name = entry.partition(":")[0]
        if name not in _GPU_PARTS or not (taken := count_gres(entry, name)):
            continue
        if per_device := re.findall(r"(\d+)/\d+", entry):  # "shard:(null):3(3/4,0/4)"
            busy += sum(int(parts) > 0 for parts in per_device)
        elif indexes := re.search(r"IDX:(\d[\d,-]*)", entry):
            busy += len(numbers(indexes[1]))
        else:  # old releases name no device, so this is the fewest that can hold the parts
            busy += math.ceil(taken * count_gpus(gres) / max(taken, count_gres(gres, name)))
    return busy


def tres_cpus(tres: str) -> int:
    match = re.search(r"(?:^|,)cpu=(\d+)", tres)
    return int(match[1]) if match else 0


def tres_gpus(tres: str) -> int:
    """Counts the GPUs in a TRES list. In "gres/gpu=2,gres/gpu:a100=2", the first is the total."""
    overall = re.search(r"(?:^|,)gres/gpu=(\d+)", tres)
    return int(overall[1]) if overall else count_gpus(tres)


def tres_memory_mb(tres: str) -> int:
    """Returns the memory in a TRES list, or 0. Raises ValueError if it cannot be read."""
    if not (entry := re.search(r"(?:^|,)mem=([^,]*)", tres)):
        return 0
    if not (size := re.fullmatch(r"(\d{1,20}(?:\.\d+)?)([KMGTPE]?)", entry[1])):
        raise ValueError("not an amount of memory")
    return math.ceil(float(size[1]) * 1024.0 ** ("KMGTPE".index(size[2] or "M") - 1))
