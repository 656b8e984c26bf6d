"""Builds a glidein's job script: its settings as bash variables, then the shell scripts here."""

import math
import re
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from shlex import quote

from glideway.client.classad_settings import PROTECTED, cvmfs_attributes
from glideway.client.glidein_settings import GlideinSettings
from glideway.client.glideins.worker import condor_config
from glideway.client.glideins.worker.profile import (
    accepts_for,
    lifetime,
    profile,
    pyglidein_walltime,
)
from glideway.client.settings import ClientSettings
from glideway.common.errors import ConfigError
from glideway.common.messages.glideins import Shape, WorkerProfile

_CVMFS_INTERVAL = 300  # seconds, unless the site sets `health_interval`
_VARIABLE = re.compile(r"(\$[A-Za-z_]\w*|\$\{[A-Za-z_]\w*(?::-[\w./-]*)?\})", re.ASCII)


def render(
    settings: ClientSettings,
    kind: str,
    shape: Shape,
    tag: str,
    *,
    shares_files: bool,
    asked_to_retire: str = "false",
) -> tuple[str, tuple[Path, ...]]:
    """Returns the job script's body, and the files to send with the job.

    No files are sent if `shares_files` is true, which means that the nodes see the submit host's.
    `asked_to_retire` is a bash command that succeeds on the node once the glidein is to retire.
    """
    glideins, site = settings.glideins, settings.required_site()
    if glideins is None:
        raise ConfigError("the settings have no [glideins] table; add one")
    environment = glideins.environment | glideins.partitions[kind].environment
    worker = profile(glideins, site, kind, shape.walltime)
    own = {"GLIDEWAY_TAG": tag, "GLIDEWAY_PROFILE": worker.id}
    variables = {
        "tag": quote(tag),
        "profile": worker.id,
        "walltime": shape.walltime,
        "health_timeout": math.ceil(glideins.health_timeout),
        "health_interval": math.ceil(glideins.health_interval or 0),
        "variables": _exports(_pyglidein_variables(site, kind, shape) | own),
        "protected": quote(_protected(glideins, worker)),
        "wrapper": _array(glideins.wrapper),
        "environment": _exports(environment),
        "setup": quote("\n".join(glideins.setup)),
        **_file_variables(glideins, shares_files),
    }
    parts = [f"gw_scratch_parent() {{ printf %s {_expanding(glideins.scratch_dir)}; }}"]
    parts.append(f"gw_asked_to_retire() {{ {asked_to_retire}; }}")
    if not glideins.start_script:
        variables |= _worker_variables(glideins, worker, shape, tag)
        script = "".join(map(_shipped, ("advertise.sh", "activity.sh", "worker.sh")))
        parts.append(f"gw_worker_script() {{\ncat <<'END_OF_WORKER'\n{script}END_OF_WORKER\n}}")
        parts.append(_shipped("confine.sh"))
    head = [f"gw_{name}={value}" for name, value in variables.items()]
    body = "\n".join([*head, *parts, *map(_shipped, ("health.sh", "leftovers.sh", "job.sh"))])
    return body, () if shares_files else _inputs(glideins)


def needed_files(glideins: GlideinSettings) -> list[tuple[str, Path]]:
    """The site's files that a glidein reads, each with the setting that names it."""
    named = [
        ("pool_token_file", glideins.pool_token_file),
        ("tarball", glideins.tarball),
        ("start_script", glideins.start_script),
        *(("health_checks", check) for check in glideins.health_checks),
    ]
    return [(setting, path) for setting, path in named if path]


def _protected(glideins: GlideinSettings, worker: WorkerProfile) -> str:
    """A pattern of the attributes that a health check may not set, in lower case."""
    checked = [name for repository in glideins.cvmfs for name in cvmfs_attributes(repository)]
    return f"^({'|'.join([PROTECTED, *worker.attributes, *checked]).lower()})$"


def _pyglidein_variables(site: str, kind: str, shape: Shape) -> dict[str, object]:
    """The environment variables that pyglidein gives a start script."""
    return {
        "CPUS": shape.cpus,
        "GPUS": shape.gpus,
        "MEMORY": shape.memory_mb,
        "DISK": shape.disk_mb * 1024,
        "WALLTIME": pyglidein_walltime(shape.walltime),
        "SITE": site,
        "ResourceName": site,
        "CLUSTER": kind,
    }


def _file_variables(glideins: GlideinSettings, shares_files: bool) -> dict[str, str]:
    def on_node(path: Path | None) -> str:
        if path is None:
            return "''"
        return quote(str(path.absolute())) if shares_files else f'"$PWD"/{quote(path.name)}'

    return {
        "token": on_node(glideins.pool_token_file),
        "tarball": on_node(glideins.tarball),
        "start_script": on_node(glideins.start_script),
        "checks": f"({' '.join(map(on_node, glideins.health_checks))})",
    }


def _worker_variables(
    glideins: GlideinSettings, worker: WorkerProfile, shape: Shape, tag: str
) -> dict[str, object]:
    return {
        "cpus": shape.cpus,
        "gpus": shape.gpus,
        "lifetime": lifetime(shape.walltime),
        "accepts_for": accepts_for(glideins, shape.walltime),
        "cvmfs": _array(" ".join([name, *cvmfs_attributes(name)]) for name in glideins.cvmfs),
        "cvmfs_interval": math.ceil(glideins.health_interval or _CVMFS_INTERVAL),
        "idle_exit": math.ceil(glideins.idle_exit),
        "join_timeout": math.ceil(glideins.join_timeout),
        "whole_logs": "yes" if glideins.s3 else "''",
        "image": quote(glideins.image or ""),
        "apptainer": quote(glideins.apptainer),
        "binds": _array(glideins.image_binds),
        "condor_config": _array(condor_config.lines(glideins, worker, shape, tag)),
        "site_config": _array(condor_config.site_lines(glideins)),
    }


def _inputs(glideins: GlideinSettings) -> tuple[Path, ...]:
    """The files to send with the job. They arrive in one folder, so their names must differ."""
    by_name: dict[str, Path] = {}
    for _, path in needed_files(glideins):
        if (other := by_name.setdefault(path.name, path)) != path:
            raise ConfigError(
                f"{other} and {path} would have the same name on the node; rename one"
            )
    return tuple(by_name.values())


def _expanding(folder: str | None) -> str:
    """Quotes a path for bash, so that only ~, $NAME, ${NAME} and ${NAME:-/plain/path} expand."""
    text = re.sub(r"^~(?=/|$)", "${HOME}", folder or "${TMPDIR:-/tmp}")
    words = []
    for index, part in enumerate(_VARIABLE.split(text)):
        name = part.strip("${}")
        variable = f'"${{{name}}}"' if ":-" in name else f'"${{{name}:?}}"'
        words.append(variable if index % 2 else quote(part))
    return "".join(words)


def _exports(values: Mapping[str, object]) -> str:
    return _array(f"{name}={value}" for name, value in values.items())


def _array(items: Iterable[str]) -> str:
    return "(" + "".join(f"\n    {quote(item)}" for item in items) + ")"


@cache
def _shipped(name: str) -> str:
    return files("glideway.client.glideins.worker").joinpath(name).read_text(encoding="utf-8")
