"""How many destinations and tools have reported jobs, and how many may."""

from collections import Counter
from dataclasses import dataclass, field

from glideway.server.statistics.index import ALL
from glideway.server.statistics.tables import Key

MAX_DESTINATIONS = 20_000
MAX_TOOLS_PER_DESTINATION = 10_000
MAX_PAIRS = 500_000  # of a tool and a destination


@dataclass
class Limits:
    destinations: set[str] = field(default_factory=set)
    tools: Counter[str] = field(default_factory=Counter)  # by destination
    pairs: int = 0

    def copy(self) -> "Limits":
        return Limits(self.destinations.copy(), self.tools.copy(), self.pairs)

    def count(self, key: Key, change: int) -> None:
        destination, tool = key
        if tool == ALL:
            (self.destinations.add if change > 0 else self.destinations.discard)(destination)
        elif destination != ALL:
            self.pairs += change
            self.tools[destination] += change
            if not self.tools[destination]:
                del self.tools[destination]

    def refusal(self, key: Key) -> tuple[str, str] | None:
        """Why a new key has no room: the destination that it concerns, and a note."""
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
