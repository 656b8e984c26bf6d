"""The checks of `glideway doctor` for a site. They change nothing."""

import asyncio
import time
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from glideway.client import bug_report, schedulers
from glideway.client.delivery.amqp import broker_of
from glideway.client.delivery.rpc_client import RpcClient
from glideway.client.delivery.transports import Endpoint
from glideway.client.glidein_settings import GlideinSettings
from glideway.client.glideins import ledger, problems, stop
from glideway.client.glideins.budgets import copies
from glideway.client.glideins.budgets.enforcer import BudgetEnforcer
from glideway.client.glideins.budgets.spending import budgets_of
from glideway.client.glideins.gateways import bearer_token
from glideway.client.glideins.hooks import calling
from glideway.client.glideins.limits.fitting import Fit, fit_all, smallest_glidein
from glideway.client.glideins.limits.holdings import Holdings
from glideway.client.glideins.s3 import LogStore
from glideway.client.glideins.stop import own_tags_test
from glideway.client.glideins.submissions import new_launch
from glideway.client.glideins.supply import describe_workers
from glideway.client.glideins.worker import pool_token
from glideway.client.jobwatch import drop
from glideway.client.monitoring.job_events import OVERLAP
from glideway.client.monitoring.metrics import summarize
from glideway.client.plugins import SCHEDULERS
from glideway.client.reader import Reader
from glideway.client.schedulers.base import Scheduler
from glideway.client.settings import ClientSettings
from glideway.client.sites.queue import SharedQueue
from glideway.client.sites.split import Sites, split
from glideway.client.snapshot import Snapshot
from glideway.common.allocation.demand_file import read_needs
from glideway.common.allocation.wording import describe_shape
from glideway.common.amqp import check_queue
from glideway.common.checks import Advice, Finding, check_folder, check_private, examine
from glideway.common.config.loader import read_secret
from glideway.common.config.units import format_duration
from glideway.common.errors import ConfigError, GlidewayError, RejectedError, SchedulerError
from glideway.common.messages.problems import Code
from glideway.common.messages.report import CLOCK_TOLERANCE, Report
from glideway.common.text import some_of

_LEAVING = "it is no longer in the settings, but has yet to leave; keep its token until then"


def findings(
    settings: ClientSettings, save: Path | None = None, only: str | None = None
) -> Iterator[Finding]:
    """Runs each check that applies to the client's sites, or to `only` one of them.

    With `save`, it also writes a bug report there.
    """
    sites = split(settings)
    yield examine("site", lambda: _site(sites))
    yield examine("state folder", lambda: check_folder(settings.state_dir))
    if problem := schedulers.glidein_problem(settings):
        yield Finding("glideins", "failed", problem)
        sites = split(replace(settings, glideins=None))  # the rest can still be checked
    queue = SharedQueue(sites)
    snapshot = yield from _reading(queue.reader, save)
    if only in (site.site for site in sites.former):
        yield Finding(f"{only}: site", "ok", "it is no longer in the settings, and has left")
        return
    if not sites.gateways:
        yield from _of_site(queue.reader.scheduler, snapshot)
        return
    chosen = [site for site in sites.named(only) if site not in sites.former]
    slices = queue.slices(snapshot, map(ClientSettings.required_site, chosen)) if snapshot else {}

    def check(reader: Reader) -> list[Finding]:
        if (name := reader.settings.required_site()) in sites.leaving:
            return [Finding("site", "ok", _LEAVING), *_of_site(reader.scheduler, None)]
        has_kinds = sites.has_kinds(reader.settings)
        return list(_of_site(reader.scheduler, slices.get(name) if has_kinds else None))

    for name, found in queue.for_each(chosen, check).items():
        if isinstance(found, GlidewayError):
            yield Finding(name, "failed", str(found))
        else:
            yield from (Finding(f"{name}: {f.check}", f.result, f.detail) for f in found)


