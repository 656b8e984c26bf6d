"""Limits on how many destinations and tools have statistics."""

from collections import Counter
from dataclasses import dataclass, field

from glideway.server.statistics.index import ALL
from glideway.server.statistics.tables import Key

MAX_DESTINATIONS = 20_000
MAX_TOOLS_PER_DESTINATION = 10_000
MAX_PAIRS = 500_000  # of a tool and a destination


@dataclass
class Limits:
    """Counts the destinations and tools that have reported jobs, to enforce the limits."""

    destinations: set[str] = field(default_factory=set)
    tools: Counter[str] = field(default_factory=Counter)  # by destination
    pairs: int = 0

    def copy(self) -> "Limits":
        return Limits(self.destinations.copy(), self.tools.copy(), self.pairs)

    def count(self, key: Key, change: int) -> None:
        """Counts a key as added (`change` is 1) or removed (-1)."""
        destination, tool = key
        if tool == ALL:
            (self.destinations.add if change > 0 else self.destinations.discard)(destination)
        elif destination != ALL:
            self.pairs += change
            self.tools[destination] += change
            if not self.tools[destination]:
                del self.tools[destination]

    def refusal(self, key: Key) -> tuple[str, str] | None:
        """Returns None if a new key fits, or else the destination concerned and a note for it."""
        destination, tool = key
        if destination not in self.destinations and len(self.destinations) >= MAX_DESTINATIONS:
            return ALL, f"jobs at new destinations are left out: the limit is {MAX_DESTINATIONS:,}"
        if tool == ALL:
            return None
        if self.tools[destination] >= MAX_TOOLS_PER_DESTINATION:
            limit = f"{MAX_TOOLS_PER_DESTINATION:,} tools; narrow the site's `tool_pattern`"
        elif self.pairs >= MAX_PAIRS:
            limit = f"{MAX_PAIRS:,} pairs of a tool and a destination"
        else:
            return None
        return destination, f"{destination}: new tools count only in its total, past {limit}"
