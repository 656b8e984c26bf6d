"""Converts a pyglidein file to Glideway's settings, with notes on what the admin must check.

Where pyglidein's default differs from Glideway's, pyglidein's value is written out.
"""

import glob
import re
import shlex
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, get_args

from glideway.client.migrate.dialects import Dialect, dialect_of
from glideway.client.migrate.slips import slip_in_command
from glideway.client.migrate.source import IniSection, Note, PyglideinFile, note_left_overs
from glideway.client.migrate.worker import worker_policy
from glideway.client.settings import ClientSettings
from glideway.common.config.loader import load
from glideway.common.errors import ConfigError, SettingError
from glideway.common.messages.glideins import Priority
from glideway.common.messages.report import MAX_INTERVAL

SettingsDict = dict[str, Any]
_LARGEST = {"cpus": 12, "memory": 24000, "disk": 100000, "gpus": 8}  # pyglidein's defaults

NO_HOST = "CHANGE-ME.invalid"  # a name that never resolves


@dataclass(frozen=True)
class Migration:
    """The new settings, and the notes about them, with the TODOs first."""

    settings: SettingsDict
    notes: list[Note]


def migrate(file: Path) -> Migration:
    """Converts a file. Raises ConfigError if it is malformed or would give invalid settings."""
    source = PyglideinFile(file)
    dialect = dialect_of(source)
    partitions = _partition_names(source)
    settings = _client(source, dialect) | {"glideins": _glideins(source, dialect, partitions)}
    note_left_overs(source, partitions)
    _check(file, settings)
    return Migration(settings, sorted(dict.fromkeys(source.notes), key=lambda note: not note.todo))


def _partition_names(source: PyglideinFile) -> list[str]:
    cluster = source["Cluster"]
    names = [name.strip() for name in ",".join(cluster.lines("partitions")).split(",")]
    names = [name for name in names if name]
    for name in names:
        if name not in source.sections:
            raise cluster.refuse("partitions", f"names {name!r}, which has no section; add one")
    return names or ["Cluster"]


def _client(source: PyglideinFile, dialect: Dialect) -> SettingsDict:
    """The top-level settings."""
    glidein = source["Glidein"]
    settings: SettingsDict = {
        "site": glidein.text("site") or "CHANGE-ME",
        "scheduler": dialect.scheduler,
    }
    if dialect.scheduler == "gridengine":  # the names in pyglidein's directives
        settings["gridengine"] = {"memory_resource": "h_rss", "parallel_environment": "multicore"}
    if settings["site"] == "CHANGE-ME":
        advice = "set `site`, and check GLIDEIN_Site, for which pyglidein's default was WIPAC"
        glidein.note("site", f"the site has no name; {advice}", todo=True)
    if source["Mode"].flag("dryrun"):
        advice = "start the client with --dry-run, or it will submit"
        source["Mode"].note("dryrun", f"has no equivalent setting; {advice}", todo=True)
    if (delay := glidein.number("delay", 0)) >= 1:
        settings["interval"] = min(delay, MAX_INTERVAL)
    if not 1 <= delay <= MAX_INTERVAL:
        glidein.note("delay", "to run once or rarely, run `glideway client --once` from cron")
    if glidein.flag("ssh_state"):
        advice = "keep ~/glidein_state fresh with the output of `glideway demand --json`"
        glidein.note("ssh_state", f"an outdated file starts no glideins; {advice}", todo=True)
        return settings | {"transport": "none"}
    advice = "ask your operator for `server`, and for a token to save in `token_file`"
    glidein.note("address", f"pyglidein's server is not carried over; {advice}", todo=True)
    return settings | {"server": f"wss://{NO_HOST}/jsonrpc", "token_file": "site.token"}


def _glideins(source: PyglideinFile, dialect: Dialect, partitions: list[str]) -> SettingsDict:
    """The table [glideins], with one kind for each partition."""
    directives, setup = _custom_lines(source, dialect)
    environment, exports = _variables(source)
    kinds, pilots = {}, []
    for name in partitions:
        partition = source.partition(name)
        arguments = _submit_arguments(partition, dialect)
        lines = {
            "size_directives": dialect.size_directives(partition),
            "directives": directives,
            "submit_arguments": arguments,
        }
        ours = "main" if partitions == ["Cluster"] else name
        kinds[ours] = _limits(partition, dialect) | _given(lines)
        pilots += _pilot_names(partition, dialect, [*directives, shlex.join(arguments)])
    scratch_dir = dialect.scheduler != "htcondor" and source["SubmitFile"].text("local_dir")
    around = {
        "demand_file": source["Glidein"].flag("ssh_state") and "~/glidein_state",
        "other_pilots": list(dict.fromkeys(pilots)),
        "scratch_dir": scratch_dir,
        "setup": setup + exports,
        **worker_policy(source, setup, kinds),
        "environment": environment,
        "s3": _s3(source),
        "partitions": kinds,
    }
    return _worker(source) | _given(around)