def _of_site(scheduler: Scheduler, snapshot: Snapshot | None) -> Iterator[Finding]:
    """The checks that each of a client's sites needs for itself."""
    settings = scheduler.settings
    if snapshot and settings.glideins and settings.site:
        for name, fit in fit_all(scheduler, snapshot).items():
            yield examine(f"kind {name}", partial(_kind, scheduler, name, fit))
    if token_file := settings.token_file:
        yield examine("token", lambda: read_secret(token_file) and check_private(token_file))
    if settings.pulsar_config:
        yield examine("broker", lambda: check_queue(broker_of(settings), settings.network_timeout))
    elif settings.transport != "none":
        yield from (_server_finding(settings, url) for url in settings.servers)
    if drop_dir := settings.jobwatch_dir:
        yield examine("job monitoring", lambda: drop.check(drop_dir))
    if glideins := settings.glideins:
        yield examine("glideins", lambda: _glideins(settings, glideins))
        if budgets_of(glideins) and settings.site:
            yield examine("budget", lambda: _budgets(settings))


def _site(sites: Sites) -> str:
    settings = sites.client
    if sites.gateways:
        return some_of([site.required_site() for site in sites.all])
    if settings.site is None:
        raise Advice('the client will need a name; give --site NAME, or set site = "NAME"')
    return settings.site


def _reading(reader: Reader, save: Path | None) -> Generator[Finding, None, Snapshot | None]:
    """Reads the queue once, and tells which commands ran and what the adapter made of them."""
    settings = reader.settings
    reader.runner.transcript = []
    report, snapshot = reader.read(time.time() - OVERLAP)
    for step in bug_report.steps(reader.runner.transcript):
        outcome = step.problem or f"{step.lines} lines in {step.seconds} s"
        yield Finding("ran", "warning" if step.problem else "ok", f"{step.command}: {outcome}")
    if snapshot:
        report.total, _ = summarize(snapshot, settings.site, ours=own_tags_test(settings))
        yield Finding("understood", "ok", "; ".join(bug_report.understood(snapshot)) or "nothing")
    yield examine("scheduler", lambda: _scheduler(report))
    adapter = examine("scheduler settings", lambda: _adapter(reader.scheduler))
    if adapter.detail or adapter.result != "ok":
        yield adapter
    if save:
        yield examine("bug report", lambda: _save(bug_report.bug_report(reader, snapshot), save))
    return snapshot


def _adapter(scheduler: Scheduler) -> str:
    with calling("doctor_check", GlidewayError):
        return scheduler.doctor_check() or ""


def _kind(scheduler: Scheduler, name: str, fit: Fit) -> str:
    """Checks a kind against its partition, and asks the scheduler about its smallest glidein."""
    if fit.problem and not fit.offered:
        planned = fit.problem.code == Code.MAINTENANCE
        raise (Advice if planned else ConfigError)(fit.problem.message)
    assert scheduler.settings.glideins
    token = fit.kind.gateway_token_file
    of_token = bearer_token.find_problem(name, token, time.time()) if token else None
    if of_token and of_token.code == Code.GATEWAY_TOKEN:
        raise ConfigError(of_token.message)
    smallest, largest = smallest_glidein(fit.kind), fit.kind.sizing.largest
    size = describe_shape(smallest, whole=True)
    launch = new_launch(scheduler, name, fit.kind, smallest, 1)
    try:
        with calling("test_submit"):
            answer = scheduler.test_submit(launch)
    except RejectedError as error:
        if fit.kind.gateway:
            fix = "check `gateway` and the token, or ask the gateway's admin"
            raise ConfigError(f"{error}; {fix}") from None
        fix = "change the kind's settings, or ask the cluster's admin"
        raise ConfigError(f"the scheduler would refuse {size}: {error}; {fix}") from None
    except SchedulerError as error:
        if fit.kind.gateway:
            raise ConfigError(f"{error}; check `gateway` and the firewall") from None
        raise Advice(f"the scheduler did not say whether it accepts {size}: {error}") from None
    summary = f"{size}: {answer or 'no known limit is in the way; the scheduler cannot be asked'}"
    _check_caps(scheduler.settings.glideins, name, fit)
    if warning := fit.problem or of_token:
        raise Advice(f"{warning.message}; {summary}")
    if token:
        check_private(token)
    if fit.kind != scheduler.settings.glideins.partitions[name]:
        summary += f"; the partition narrows the kind, whose largest is {describe_shape(largest)}"
    return summary


