"""Stand-ins for batch systems: the contract suite's model, printed in each system's own formats.

Each module here is named after its scheduler, and has a subclass of StandIn named `Commands`.
"""

import importlib
import pkgutil

from glideway.client import schedulers
from glideway.client.schedulers import testing
from glideway.client.schedulers.testing import Cluster, Machine
from glideway.client.settings import ClientSettings

__all__ = ["NAMES", "Cluster", "Machine", "StandIn", "remembered", "stand_in"]


class StandIn(testing.StandIn):
    """The stand-in for the built-in scheduler that its module is named after."""

    def freeze(self):
        """For the benchmark: a command that is repeated from now on gets its recorded answer."""
        self.answer = remembered(self.answer)

    def adapter(self, state_dir, **settings):
        name = type(self).__module__.rpartition(".")[2]
        if name in settings:
            settings["tables"] = {name: settings.pop(name)}
        client = ClientSettings(scheduler=name, site="cedar", state_dir=state_dir, **settings)
        return schedulers.create(client, self)


def remembered(function):
    answers = {}

    def recall(*arguments, **options):
        if (key := repr((arguments, options))) not in answers:
            answers[key] = function(*arguments, **options)
        return answers[key]

    return recall


NAMES = [module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]


def stand_in(name, cluster):
    return importlib.import_module(f"{__name__}.{name}").Commands(cluster)
