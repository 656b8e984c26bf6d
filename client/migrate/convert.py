"""A whole site file, as our settings and the notes that go with them."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from glideway.client.migrate import job
from glideway.client.migrate.dialects import Dialect, dialect_of
from glideway.client.migrate.kinds import Table, limits
from glideway.client.migrate.reasons import note_left_overs
from glideway.client.migrate.source import Note, Source
from glideway.client.settings import ClientSettings
from glideway.common.config.loader import load
from glideway.common.errors import ConfigError, SettingError
from glideway.common.messages.report import MAX_INTERVAL

NO_HOST = "CHANGE-ME.invalid"  # a name that never resolves


@dataclass(frozen=True)
class Migration:
    settings: Table
    notes: list[Note]


def migrate(file: Path) -> Migration:
    source = Source(file)
    dialect = dialect_of(source)
    partitions = _partition_names(source)
    settings = _client(source, dialect) | {"glideins": _glideins(source, dialect, partitions)}
    note_left_overs(source, partitions)
    _check(file, settings)
    return Migration(settings, sorted(dict.fromkeys(source.notes), key=lambda note: not note.todo))


def _partition_names(source: Source) -> list[str]:
    cluster = source["Cluster"]
    names = [name.strip() for name in ",".join(cluster.lines("partitions")).split(",")]
    names = [name for name in names if name]
    for name in names:
        if name not in source.sections:
            raise cluster.refuse("partitions", f"names {name!r}, which has no section; add one")
    return names or ["Cluster"]


def _client(source: Source, dialect: Dialect) -> Table:
    glidein = source["Glidein"]
    settings: Table = {"site": glidein.text("site") or "CHANGE-ME", "scheduler": dialect.scheduler}
    if dialect.scheduler == "gridengine":  # the names in pyglidein's directives
        settings["gridengine"] = {"memory_resource": "h_rss", "parallel_environment": "multicore"}
    if settings["site"] == "CHANGE-ME":
        glidein.note("site", "the site has no name; set `site`", todo=True)
    if source["Mode"].flag("dryrun"):
        advice = "start the client with --dry-run, or it will submit"
        source["Mode"].note("dryrun", f"is no setting; {advice}", todo=True)
    if (delay := glidein.number("delay", 0)) >= 1:
        settings["interval"] = min(delay, MAX_INTERVAL)
    if not 1 <= delay <= MAX_INTERVAL:
        glidein.note("delay", "for single or rare rounds, run `glideway client --once` from cron")
    if glidein.flag("ssh_state"):
        advice = "keep ~/glidein_state fresh with the output of `glideway demand --json`"
        glidein.note("ssh_state", f"an old file starts nothing; {advice}", todo=True)
        return settings | {"transport": "none"}
    advice = "ask your operator for `server`, and for a token to save in `token_file`"
    glidein.note("address", f"pyglidein's server is not carried over; {advice}", todo=True)
    return settings | {"server": f"wss://{NO_HOST}/jsonrpc", "token_file": "site.token"}


def _glideins(source: Source, dialect: Dialect, partitions: list[str]) -> Table:
    directives, setup = job.custom_lines(source, dialect)
    environment, exports = job.variables(source)
    kinds, pilots = {}, []
    for name in partitions:
        partition = source.partition(name)
        arguments = job.submit_arguments(partition, dialect)
        lines = {
            "size_directives": dialect.size_directives(partition),
            "directives": directives,
            "submit_arguments": arguments,
        }
        ours = "main" if partitions == ["Cluster"] else name
        kinds[ours] = limits(partition, dialect) | _given(lines)
        pilots += job.pilot_names(partition, dialect, [*directives, shlex.join(arguments)])
    scratch_dir = dialect.scheduler != "htcondor" and source["SubmitFile"].text("local_dir")
    around = {
        "demand_file": source["Glidein"].flag("ssh_state") and "~/glidein_state",
        "other_pilots": list(dict.fromkeys(pilots)),
        "scratch_dir": scratch_dir,
        "setup": setup + exports,
        "environment": environment,
        "s3": _s3(source),
        "partitions": kinds,
    }
    return _worker(source) | _given(around)


def _worker(source: Source) -> Table:
    advice = "ask your operator for `collector`, and for a token to save in `pool_token_file`"
    source.note("collector", f"pyglidein's start script named the pool; {advice}", todo=True)
    worker = {"collector": f"{NO_HOST}:9618", "pool_token_file": "pool.token"}
    if source["StartdChecks"].flag("enable_startd_checks", True):
        advice = "IceCube's checks of nodes are not shipped; name your own in `health_checks`"
        source["StartdChecks"].note("enable_startd_checks", advice)
    for section, key in (("SubmitFile", "executable"), ("Glidein", "glidein_script")):
        if script := source[section].text(key):
            advice = (
                "as `start_script`, it may still join pyglidein's pool, and pyglidein's other "
                "scripts are no longer beside it; adapt it, or remove it to use ours (see `image`)"
            )
            source[section].note(key, advice, todo=True)
            return worker | {"start_script": re.sub(r"^\$(HOME|\{HOME\})/", "~/", script)}
    return worker


def _s3(source: Source) -> Table:
    logging = source["StartdLogging"]
    if logging.value("send_startd_logs") is not True:
        return {}
    advice = "install the extra `s3`, check `secrets_file`, and set `region` if not us-east-1"
    logging.note("send_startd_logs", advice, todo=True)
    for key in ("url", "bucket"):
        if key not in logging:
            raise logging.refuse(key, "is missing; add it, or turn send_startd_logs off")
    url = logging.text("url") or NO_HOST
    return {
        "url": url if "://" in url else f"https://{url}",
        "bucket": logging.text("bucket"),
        "secrets_file": ".pyglidein_secrets",
    }


def _given(table: Table) -> Table:
    return {key: value for key, value in table.items() if value}


def _check(file: Path, settings: Table) -> None:
    """What we print must load."""
    try:
        load(ClientSettings, flags=settings)
    except SettingError as error:
        raise ConfigError(f"{file} would give a wrong `{error.key}`: {error.problem}") from None
