"""What pyglidein's worker advertised and enforced, as settings for Glideway's worker.

pyglidein's job script ran glidein_start.sh with an empty environment, apart from the size, the
names in [Glidein] and then [CustomEnv]. That script made the worker's policy from those variables.
"""

import re
import shlex
from typing import Any

from glideway.client.classad_settings import Attributes, check_attributes, merge
from glideway.client.glideins.worker.profile import lifetime
from glideway.client.migrate.source import PyglideinFile

_REPOSITORIES = ["icecube.opensciencegrid.org", "oasis.opensciencegrid.org"]
_HAS_CVMFS = "MY.HAS_CVMFS_icecube_opensciencegrid_org =!= false"
_GPU_JOBS_FIRST = "(MY.GPUs ?: 0) == 0 || (TARGET.RequestGPUs ?: 0) > 0"
_RANK = "(TARGET.RequestGPUs ?: 0) * 10000 + TARGET.RequestMemory"
_WALLTIME_MARGIN, _RETIRE_SECONDS = 300, 1200  # pyglidein's
_WORKER = "pyglidein's worker"  # the key of a note that is about no key of the file

_NAME = re.compile(r"[\w .,:+@/()\[\]-]{1,100}")  # safe in a ClassAd string and in condor_config
_ASSIGNMENT = re.compile(r"(?:export\s+)?([A-Za-z_]\w*)=(.*)", re.ASCII)
_REFERENCE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")
_GLIDEIN_KEYS = {"SITE": "site", "ResourceName": "resourcename"}
_POLICY_VARIABLES = (*_GLIDEIN_KEYS, "GROUP", "RETIRETIME", "NOCLAIMTIME")


def worker_policy(
    source: PyglideinFile, setup: list[str], kinds: dict[str, dict[str, Any]]
) -> dict[str, Any]:
    """Returns the settings for [glideins], and adds `start` to the kinds that need their own."""
    variables = _Variables(source, setup)
    site = variables.name("SITE") or "WIPAC"
    resource = variables.name("ResourceName") or site
    attributes: Attributes = {
        "GLIDEIN_Site": site,
        "GLIDEIN_SiteResource": resource,
        "IS_GLIDEIN": True,
        "PYGLIDEIN_PARROT": False,
    }
    if _ran_checks(source, variables):
        attributes["PYGLIDEIN_RESOURCE_CVMFS"] = True  # `start` admits no job where it is false
    rank = _RANK
    if group := variables.name("GROUP"):
        rank += f' + (TARGET.Affiliation =?= "{group}" ? 100000 : 0)'
    job_environment = f"GLIDEIN_Site='{site}' GLIDEIN_SiteResource='{resource}' GOTO_NUM_THREADS=1"
    for kind in kinds.values():
        if kind.get("gpus") and not kind.get("gpu_only") and not kind.get("cpu_only"):
            kind["start"] = _GPU_JOBS_FIRST
    _note_differences(source, kinds)
    return {
        "cvmfs": list(_REPOSITORIES),
        "start": _HAS_CVMFS,
        "accept_jobs_for": _retirement(source, variables, kinds),
        "idle_exit": variables.seconds("NOCLAIMTIME"),
        "attributes": merge(_own_attributes(source, variables), attributes),
        "condor_config": {"RANK": rank, "STARTER_JOB_ENVIRONMENT": f'"{job_environment}"'},
    }


class _Variables:
    """The variables that reached the start script, as far as the file alone decides them."""

    def __init__(self, source: PyglideinFile, setup: list[str]) -> None:
        self._source = source
        self.shell: dict[str, str | None] = {}  # of the job script; None is known only on the node
        for line in setup:
            if match := _ASSIGNMENT.fullmatch(line):
                self.shell[match[1]] = self._expand(match[2])
        in_custom_lines = dict(self.shell)
        self.values: dict[str, str | None] = {}
        for name, key in _GLIDEIN_KEYS.items():
            if key in source["Glidein"]:
                self.values[name] = self.shell[name] = source["Glidein"].text(key)
        for name in source.sections.get("CustomEnv", {}):
            self.values[name] = self._expand(source["CustomEnv"].text(name))
        for name, value in in_custom_lines.items():
            is_policy = name in _POLICY_VARIABLES or name.lower().startswith("_condor_")
            if is_policy and self.values.get(name, "") != value:
                source.note(
                    f"[SubmitFile] {name} in a custom line",
                    "pyglidein did not pass it to its worker; for it to count, put it in "
                    "[CustomEnv] and migrate again",
                )

    def name(self, variable: str) -> str:
        """The value of a variable that holds a name, or "" if it is unset or cannot be used."""
        value = self.values.get(variable, "")
        if value is not None and (not value or _NAME.fullmatch(value)):
            return value
        self._ask(variable, "is not a plain name")
        return ""

    def seconds(self, variable: str) -> int | None:
        """The value of a variable that holds a time, or None if it is unset or cannot be used."""
        value = self.values.get(variable, "")
        if value and re.fullmatch(r"[0-9]{1,8}", value):
            return int(value)
        if value != "":
            self._ask(variable, "is not a plain number of seconds")
        return None

    def _ask(self, variable: str, problem: str) -> None:
        custom = self._source["CustomEnv"]
        key = variable if variable in custom else _GLIDEIN_KEYS[variable]
        advice = "so the worker's settings are made without it; write it out, and migrate again"
        section = custom if variable in custom else self._source["Glidein"]
        section.note(key, f"{problem}, {advice}", todo=True)

    def _expand(self, text: str) -> str | None:
        """The value that the shell makes of one word, or None if that depends on the node."""
        if "'" not in text:
            text = _REFERENCE.sub(lambda m: self.shell.get(m[1] or m[2]) or m[0], text)
        try:
            return None if re.search(r"[$`;]", text) else " ".join(shlex.split(text, comments=True))
        except ValueError:
            return None