def _check_caps(glideins: GlideinSettings, name: str, fit: Fit) -> None:
    """Warns of a cap that leaves no room for even one glidein. A cap of 0 is meant that way."""
    held = Holdings(ledger.Ledger(), {name: fit}).expected(name, smallest_glidein(fit.kind))
    for setting, cap, amount, unit in (
        ("max_total_cpus", glideins.max_total_cpus, held.cpus, "CPUs"),
        ("max_total_gpus", glideins.max_total_gpus, held.gpus, "GPUs"),
    ):
        if cap and amount > cap:
            raise Advice(
                f"one glidein may hold {amount} {unit} here, and `{setting}` is {cap}, so none is "
                "submitted; raise that cap, or change the kind's size or `queue`"
            )


def _save(text: str, file: Path) -> str:
    try:
        file.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(
            f"cannot write {file}: {error.strerror}; give --save another path"
        ) from None
    return f"saved in {file}; read it before you share it"


def _scheduler(report: Report) -> str:
    if report.error:
        raise SchedulerError(f"{report.scheduler}: {report.error}")
    jobs = report.total and report.total.jobs
    seen = f"{jobs.running} running, {jobs.idle} idle" if jobs else "only our own jobs are reported"
    summary = f"{report.scheduler}, read in {report.read_seconds:.1f} s: {seen}"
    if report.notes:
        raise Advice("; ".join([summary, *report.notes]))
    return summary


def _glideins(settings: ClientSettings, glideins: GlideinSettings) -> str:
    pool_token.check(glideins, time.time())
    describe_workers(glideins, settings.site or "")
    known = ledger.load(settings.state_dir)
    problems.check_scheduler(settings, known)
    if glideins.s3:
        LogStore(glideins.s3, settings.site or "", settings.network_timeout)
    if glideins.demand_file:
        read_needs(glideins.demand_file)
    if stop.is_resumed(settings.state_dir):
        known.clear_backoffs()
    shared = SCHEDULERS.load(schedulers.resolve(settings.scheduler)).shares_files
    if found := [
        *problems.blockers(settings, time.time()),
        *problems.token_warnings(glideins, known, time.time(), shares_files=shared),
        *problems.on_hold(known),
        *problems.not_in_queue(known),
        *problems.backoffs(known, glideins.partitions),
    ]:
        raise Advice(". ".join(each.message for each in found))
    if glideins.pool_token_file:
        check_private(glideins.pool_token_file)
    count = sum(entry.size for entry in known.entries.values())
    return f"{count} in the ledger; `client --dry-run` shows the plan"


def _budgets(settings: ClientSettings) -> str:
    enforcer = BudgetEnforcer(Reader(settings).scheduler, known := copies.load_ledger(settings))
    enforcer.take_notes()
    summary = ". ".join(enforcer.describe())
    found = [p.message for p in enforcer.problems() if known.time or p.code != Code.BUDGET_UNKNOWN]
    if found:
        raise Advice(". ".join([*found, summary]))
    try:
        check_folder(copies.folders(settings)[1])
    except GlidewayError as error:
        raise Advice(f"no copy of the ledger can be kept: {error}. {summary}") from None
    return summary


def _server_finding(settings: ClientSettings, url: str) -> Finding:
    return examine("server", lambda: asyncio.run(_server(settings, url)))


async def _server(settings: ClientSettings, url: str) -> str:
    rpc = RpcClient(replace(settings, server=url))
    await rpc.connect()
    summary = f"{url} answers by {rpc.transport_name}" + (" as a standby" if rpc.standby else "")
    rpc.close()
    if Endpoint.read(settings, url).exposes_token:
        raise Advice(f"{summary}, but the token travels unencrypted; use a wss:// URL")
    if (offset := abs(rpc.clock_offset)) >= CLOCK_TOLERANCE:
        raise Advice(f"{summary}, but the clocks differ by {format_duration(offset)}; check NTP")
    return summary
