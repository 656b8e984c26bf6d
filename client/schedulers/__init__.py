"""The batch systems that we can drive. A new one is a module here and a line in the table."""

import pkgutil
from functools import cache

from glideway.client.schedulers.base import Scheduler
from glideway.client.settings import ClientSettings
from glideway.common.config.loader import suggest
from glideway.common.errors import ConfigError
from glideway.common.runner import Runner

ENTRY_POINTS = "glideway.schedulers"  # for other packages; they cannot replace one of ours
# `auto` takes the first that is installed. Slurm comes early, as it may bring a `qstat` too.
ADAPTERS = {
    "slurm": "glideway.client.schedulers.slurm.adapter:Slurm",
    "lsf": "glideway.client.schedulers.lsf.adapter:Lsf",
    "gridengine": "glideway.client.schedulers.gridengine.adapter:GridEngine",
    "pbs": "glideway.client.schedulers.pbs.pro:Pbs",
    "torque": "glideway.client.schedulers.pbs.torque:Torque",
    "htcondor": "glideway.client.schedulers.htcondor.adapter:HTCondor",
    "kubernetes": "glideway.client.schedulers.kubernetes.adapter:Kubernetes",
    "local": "glideway.client.schedulers.local.adapter:Local",
}


def check_scheduler_name(value: object) -> str:
    name = str(value).strip().lower()
    if name != "auto" and name not in ADAPTERS and name not in _plugins():
        hint = suggest(name, [*ADAPTERS, *_plugins(), "auto"])
        raise ValueError(f"{value!r} is not a scheduler; {hint}")
    return name


def adapter_class(name: str) -> type[Scheduler]:
    try:
        adapter = pkgutil.resolve_name(ADAPTERS.get(name) or _plugins()[name])
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"cannot load the scheduler {name} ({error}); reinstall it") from None
    if not (isinstance(adapter, type) and issubclass(adapter, Scheduler)):
        raise ConfigError(f"the entry point of the scheduler {name} names no subclass of Scheduler")
    return adapter


def resolve(name: str) -> str:
    """The scheduler that a setting stands for on this machine."""
    if name != "auto":
        return name
    return next(name for name in ADAPTERS if adapter_class(name).installed())


def create(settings: ClientSettings, runner: Runner) -> Scheduler:
    name = resolve(settings.scheduler)
    adapter = adapter_class(name)
    if not adapter.commands and (settings.commands or settings.command_prefix):
        raise ConfigError(f"{name} runs no commands; remove the overrides, or set `scheduler`")
    for program in settings.commands.keys() - set(adapter.commands):
        hint = suggest(program, adapter.commands)
        raise ConfigError(f"`commands.{program}`: {name} runs no such command; {hint}")
    return adapter(settings, runner)


@cache
def _plugins() -> dict[str, str]:
    from importlib.metadata import entry_points  # slow, and seldom needed

    return {point.name.lower(): point.value for point in entry_points(group=ENTRY_POINTS)}