def _worker(source: PyglideinFile) -> SettingsDict:
    """The settings for joining the pool, and the site's own start script if it has one."""
    advice = "ask your operator for `collector`, and for a token to save in `pool_token_file`"
    source.note("collector", f"pyglidein's start script named the pool; {advice}", todo=True)
    worker = {"collector": f"{NO_HOST}:9618", "pool_token_file": "pool.token"}
    for section, key in (("SubmitFile", "executable"), ("Glidein", "glidein_script")):
        if script := source[section].text(key):
            advice = (
                "as `start_script`, it may still join pyglidein's pool, and pyglidein's other "
                "scripts are no longer beside it; adapt it, or remove it to use ours (see `image`)"
            )
            source[section].note(key, advice, todo=True)
            return worker | {"start_script": re.sub(r"^\$(HOME|\{HOME\})/", "~/", script)}
    return worker


def _s3(source: PyglideinFile) -> SettingsDict:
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


def _given(table: SettingsDict) -> SettingsDict:
    """The table without its empty values."""
    return {key: value for key, value in table.items() if value}


def _check(file: Path, settings: SettingsDict) -> None:
    """Raises ConfigError unless the client would accept these settings."""
    try:
        load(ClientSettings, flags=settings)
    except SettingError as error:
        raise ConfigError(f"{file} would give a wrong `{error.key}`: {error.problem}") from None


def _limits(partition: IniSection, dialect: Dialect) -> SettingsDict:
    """A kind's queue, caps, sizes and priorities."""
    kind: SettingsDict = {
        "queue": partition.text("partition") if dialect.scheduler == "slurm" else "",
        "max_total": partition.whole("max_total_jobs", 1000),
        "max_idle": partition.whole("max_idle_jobs", 1000),
        "max_per_cycle": partition.whole("limit_per_submit", 50),
        "walltime": f"{partition.whole('walltime_hrs', 20)}h",
    }
    for key in "max_total_jobs", "max_idle_jobs", "limit_per_submit":
        if partition.value(key) == 0:
            partition.note(key, "is 0, so this kind starts no glideins; raise it if it should")
    only = "cpu_only", "gpu_only"
    both = (
        "served no job if both `cpu_only` and `gpu_only` were true"
        if all(map(partition.value, only))
        else ""
    )
    kind |= {key: True for key in only if partition.flag(key, unless=both)}
    sized = all(f"whole_node_{name}" in partition for name in ("cpus", "memory", "disk"))
    fixed = partition.flag(
        "whole_node",
        unless="" if sized else "then stopped, as the `whole_node_*` sizes were missing",
    )
    if fixed:
        kind |= _fixed_size(partition, "gpu_only" in kind)
    else:
        kind |= _sized_to_demand(partition, dialect)
    if dialect.has_memory_per_core:
        _note_memory_per_core(partition, kind)
    for name in _LARGEST:
        if f"min_{name}_per_job" in partition:
            kind[f"min_{name}"] = partition.whole(f"min_{name}_per_job")
    return kind | {"priorities": _priorities(partition), "arrays": partition.flag("group_jobs")}


def _fixed_size(partition: IniSection, gpu_only: bool) -> SettingsDict:
    size = {name: partition.whole(f"whole_node_{name}") for name in ("cpus", "memory", "disk")}
    if gpus := partition.whole("whole_node_gpus", 0):
        size["gpus"] = gpus
    elif gpu_only:
        size["gpus"] = 1
        partition.note("whole_node_gpus", "`gpu_only` needs a number; check `gpus = 1`", todo=True)
    return size


def _sized_to_demand(partition: IniSection, dialect: Dialect) -> SettingsDict:
    size: SettingsDict = {
        f"max_{name}": partition.whole(f"max_{name}_per_job", default)
        for name, default in _LARGEST.items()
    }
    if dialect.has_memory_per_core:
        size["memory_per_core"] = partition.whole("mem_per_core", 2000)
    submit = partition.source["SubmitFile"]
    margin = round(dialect.memory_margin * submit.number("mem_safety_scale", 1), 6)
    if margin < 1:
        submit.note(
            "mem_safety_scale", "is raised, so that a glidein gets at least its job's memory"
        )
    return size | {"memory_margin": max(1.0, margin)}


def _note_memory_per_core(partition: IniSection, kind: SettingsDict) -> None:
    """Adds notes where Glideway will request more from the scheduler than pyglidein did.

    With `mem_per_core`, pyglidein could request less memory than its glidein offered to jobs.
    """
    key = "mem_per_core"
    if "memory" in kind:
        if key in partition and partition.whole(key) < kind["memory"]:
            partition.note(
                key, "no longer lowers the request; a fixed size requests all its `memory`"
            )
        return
    per_core = kind["memory_per_core"]
    if kind["max_memory"] <= per_core:
        return
    partition.note(key, "memory is now requested for the whole glidein; only pmem is per core")
    if kind["max_gpus"] and "cpu_only" not in kind:
        partition.note(key, "a GPU job that needs more memory than this now gets extra cores")
    if kind["max_memory"] > per_core * kind["max_cpus"]:
        partition.note(
            key, "cores added for memory now count against `max_cpus`; raise it if needed"
        )


