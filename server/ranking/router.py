"""Answers `rank` from memory: looks up each candidate, and leaves the order to ordering.py."""

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence

from glideway.common.allocation.wording import describe_downtime
from glideway.common.config.units import format_duration
from glideway.common.messages.glideins import Downtime
from glideway.common.messages.names import PYGLIDEIN_SITE
from glideway.common.messages.ranking import Excluded, JobQuery, RankCall, Ranking
from glideway.common.messages.report import CLOCK_TOLERANCE, Report
from glideway.common.messages.statistics import Summary
from glideway.server.prediction.account_features import Sent
from glideway.server.prediction.by_site import Place, Predictors
from glideway.server.ranking import candidates, fit, transfer
from glideway.server.ranking.candidates import JobRequest
from glideway.server.ranking.ordering import UNKNOWN_RUN, UNKNOWN_WAIT, Load, Option, order
from glideway.server.ranking.usual_runs import UsualRuns
from glideway.server.settings import Destination, Location, ServerSettings
from glideway.server.sites.registry import Sites
from glideway.server.sites.state import state_of
from glideway.server.statistics.index import Statistics
from glideway.server.statistics.rules import place_of
from glideway.server.storage.store import SiteRecord

_UNMAPPED = Destination()
_UNREPORTED_LOAD_SECONDS = 60  # how long a routed job counts at a destination without a client
_MAX_PLACES = 50_000


class _Loads:
    """The jobs that were routed to each site or partition, kept until a report can show them."""

    def __init__(self) -> None:
        self._by_place: dict[Place, tuple[float, Load]] = {}  # each with the time of its first job

    def since(self, place: Place, reported: float) -> Load | None:
        began, load = self._by_place.get(place, (0, None))
        return load if reported <= began <= time.time() + CLOCK_TOLERANCE else None

    def begin(self, place: Place, now: float) -> Load:
        if len(self._by_place) >= _MAX_PLACES:
            self._by_place.clear()
        self._by_place[place] = now, Load()
        return self._by_place[place][1]


