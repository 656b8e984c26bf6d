"""The kinds that have changed sites within one client, and what they left at the old site."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import NamedTuple

from glideway.client.glidein_settings import GlideinSettings
from glideway.client.glideins.ledger import Ledger
from glideway.client.glideins.tracking import UNKNOWN_KIND
from glideway.common.allocation.tags import digest, kind_digest_of
from glideway.common.messages.glideins import Shape


class Batch(NamedTuple):
    """Glideins of one site that are alike."""

    kind: str
    gateway: str
    shape: Shape
    total: int
    idle: int


class MovedKinds:
    """Tells which kinds the glideins and charges at another site belong to. It never changes.

    `homes` holds each kind's site, and `ledgers` what each site had saved at the start.
    """

    def __init__(
        self, settings: GlideinSettings, homes: Mapping[str, str], ledgers: Mapping[str, Ledger]
    ) -> None:
        self._settings, self._homes = settings, homes
        self._kind_of = {digest(kind): kind for kind in homes}
        self._charged_elsewhere: dict[str | None, dict[str, float]] = defaultdict(dict)
        for site, saved in ledgers.items():
            for kind in (kind for kind in _kinds_with_past(saved) if not self.is_at(kind, site)):
                last = self._charged_elsewhere[homes.get(kind)]
                last[kind] = max(last.get(kind, 0), saved.budgets.last_submitted.get(kind, 0))

    def is_at(self, kind: str, site: str) -> bool:
        return self._homes.get(kind) == site

    def charged_elsewhere(self, site: str) -> Mapping[str, float]:
        """The site's kinds that have spent at another site, and when they last submitted there."""
        return self._charged_elsewhere.get(site, {})

    def kind(self, tag: str, known: str = UNKNOWN_KIND) -> str:
        """A glidein's kind. The tag tells one that the glidein's site does not know."""
        return self._kind_of.get(kind_digest_of(tag), known) if known == UNKNOWN_KIND else known

    def left_behind(self, site: str, batches: Iterable[Batch]) -> list[Batch]:
        """Those whose kind is not the site's. They are merged, since every site looks at each."""
        merged: dict[tuple[str, str, Shape], tuple[int, int]] = {}
        for kind, gateway, shape, total, idle in batches:
            if not self.is_at(kind, site) and (gateway or kind in self._homes):
                before = merged.get((kind, gateway, shape), (0, 0))
                merged[kind, gateway, shape] = before[0] + total, before[1] + idle
        return [Batch(*alike, *counts) for alike, counts in merged.items()]

    def heirs(self, site: str, batches: list[Batch]) -> list[tuple[list[str], Batch]]:
        """The batches that count against some of the site's kinds, each with those kinds."""
        kinds = [kind for kind, home in self._homes.items() if home == site] if batches else []
        heirs = (([kind for kind in kinds if self._inherits(kind, b)], b) for b in batches)
        return [pair for pair in heirs if pair[0]]

    def _inherits(self, kind: str, batch: Batch) -> bool:
        """Whether a kind is the batch's own or, if that was renamed, has the same gateway."""
        if batch.kind in self._homes:
            return batch.kind == kind
        return batch.gateway == self._settings.partitions[kind].gateway


def _kinds_with_past(ledger: Ledger) -> set[str]:
    """The kinds of which a ledger has glideins, charges, or hours that an admin has entered."""
    state = ledger.budgets
    kinds = {*ledger.charges, *state.earlier, *(entry.kind for entry in ledger.entries.values())}
    for each in state.corrections:
        kinds.update([each.kind] if each.kind else chain(*state.kind_lists))
    return kinds
