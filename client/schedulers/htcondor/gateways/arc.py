"""How ARC is told what a glidein needs. HTCondor pastes these values into ARC's XML as they are."""

import re
from collections.abc import Iterator
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from glideway.client.schedulers.htcondor.gateways.dialect import Assignments, Dialect
from glideway.client.schedulers.htcondor.quoting import literal
from glideway.common.errors import RejectedError

_SIZE = (  # HTCondor adds the CPUs. It would give all of `request_memory` to each of them.
    "arc_resources = <IndividualPhysicalMemory>{memory_per_cpu_bytes}</IndividualPhysicalMemory>",
    "arc_resources = <WallTime>{walltime_seconds}</WallTime>",
)
_ONLY_ONCE = ("IndividualPhysicalMemory", "WallTime")


def _combine(assignments: Assignments) -> Iterator[tuple[str, str]]:
    """Joins all `arc_resources` and all `arc_rte`, so that a site's line adds to the sizes."""
    resources = ""
    environments: list[str] = []
    for key, value in assignments:
        match key.lower():
            case "arc_resources":
                resources = _without_elements_of(value, resources) + _checked(value)
            case "arc_rte":
                environments += filter(None, [escape(value)])
            case "batch_queue":
                yield key, escape(value)
            case "+arcresources" | "my.arcresources":
                raise RejectedError(f"{key} would replace the sizes; write `arc_resources` instead")
            case _:
                yield key, value
    if resources:
        yield "arc_resources", resources
    if environments:
        yield "arc_rte", ",".join(environments)


def _without_elements_of(later: str, earlier: str) -> str:
    for name in _ONLY_ONCE:
        if f"<{name}>" in later:
            earlier = re.sub(f"<{name}>.*?</{name}>", "", earlier)
    return earlier


def _checked(xml: str) -> str:
    try:
        root = ElementTree.fromstring(f'<Resources xmlns:ng-adl="ng-adl">{xml}</Resources>')
    except ElementTree.ParseError:
        root = None
    if root is None or (root.text or "").strip():
        raise RejectedError(
            f"`arc_resources` is {xml!r}, which is not XML; write elements of ARC's language ADL, "
            "such as <NodeAccess>outbound</NodeAccess>"
        )
    return xml


ARC = Dialect(
    size=_SIZE,
    lines=lambda launch: [f"batch_queue = {literal(escape(launch.queue))}"] if launch.queue else [],
    combine=_combine,
)