class Router:
    """Ranks destinations for a job, and remembers where it has sent jobs."""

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
        self._loads = _Loads()
        self._usual_runs = UsualRuns(settings.destinations)

    def answer(
        self,
        call: RankCall,
        stores: Mapping[str, Location] | None = None,
        locations: Mapping[str, Location] | None = None,
    ) -> Ranking:
        """Returns the ranking. Unless it is a dry run, counts the job at the first destination.

        `stores` and `locations` take precedence over the places in the settings. If `locations` is
        given, candidates that the server does not know are ranked instead of excluded.
        """
        request, settings = self._request(call.job), self._settings
        datasets = call.job.datasets or []
        listed = datasets.values() if isinstance(datasets, dict) else datasets
        data = transfer.sources(listed, {**settings.object_stores, **(stores or {})})
        options, excluded, expected = [], [], functools.cache(self._sites.expected)
        for name in dict.fromkeys(self._all() if call.candidates is None else call.candidates):
            found = self._look_up(name, request, expected, rank_unknown=locations is not None)
            if isinstance(found, Excluded):
                excluded.append(found)
                continue
            if data:
                at = transfer.point(locations.get(name) if locations else None)
                if at := at or transfer.point(settings.destinations.get(name)):
                    found.transfer = transfer.seconds(data, at, settings.transfer_rate)
            options.append(found)
        ranked = order(options, request.size, request.run)
        if ranked and not call.dry_run:
            place, reported = self._load_key(ranked[0].site, request.now)
            load = self._loads.since(place, reported) or self._loads.begin(place, request.now)
            load.add(request.size, ranked[0].run.p50)
        return Ranking(ranked, excluded)

    def caveats(self, name: str, job: JobQuery) -> list[str]:
        """Says of a ranked destination what it is short of now, and what could not be checked."""
        site, partition = place_of(name, self._settings.destinations)
        if not (record := self._sites.get(site)):
            return ["Fit not checked: no client reports its nodes or its limits"]
        request, partition = self._request(job), partition or ""
        unknown = fit.unchecked(record.latest, partition, request)
        if record.last_sizes:
            earlier = fit.unchecked(record.last_sizes, partition, request)
            unknown = [each for each in unknown if each in earlier]
        if self._settings.destinations.get(name, _UNMAPPED).max_walltime:
            unknown = [each for each in unknown if each != "walltime"]
        short = fit.short_now(record.latest, partition, request)
        lists = {"Short of": short, "Fit not checked for": unknown}
        return [f"{words} {', '.join(found)}" for words, found in lists.items() if found]

    def _request(self, job: JobQuery) -> JobRequest:
        cpus, memory, gpus = (math.ceil(each or 0) for each in (job.cpus, job.memory_mb, job.gpus))
        tool, walltime = job.tool_id, job.walltime or 0
        times = self._statistics.summaries(tool) if tool else {}
        run = self._usual_runs.of(tool, times, self._sites.disowned) if tool else None
        return JobRequest(
            time.time(),
            (max(1, cpus), memory, gpus),
            walltime,
            run or ((walltime / 2, walltime) if walltime else UNKNOWN_RUN),
            times,
        )

    def _all(self) -> list[str]:
        """Returns the candidates for a call that names none."""
        destinations = self._settings.destinations
        mapped = {each.site for each in destinations.values()}
        known = self._sites.keys() | self._statistics.destinations()
        own = (name for name in known - mapped if not name.startswith(PYGLIDEIN_SITE))
        return sorted({*destinations, *own})

    def _look_up(
        self, name: str, request: JobRequest, expected: Callable[[], set[str]], rank_unknown: bool
    ) -> Option | Excluded:
        destination = self._settings.destinations.get(name, _UNMAPPED)
        site, partition = place_of(name, self._settings.destinations)
        if (limit := destination.max_walltime) and request.walltime > limit:
            return Excluded(name, f"it allows jobs of {format_duration(limit)} at most")
        if site in self._sites.disowned:
            return Excluded(name, f"the token of the site {site} was revoked")
        if record := self._sites.get(site):
            found = self._reported(name, partition or "", record, request)
        elif destination.site or site in expected():
            return Excluded(name, f"offline: the site {site} has never reported")
        else:
            configured = destination is not _UNMAPPED
            found = self._unreported(name, request, rank_unknown or configured)
        if isinstance(found, Excluded):
            return found
        for plan in self._downtimes.get(site, ()):
            start = request.now + (found.wait[0] if found.wait else 0)
            finish = start + request.longest_run
            if plan.start < finish and (plan.end is None or plan.end > request.now):
                return Excluded(name, describe_downtime(plan))
        found.tool_times = request.tool_times.get(name)
        found.load = self._loads.since(*self._load_key(name, request.now))
        return found

    def _reported(
        self, name: str, partition: str, record: SiteRecord, request: JobRequest
    ) -> Option | Excluded:
        report = record.latest
        state, silence = state_of(report, request.now)
        if state == "offline":
            return Excluded(name, f"offline: {silence}")
        if cause := fit.why_impossible(report, partition, request):
            return Excluded(name, cause)
        if (last := record.last_sizes) and (cause := fit.why_impossible(last, partition, request)):
            return Excluded(name, f"as last seen, {cause}")
        if not (section := fit.section_of(report, partition)):
            if report.total:
                return Excluded(name, f"the site reports no partition {partition}")
            return Option(name, "its queue is unreadable", unreliable=True)
        option = candidates.from_section(name, section)
        if section.jobs:
            self._predict(option, (record.name, partition), request)
        if not option.wait:
            past = self._past(name, request)
            option.wait = candidates.wait_without_queue(option, section, past, request)
        _delay_for_outages(option, report, partition, request)
        if state == "stale":
            option.unreliable, option.reason = True, f"{silence}; last seen with {option.reason}"
        return option

    def _predict(self, option: Option, place: Place, request: JobRequest) -> None:
        cpus, _, gpus = request.size
        question = place, cpus, gpus, request.walltime, request.now
        option.wait = self._predictors.predict(*question)
        if place in self._predictors.accounts and (
            load := self._loads.since(*self._load_key(option.name, request.now))
        ):
            sent = Sent(load.jobs, int(load.amounts[0]))
            option.wait_behind_load = self._predictors.predict(*question, sent)

    def _unreported(self, name: str, request: JobRequest, rank_unknown: bool) -> Option | Excluded:
        past, queue = self._past(name, request), self._statistics.imported_queue(name)
        if not (past or queue or rank_unknown):
            return Excluded(name, "no site or destination has this name", unknown=True)
        overall = self._statistics.overall(name)
        return candidates.from_statistics(name, past, overall, queue, request.now)

    def _past(self, name: str, request: JobRequest) -> Summary | None:
        """Returns the destination's past times for the job's tool, or else for all tools."""
        return request.tool_times.get(name) or self._statistics.overall(name)

    def _load_key(self, name: str, now: float) -> tuple[Place, float]:
        """Returns the place at which a destination's routed jobs are counted, and a time.

        Jobs that were routed after that time are in no report yet.
        """
        site, partition = place_of(name, self._settings.destinations)
        partition = partition or ""
        if not (record := self._sites.get(site)):
            return (site, partition), now - _UNREPORTED_LOAD_SECONDS
        report = record.latest
        section = report.partitions.get(partition)
        if section and report.total and section.capacity == report.total.capacity:
            partition = ""  # the partition has all of the site's nodes, so count for the site
        return (site, partition), report.time


def _delay_for_outages(option: Option, report: Report, partition: str, request: JobRequest) -> None:
    """Moves the option's wait past the maintenance that the job would run into, if any."""
    if not any(group.outages for terms in report.terms.values() for group in terms.nodes):
        return
    usual = option.wait or UNKNOWN_WAIT
    p50, p95 = (fit.wait_past_outages(report, partition, request, wait) for wait in usual)
    if (p50, p95) != usual:
        option.wait = p50, p95
    if p50 > usual[0]:
        option.reason += "; it must wait for a maintenance or a reservation to end"