def _priorities(partition: IniSection) -> list[str]:
    key = "prioritize_jobs"
    given = partition.value(key, ["gpus", "memory"])
    if not isinstance(given, list | tuple) or not all(isinstance(name, str) for name in given):
        raise partition.refuse(key, 'must be a list, as in ["memory", "disk"]')
    names = [f"{name}s" if name.lstrip("-") in ("gpu", "cpu") else name for name in given]
    known = [name for name in names if name in get_args(Priority)]
    if names != list(given):
        partition.note(
            key, 'pyglidein ignored "gpu" and "cpu"; they now count as "gpus" and "cpus"'
        )
    if known != names:
        partition.note(key, "names other than cpus, memory, disk and gpus are left out")
    return list(dict.fromkeys(known))


def _submit_arguments(partition: IniSection, dialect: Dialect) -> list[str]:
    """The arguments of `submit_command`, without the program."""
    key = "submit_command"
    command = partition.text(key).removesuffix("<")  # bsub reads the script on standard input
    try:
        words = shlex.split(command)
    except ValueError:
        raise partition.refuse(key, "has a quote that is not closed") from None
    if not words:
        return []
    programs = [PurePosixPath(word).name for word in words]
    start = programs.index(dialect.program) + 1 if dialect.program in programs else 1
    if words[:start] != [dialect.program]:
        setting = f"`{dialect.program}` in [commands] to: {shlex.join(words[:start])}"
        partition.note(key, f"does not run plain {dialect.program}; set {setting}", todo=True)
    unquoted = re.sub(r"""'[^']*'|"[^"$`]*\"""", "", command)
    if re.search(r"[$`|;&<>]|\s~", unquoted):
        advice = "write the expanded arguments in `submit_arguments`"
        partition.note(
            key, f"has shell syntax, but Glideway runs it without a shell; {advice}", todo=True
        )
    return words[start:]


def _custom_lines(source: PyglideinFile, dialect: Dialect) -> tuple[list[str], list[str]]:
    """Splits the site's custom lines into scheduler directives and shell commands."""
    submit = source["SubmitFile"]
    lines = submit.lines("custom_header") + submit.lines("custom_middle")
    if dialect.scheduler == "htcondor":
        log = [f"log = {file}" for file in submit.lines("log")]
        return log + lines + submit.lines("custom_footer"), []
    directives: list[str] = []
    setup: list[str] = []
    for line in lines:
        # Schedulers other than Grid Engine ignore a directive that follows a command.
        heeded = dialect.scheduler == "gridengine" or all(s.startswith("#") for s in setup)
        if heeded and line.startswith(dialect.prefix):
            directives.append(line)
            continue
        setup.append(line)
        if slip := slip_in_command(line, dialect.prefix):
            key = "custom_header" if line in submit.lines("custom_header") else "custom_middle"
            submit.note(key, slip)
    return directives, setup


def _variables(source: PyglideinFile) -> tuple[dict[str, str], list[str]]:
    """Environment variables with plain values, and `export` lines for those that need a shell."""
    glidein, custom = source["Glidein"], source["CustomEnv"]
    names = {"resourcename": "ResourceName", "cluster": "CLUSTER"}
    values = {name: glidein.text(key) for key, name in names.items() if key in glidein}
    if source["SubmitFile"].flag("cvmfs_job_wrapper"):
        values["CVMFS_JOB_WRAPPER"] = "1"
    exports = []
    for name in source.sections.get("CustomEnv", {}):
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise custom.refuse(name, "is not a valid variable name; use letters, digits and _")
        value = custom.text(name)
        if re.search(r"""[$`"'\\]|^~""", value):
            exports.append(f"export {name}={value}")
        elif value or not custom.value(name):  # else it was withheld as a secret
            values[name] = value
    return values, exports


def _pilot_names(partition: IniSection, dialect: Dialect, options: list[str]) -> list[str]:
    """Patterns that match the names of pyglidein's jobs, for `other_pilots`.

    If several of `options` set the job's name, the last one counts.
    """
    submit = partition.source["SubmitFile"]
    if dialect.scheduler == "htcondor":
        return [_base_name(submit.text("env_wrapper_name") or "env_wrapper.sh")]
    arrays = partition.flag("group_jobs")
    option = "|".join(dialect.name_options)
    named = re.findall(rf"""(?:^|\s)(?:{option})[\s=]*("[^"]+"|'[^']+'|\S+)""", " ".join(options))
    if named:
        name = glob.escape(named[-1].strip("\"'"))
    elif dialect.scheduler == "slurm":
        name = "glidein"
    elif dialect.scheduler == "lsf":
        # pyglidein named its arrays "[1-N]". LSF names any other job after its script's text.
        return ["[[]*]" if arrays else "#!/bin/bash*#BSUB -W *"]
    else:
        name = _base_name(submit.text("filename") or "submit.pbs")
    return [name, f"{name}-[0-9]*"] if arrays and dialect.scheduler == "torque" else [name]


def _base_name(path: str) -> str:
    return glob.escape(PurePosixPath(path).name)
