"""What the server has learnt of each kind's real workers, and when it is time to look again."""

from collections.abc import Iterable, Set

import msgspec
from msgspec import Struct

from glideway.common.allocation.tags import prefix_of, tag_prefix
from glideway.common.htcondor.expressions import Ad
from glideway.common.messages.glideins import MAX_KINDS, Failure, Offer, Supply
from glideway.server.sources.pool.messages import GPU_ATTRIBUTES, Sample

ASK_AGAIN = 3600  # seconds after a kind's last glidein, if none of its workers has been seen
RECHECK = 4 * 3600  # the same, once some have been seen
MAX_VARIANTS = 6  # of a kind's workers with GPUs, and of those without
OUTDATED_AFTER = 1800  # a variant goes once only others have been seen for this long
UNSEEN_AFTER = 600  # a start script's worker that has not shown by then never will
_SAVE_EVERY = 600
_TRAITS = {"start", "arch", "opsysandver", *GPU_ATTRIBUTES}


class Variant(Struct):
    """The latest sample of the workers that look alike to the pool's jobs."""

    worker: str
    seen_at: float
    has_gpus: bool
    ad: Ad


class SeenKind(Struct):
    """What is known of one kind's workers under one profile. It is stored in this form."""

    profile: str
    variants: list[Variant] = []
    first_ran_at: float | None = None
    ran_at: float = 0  # when a glidein was last known to run
    gpus_ran_at: float = 0  # the same for a glidein with GPUs

    def is_learnt(self, gpus: bool) -> bool:
        """Whether a worker has been seen. With `gpus`, only one that has GPUs counts."""
        return any(variant.has_gpus or not gpus for variant in self.variants)

    def is_probe_due(self, gpus: bool, now: float) -> bool:
        since = now - (self.gpus_ran_at if gpus else self.ran_at)
        return abs(since) >= self._probe_interval(gpus)

    def next_probe(self, gpus: bool) -> float:
        """The time at which a probe is next due."""
        return (self.gpus_ran_at if gpus else self.ran_at) + self._probe_interval(gpus)

    def _probe_interval(self, gpus: bool) -> float:
        return RECHECK if self.is_learnt(gpus) else ASK_AGAIN

    def stays_unseen(self, now: float) -> bool:
        """Whether its glideins run without their workers showing in the pool as ours."""
        return not self.variants and now - (self.first_ran_at or now) > UNSEEN_AFTER

    def note_running(self, gpus: bool, now: float) -> None:
        self.first_ran_at, self.ran_at = self.first_ran_at or now, now
        if gpus:
            self.gpus_ran_at = now

    def add(self, sample: Sample, asked: Set[str], now: float) -> bool:
        """Takes in a sample, and returns whether that changed the variants for any job."""
        before = [_traits(each.ad, asked) for each in self.variants]
        traits = _traits(sample.ad, asked)
        others = [each for each in self.variants if each.has_gpus != sample.has_gpus]
        kept = [
            each
            for each, own in zip(self.variants, before, strict=True)
            if each.has_gpus == sample.has_gpus
            and each.worker != sample.worker
            and own != traits
            and now - each.seen_at < OUTDATED_AFTER
        ]
        new = Variant(sample.worker, now, sample.has_gpus, sample.ad)
        self.variants = [*others, *kept[1 - MAX_VARIANTS :], new]
        self.note_running(sample.has_gpus, now)
        return traits not in before or len(self.variants) != len(before)


def _traits(ad: Ad, asked: Set[str]) -> Ad:
    """What sets a worker apart: what jobs ask for now, and what they are likely to ask for."""
    return {name: ad[name] for name in ad if name in asked or name in _TRAITS or name[:3] == "has"}


def profile_id(offer: Offer) -> str:
    return offer.worker.id if offer.worker else ""


class SeenWorkers:
    """Every kind's SeenKind. A kind starts anew when its settings change."""

    def __init__(self, stored: dict[str, bytes]) -> None:
        decode = msgspec.json.Decoder(dict[str, SeenKind]).decode
        self._sites = {site: decode(kinds) for site, kinds in stored.items()}
        self._saved_at: dict[str, float] = {}
        self._unsaved: set[str] = set()

    def of(self, site: str, offer: Offer) -> SeenKind:
        """What is known of an offered kind. It is empty if the kind's settings are new."""
        seen = self._sites.get(site, {}).get(offer.kind)
        return seen if seen and seen.profile == profile_id(offer) else SeenKind(profile_id(offer))

    def note_supply(self, site: str, supply: Supply, now: float) -> None:
        """Notes the kinds that have glideins starting."""
        offers = {offer.kind: offer for offer in supply.offers}
        for cohort in supply.cohorts:
            if cohort.starting and cohort.kind in offers:
                self._to_change(site, offers[cohort.kind], now).note_running(
                    cohort.shape.gpus > 0, now
                )

    def note_failures(self, site: str, failures: Iterable[Failure], now: float) -> None:
        """Lets a kind be probed again if its glidein failed before it showed anything.

        The site's back-off then paces the probes, and ends when its admin has fixed the cause.
        A kind that is already taken on trust stays so, since a busy site has failures all the time.
        """
        for failure in failures:
            if (seen := self._sites.get(site, {}).get(failure.kind)) and not seen.variants:
                seen.ran_at = seen.gpus_ran_at = 0
                if not seen.stays_unseen(now):
                    seen.first_ran_at = None

    def learn(
        self,
        samples: list[Sample],
        offers: Iterable[tuple[str, Offer]],
        asked: Set[str],
        now: float,
    ) -> None:
        """Takes in the samples of workers that run under their kind's present settings."""
        by_prefix = {tag_prefix(site, offer.kind): (site, offer) for site, offer in offers}
        for sample in samples:
            if not (found := by_prefix.get(prefix_of(sample.tag))):
                continue
            site, offer = found
            may_lack_profile = offer.worker and offer.worker.start_script and not sample.profile
            is_current = sample.profile == profile_id(offer) or may_lack_profile
            if is_current and self._to_change(site, offer, now).add(sample, asked, now):
                self._unsaved.add(site)

    def forget(self, site: str) -> None:
        self._sites.pop(site, None)
        self._saved_at.pop(site, None)
        self._unsaved.discard(site)

    def take_unsaved(self, now: float) -> dict[str, bytes]:
        """The sites that are due to be stored, each in its stored form."""
        sites, self._unsaved = self._unsaved, set()
        self._saved_at |= dict.fromkeys(sites, now)
        return {site: msgspec.json.encode(self._sites[site]) for site in sites}

    def _to_change(self, site: str, offer: Offer, now: float) -> SeenKind:
        kinds, seen = self._sites.setdefault(site, {}), self.of(site, offer)
        if offer.kind not in kinds and len(kinds) >= MAX_KINDS:
            del kinds[min(kinds, key=lambda name: kinds[name].ran_at)]
        kinds[offer.kind] = seen
        if now - min(seen.ran_at, self._saved_at.get(site, 0)) > _SAVE_EVERY:
            self._unsaved.add(site)
        return seen
