"""The adapters for batch systems, and the choice of a site's adapter.

`base.Scheduler` is the interface, and `command.CommandScheduler` implements most of it for batch
systems that are driven by commands. A built-in adapter is a package here and a line in
client/plugins.py.
"""

from glideway.client.plugins import SCHEDULERS
from glideway.client.schedulers.base import Scheduler
from glideway.client.settings import ClientSettings
from glideway.common.config.loader import suggest
from glideway.common.errors import ConfigError
from glideway.common.runner import Runner

_GLIDEIN_METHODS = ("render", "submit", "cancel_pending", "remove")


def resolve(name: str) -> str:
    """Returns the scheduler's name, or for "auto" that of the first one that is installed."""
    if name != "auto":
        return name
    return next(name for name in SCHEDULERS.built_in if SCHEDULERS.load(name).installed())


def create(settings: ClientSettings, runner: Runner) -> Scheduler:
    """Returns the site's adapter. Raises ConfigError if the settings ask for what it cannot do."""
    name = resolve(settings.scheduler)
    adapter: type[Scheduler] = SCHEDULERS.load(name)
    if not adapter.commands and (settings.commands or settings.command_prefix):
        raise ConfigError(f"{name} runs no commands; remove the overrides, or set `scheduler`")
    for program in settings.commands.keys() - set(adapter.commands):
        hint = suggest(program, adapter.commands)
        raise ConfigError(f"`commands.{program}`: {name} runs no such command; {hint}")
    if problem := glidein_problem(settings):
        raise ConfigError(problem)
    return adapter(settings, runner)


def glidein_problem(settings: ClientSettings) -> str | None:
    """Returns why the site's scheduler cannot run the glideins that are configured, or None."""
    if not settings.glideins:
        return None
    name = resolve(settings.scheduler)
    if (settings.scheduler, name) == ("auto", "local"):
        return (
            "no batch system is on the PATH, so glideins would run on this machine; check the "
            'PATH, which is short under cron, and set `scheduler` (to "local" if you do want that)'
        )
    kinds = settings.glideins.partitions
    if name != "htcondor" and (remote := [each for each in kinds if kinds[each].gateway]):
        return (
            f"the kind {remote[0]} has a `gateway`, which only HTCondor can reach, and the "
            f'scheduler is {name}; set scheduler = "htcondor" on a host that runs a schedd'
        )
    adapter = SCHEDULERS.load(name)
    missing = [m for m in _GLIDEIN_METHODS if getattr(adapter, m) is getattr(Scheduler, m)]
    if not missing:
        return None
    return (
        f"the scheduler {name} can only monitor a queue (its adapter lacks {', '.join(missing)}); "
        "remove [glideins] from the settings, or set `scheduler` to one that can submit"
    )