def _ran_checks(source: PyglideinFile, variables: _Variables) -> bool:
    """Whether pyglidein's startd checks were on. If so, it adds a note on those that are lost."""
    section, switch = source["StartdChecks"], "DISABLE_STARTD_CHECKS"
    enabled = section.flag("enable_startd_checks", True)
    if not enabled or variables.values.get(switch, variables.shell.get(switch)):
        return False
    section.note(
        "enable_startd_checks",
        "IceCube's GPU and GridFTP checks are not included; if jobs require "
        "PYGLIDEIN_RESOURCE_GPU, PYGLIDEIN_RESOURCE_GRIDFTP or PYGLIDEIN_METRIC_TIME_PER_PHOTON, "
        "publish them from `health_checks`",
    )
    return True


def _retirement(
    source: PyglideinFile, variables: _Variables, kinds: dict[str, dict[str, Any]]
) -> str | None:
    """Returns `accept_jobs_for`: pyglidein took no job in the last RETIRETIME of its WALLTIME.

    That setting is one for all kinds, so a kind that must stop sooner gets a clause in `start`.
    """
    retire, told = variables.seconds("RETIRETIME"), variables.seconds("WALLTIME")
    retire = _RETIRE_SECONDS if retire is None else retire
    walltimes = {
        name: int(kind["walltime"].removesuffix("h")) * 3600 for name, kind in kinds.items()
    }
    accepts = {
        name: min(told or walltime - _WALLTIME_MARGIN, lifetime(walltime)) - retire
        for name, walltime in walltimes.items()
    }
    if min(accepts.values()) <= 0:
        advice = "so pyglidein's worker could not start; set `accept_jobs_for` yourself"
        source["CustomEnv"].note("RETIRETIME", f"is not below the walltime, {advice}", todo=True)
        return None
    longest = max(accepts.values())
    for name, kind in kinds.items():
        if accepts[name] < longest:
            clause = f"time() + {lifetime(walltimes[name]) - accepts[name]} < MY.GLIDEIN_ToDie"
            kind["start"] = f"({kind['start']}) && {clause}" if "start" in kind else clause
    return f"{longest // 60}m" if longest % 60 == 0 else f"{longest}s"


def _own_attributes(source: PyglideinFile, variables: _Variables) -> Attributes:
    """The constants that the site advertised by `_condor_STARTD_ATTRS` in [CustomEnv].

    Every other HTCondor setting there gets a TODO, since it could undo the worker's own.
    """
    knobs = {name[8:].lower(): name for name in variables.values if name[:8].lower() == "_condor_"}
    listed = variables.values.get(knobs.get("startd_attrs", ""))
    attributes: Attributes = {}
    for name in re.findall(r"\w+", listed or ""):
        value = _constant(variables.values.get(knobs.get(name.lower(), "")) or "")
        try:
            attributes |= check_attributes({name: value})
        except ValueError:
            continue
        del knobs[name.lower()]
    if listed and attributes.keys() == set(re.findall(r"\w+", listed)):
        knobs.pop("startd_attrs", None)
    for name in knobs.values():
        advice = "if it is still needed, move it to `condor_config`, `attributes` or `start`"
        problem = "Glideway's worker ignores _condor_ variables"
        source["CustomEnv"].note(name, f"{problem}; {advice}", todo=True)
    return attributes


def _constant(expression: str) -> bool | int | float | str | None:
    """The value of a ClassAd literal, or None for any other expression."""
    if expression.lower() in ("true", "false"):
        return expression.lower() == "true"
    if re.fullmatch(r"-?[0-9]{1,18}(\.[0-9]+)?", expression):
        return float(expression) if "." in expression else int(expression)
    return expression[1:-1] if re.fullmatch(r'"[^"]*"', expression) else None


def _note_differences(source: PyglideinFile, kinds: dict[str, dict[str, Any]]) -> None:
    """Adds a note for each thing that pyglidein's worker did, and that no setting carries."""
    parrot = (
        "a node without CVMFS takes no jobs, where pyglidein fell back on Parrot; for such nodes, "
        "set `wrapper` to cvmfsexec"
    )
    if source.sections["Cluster"].get("cvmfs", "").lower() == "false":
        source["Cluster"].note("cvmfs", parrot, todo=True)
    else:
        source.note(_WORKER, parrot)
    source.note(_WORKER, "OASIS_CVMFS_Exists was always true, and is now checked on each node")
    source.note(
        _WORKER,
        "PRESIGNED_GET_URL is not advertised, and jobs get neither GLIDEIN_LOCAL_TMP_DIR nor a "
        "HOME and library path from its job wrapper",
    )
    if any(k.get("gpus", k.get("max_gpus")) and not k.get("cpu_only") for k in kinds.values()):
        source.note(_WORKER, "it left a GPU node where clinfo failed; test that in `health_checks`")
    if any(kind.get("gpu_only") for kind in kinds.values()):
        source.note(
            _WORKER,
            "it ran CPU jobs once all of its GPUs were busy; a `gpu_only` glidein never does",
        )
    if source["SubmitFile"].flag("cvmfs_job_wrapper"):
        advice = (
            "name a script that loads IceCube's software as USER_JOB_WRAPPER in `condor_config`"
        )
        problem = "only pyglidein's start script obeys it"
        source["SubmitFile"].note("cvmfs_job_wrapper", f"{problem}; {advice}", todo=True)
    for name in ("CPUS", "GPUS", "MEMORY", "DISK"):
        if name in source["CustomEnv"]:
            problem = "Glideway's worker offers the size that its glidein requested"
            source["CustomEnv"].note(name, f"{problem}; set the size in each kind", todo=True)
