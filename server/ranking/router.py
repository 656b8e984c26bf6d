"""Answers `rank` from memory: looks each candidate up, and leaves the order to rule.py."""

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence

from glideway.common.allocation.wording import describe_downtime
from glideway.common.config.units import format_duration
from glideway.common.messages.glideins import Downtime
from glideway.common.messages.names import PYGLIDEIN_SITE
from glideway.common.messages.ranking import Excluded, JobQuery, RankCall, Ranking
from glideway.common.messages.statistics import Summary
from glideway.server.ranking import facts, transfer
from glideway.server.ranking.facts import JobRequest
from glideway.server.ranking.loads import Loads
from glideway.server.ranking.predictors import Place, Predictors
from glideway.server.ranking.rule import UNKNOWN_RUN, Option, order
from glideway.server.settings import Destination, Location, ServerSettings
from glideway.server.sites.registry import Sites
from glideway.server.sites.state import state_of
from glideway.server.statistics.index import Statistics
from glideway.server.statistics.rules import place_of
from glideway.server.storage.store import SiteRecord

_UNMAPPED = Destination()
_UNREPORTED_LOAD_SECONDS = 60  # where no report will ever show what we sent


class Router:
    def __init__(
        self,
        settings: ServerSettings,
        sites: Sites,
        downtimes: Mapping[str, Sequence[Downtime]],
        statistics: Statistics,
        predictors: Predictors,
    ) -> None:
        self._settings, self._sites, self._downtimes = settings, sites, downtimes
        self._statistics, self._predictors = statistics, predictors
        self._loads = Loads()

    def answer(
        self,
        call: RankCall,
        stores: Mapping[str, Location] | None = None,
        locations: Mapping[str, Location] | None = None,
    ) -> Ranking:
        """A caller that gives `locations` vouches for those candidates, so they are ranked even
        if we know nothing else of them."""
        question, settings = self._question(call.job), self._settings
        datasets = call.job.datasets or []
        listed = datasets.values() if isinstance(datasets, dict) else datasets
        data = transfer.sources(listed, {**settings.object_stores, **(stores or {})})
        options, excluded, expected = [], [], functools.cache(self._sites.expected)
        for name in dict.fromkeys(self._all() if call.candidates is None else call.candidates):
            found = self._look_up(name, question, expected, vouched=locations is not None)
            if isinstance(found, Excluded):
                excluded.append(found)
                continue
            if data:
                at = transfer.point(locations.get(name) if locations else None)
                if at := at or transfer.point(settings.destinations.get(name)):
                    found.transfer = transfer.seconds(data, at, settings.transfer_rate)
            options.append(found)
        ranked = order(options, question.size, question.run)
        if ranked and not call.dry_run:
            place, reported = self._load_key(ranked[0].site, question.now)
            load = self._loads.since(place, reported) or self._loads.begin(place, question.now)
            load.add(question.size, ranked[0].run.p50)
        return Ranking(ranked, excluded)

    def _question(self, job: JobQuery) -> JobRequest:
        cpus, memory, gpus = (math.ceil(each or 0) for each in (job.cpus, job.memory_mb, job.gpus))
        tool, walltime = job.tool_id, job.walltime or 0
        run = self._statistics.typical_run(tool) if tool else None
        return JobRequest(
            time.time(),
            (max(1, cpus), memory, gpus),
            walltime,
            run or ((walltime / 2, walltime) if walltime else UNKNOWN_RUN),
            self._statistics.summaries(tool) if tool else {},
        )

    def _all(self) -> list[str]:
        destinations = self._settings.destinations
        mapped = {each.site for each in destinations.values()}
        known = self._sites.keys() | self._statistics.destinations()
        own = (name for name in known - mapped if not name.startswith(PYGLIDEIN_SITE))
        return sorted({*destinations, *own})

    def _look_up(
        self, name: str, question: JobRequest, expected: Callable[[], set[str]], vouched: bool
    ) -> Option | Excluded:
        destination = self._settings.destinations.get(name, _UNMAPPED)
        site, partition = place_of(name, self._settings.destinations)
        if (limit := destination.max_walltime) and question.walltime > limit:
            return Excluded(name, f"it allows jobs of {format_duration(limit)} at most")
        if record := self._sites.get(site):
            found = self._reported(name, partition or "", record, question)
        elif destination.site or site in expected():
            return Excluded(name, f"offline: the site {site} has never reported")
        else:
            found = self._unreported(name, question, vouched or destination is not _UNMAPPED)
        if isinstance(found, Excluded):
            return found
        for plan in self._downtimes.get(site, ()):
            start = question.now + (found.wait[0] if found.wait else 0)
            finish = start + (question.walltime or question.run[1])
            if plan.start < finish and (plan.end is None or plan.end > question.now):
                return Excluded(name, describe_downtime(plan))
        found.history = question.histories.get(name)
        found.load = self._loads.since(*self._load_key(name, question.now))
        return found

    def _reported(
        self, name: str, partition: str, record: SiteRecord, question: JobRequest
    ) -> Option | Excluded:
        report = record.latest
        state, cause = state_of(report, question.now)
        if state == "offline":
            return Excluded(name, f"offline: {cause}")
        section = report.partitions.get(partition) if partition else report.total
        if not section:
            if report.total:
                return Excluded(name, f"the site reports no partition {partition}")
            return Option(name, "its queue is unreadable", doubtful=True)
        if obstacle := facts.obstacle(section, question):
            return Excluded(name, obstacle)
        option = facts.from_section(name, section)
        if section.jobs and (predictor := self._predictors.by_place.get((record.name, partition))):
            cpus, _, gpus = question.size
            option.wait = predictor.predict(cpus, gpus, question.walltime, question.now)
        if not option.wait:
            past = self._past(name, question)
            option.wait = facts.wait_without_queue(option, section, past, question)
        if state == "stale":
            option.doubtful, option.situation = True, f"{cause}; last seen with {option.situation}"
        return option

    def _unreported(self, name: str, question: JobRequest, vouched: bool) -> Option | Excluded:
        past, queue = self._past(name, question), self._statistics.imported_queue(name)
        if not (past or queue or vouched):
            return Excluded(name, "no site or destination has this name", unknown=True)
        overall = self._statistics.overall(name)
        return facts.from_statistics(name, past, overall, queue, question.now)

    def _past(self, name: str, question: JobRequest) -> Summary | None:
        return question.histories.get(name) or self._statistics.overall(name)

    def _load_key(self, name: str, now: float) -> tuple[Place, float]:
        """Where a destination's jobs are counted, and since when no report shows them."""
        site, partition = place_of(name, self._settings.destinations)
        partition = partition or ""
        if not (record := self._sites.get(site)):
            return (site, partition), now - _UNREPORTED_LOAD_SECONDS
        report = record.latest
        section = report.partitions.get(partition)
        if section and report.total and section.capacity == report.total.capacity:
            partition = ""  # it has all of the site's nodes
        return (site, partition), report.time
