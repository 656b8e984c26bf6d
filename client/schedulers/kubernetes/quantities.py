"""Kubernetes' amounts, such as `7910m`, `1.5Gi` and `12e6`, as whole thousandths."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from fractions import Fraction
from functools import lru_cache

from glideway.common.errors import SchedulerError
from glideway.common.messages.report import Resources

Amounts = Counter[str]  # by the resource's name
_MEGABYTE = 1000 * 2**20
_QUANTITY = re.compile(r"([+-]?(?:\d{1,40}\.?\d{0,40}|\.\d{1,40})(?:[eE][+-]?\d{1,2})?)(\w{0,2})")
_FACTORS = {
    **{unit: Fraction(1000) ** n for n, unit in enumerate([*"num", "", *"kMGTPE"], -3)},
    **{f"{unit}i": Fraction(1024) ** n for n, unit in enumerate("KMGTPE", 1)},
}


@lru_cache(maxsize=4096)
def thousandths(quantity: str) -> int:
    if not (match := _QUANTITY.fullmatch(quantity)) or match[2] not in _FACTORS:
        raise SchedulerError("kubectl printed an amount that is no Kubernetes quantity")
    return math.ceil(Fraction(match[1]) * _FACTORS[match[2]] * 1000)


def amounts(quantities: Mapping[str, str]) -> Amounts:
    return Counter({name: thousandths(quantity) for name, quantity in quantities.items()})


def rounded_down(offered: Amounts, gpu: str) -> Resources:
    return Resources(offered["cpu"] // 1000, offered["memory"] // _MEGABYTE, offered[gpu] // 1000)


def rounded_up(asked: Amounts, gpu: str) -> Resources:
    units = {"cpu": 1000, "memory": _MEGABYTE}
    return Resources(*(-(-asked[name] // units.get(name, 1000)) for name in (*units, gpu)))
