"""What ranking reads, in memory."""

import re
from collections.abc import Mapping
from types import MappingProxyType

from glideway.common.messages.statistics import ImportedQueue, Summary

ALL = ""  # in place of a tool or a destination: all of them together

_NOTHING: Mapping[str, Summary] = MappingProxyType({})
_SHED_ID = re.compile(r"(.+/repos/[^/]+/[^/]+/[^/]+)/[^/]+")


def without_version(tool: str) -> str:
    """Only a Tool Shed id, HOST/repos/OWNER/REPOSITORY/TOOL/VERSION, has a version."""
    match = _SHED_ID.fullmatch(tool)
    return match[1] if match else tool


class Statistics:
    """The store's thread writes and the event loop reads, so what we hand out never changes.

    A version of a tool that never ran gets the answers of the version that ran most.
    """

    def __init__(self) -> None:
        self.queues: Mapping[str, ImportedQueue] = {}
        self._tools: dict[str, Mapping[str, Summary]] = {}  # by tool, then by destination
        self._everywhere: dict[str, Summary] = {}
        self._overall: dict[str, Summary] = {}  # changed in place, and never handed out
        self._versions: dict[str, set[str]] = {}
        self._most_run: dict[str, str] = {}

    def summaries(self, tool: str) -> Mapping[str, Summary]:
        return self._tools.get(tool) or self._tools.get(self._stand_in(tool), _NOTHING)

    def overall(self, destination: str) -> Summary | None:
        return self._overall.get(destination)

    def typical_run(self, tool: str) -> tuple[float, float] | None:
        found = self._everywhere.get(tool) or self._everywhere.get(self._stand_in(tool))
        return (found.run_p50, found.run_p95) if found else None

    def destinations(self) -> set[str]:
        return {*self._overall.copy(), *self.queues} - {ALL}

    def imported_queue(self, destination: str) -> ImportedQueue | None:
        return self.queues.get(destination)

    def update(self, tool: str, changes: Mapping[str, Summary | None]) -> None:
        """Takes a tool's new summaries by destination. None removes one."""
        if tool == ALL:
            self._overall.update(_without_gaps(changes))
            for name in (name for name, summary in changes.items() if summary is None):
                self._overall.pop(name, None)
            return
        before = {**self._tools.get(tool, _NOTHING), ALL: self._everywhere.get(tool)}
        after = _without_gaps({**before, **changes})
        if everywhere := after.pop(ALL, None):
            self._everywhere[tool] = everywhere
        else:
            self._everywhere.pop(tool, None)
        if after:
            self._tools[tool] = after
        else:
            self._tools.pop(tool, None)
        if (family := without_version(tool)) != tool:
            self._elect(family, tool)

    def replace(self, tools: Mapping[str, Mapping[str, Summary | None]]) -> None:
        """Takes all summaries anew. Readers see a tool's old ones until its new ones are there."""
        for tool in {ALL, *self._tools, *self._everywhere, *tools}:
            before = self._overall if tool == ALL else self._tools.get(tool, _NOTHING)
            self.update(tool, {**dict.fromkeys([ALL, *before]), **tools.get(tool, _NOTHING)})

    def _stand_in(self, tool: str) -> str:
        return self._most_run.get(tool.rpartition("/")[0]) or self._most_run.get(tool, ALL)

    def _elect(self, family: str, changed: str) -> None:
        known = self._versions.pop(family, set()) | {changed}
        if versions := {tool for tool in known if tool in self._everywhere}:
            self._versions[family] = versions
            self._most_run[family] = max(versions, key=lambda v: (self._everywhere[v].count, v))
        else:
            self._most_run.pop(family, None)


def _without_gaps(summaries: Mapping[str, Summary | None]) -> dict[str, Summary]:
    return {name: summary for name, summary in summaries.items() if summary is not None}
