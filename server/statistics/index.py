"""The statistics that ranking reads, held in memory."""

import re
from collections.abc import Mapping
from types import MappingProxyType

from glideway.common.messages.statistics import ImportedQueue, Summary

ALL = ""  # in place of a tool or a destination: all of them together

_NOTHING: Mapping[str, Summary] = MappingProxyType({})
_SHED_ID = re.compile(r"(.+/repos/[^/]+/[^/]+/[^/]+)/[^/]+")


def without_version(tool: str) -> str:
    """Cuts the version off a Tool Shed id, HOST/repos/OWNER/REPOSITORY/TOOL/VERSION."""
    match = _SHED_ID.fullmatch(tool)
    return match[1] if match else tool


class Statistics:
    """The summary of each tool at each destination, and the imported queues.

    The store's thread writes while the event loop reads, so a mapping that was returned is never
    changed. A version of a tool that never ran gets the figures of the most widely run.
    """

    def __init__(self) -> None:
        self.queues: Mapping[str, ImportedQueue] = {}
        self._tools: dict[str, Mapping[str, Summary]] = {}  # by tool, then by destination
        self._overall: dict[
            str, Summary
        ] = {}  # by destination; changed in place, so never returned
        self._versions: dict[str, set[str]] = {}
        self._most_run: dict[str, str] = {}

    def summaries(self, tool: str) -> Mapping[str, Summary]:
        """Returns a tool's summary at each destination where it has run."""
        return self._tools.get(tool) or self._tools.get(self._most_run_version(tool), _NOTHING)

    def overall(self, destination: str) -> Summary | None:
        """Returns the summary of all tools at a destination."""
        return self._overall.get(destination)

    def destinations(self) -> set[str]:
        return {*self._overall.copy(), *self.queues} - {ALL}

    def imported_queue(self, destination: str) -> ImportedQueue | None:
        return self.queues.get(destination)

    def update(self, tool: str, changes: Mapping[str, Summary | None]) -> None:
        """Sets a tool's summaries at some destinations. None removes a summary."""
        if tool == ALL:
            self._overall.update(_without_none(changes))
            for name in (name for name, summary in changes.items() if summary is None):
                self._overall.pop(name, None)
            return
        after = _without_none({**self._tools.get(tool, _NOTHING), **changes})
        after.pop(ALL, None)  # the first release stored a total over all destinations
        if after:
            self._tools[tool] = after
        else:
            self._tools.pop(tool, None)
        if (family := without_version(tool)) != tool:
            self._update_most_run(family, tool)

    def replace(self, tools: Mapping[str, Mapping[str, Summary | None]]) -> None:
        """Replaces all summaries, tool by tool, so that readers never find a tool missing."""
        for tool in {ALL, *self._tools, *tools}:
            before = self._overall if tool == ALL else self._tools.get(tool, _NOTHING)
            self.update(tool, {**dict.fromkeys([ALL, *before]), **tools.get(tool, _NOTHING)})

    def _most_run_version(self, tool: str) -> str:
        return self._most_run.get(tool.rpartition("/")[0]) or self._most_run.get(tool, ALL)

    def _use_of(self, version: str) -> tuple[int, int, str]:
        """Destinations count before jobs, so that one site's jobs cannot decide for all."""
        summaries = self._tools[version].values()
        return len(summaries), sum(each.count for each in summaries), version

    def _update_most_run(self, family: str, changed: str) -> None:
        known = self._versions.pop(family, set()) | {changed}
        if versions := {tool for tool in known if tool in self._tools}:
            self._versions[family] = versions
            self._most_run[family] = max(versions, key=self._use_of)
        else:
            self._most_run.pop(family, None)


def _without_none(summaries: Mapping[str, Summary | None]) -> dict[str, Summary]:
    return {name: summary for name, summary in summaries.items() if summary is not None}
