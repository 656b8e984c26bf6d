"""Finds a scheduler or a sink by its name, whether it is built in or from another package."""

import dataclasses
import pkgutil
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from glideway.common.errors import ConfigError


class Plugins:
    """The schedulers or the sinks, by name. Each class is imported when it is first needed.

    Classes are named as in an entry point, "module:Class". Another package can add one to the
    entry-point group, but cannot replace one that is built in.
    """

    def __init__(self, noun: str, base: str, group: str, built_in: Mapping[str, str]) -> None:
        self.noun, self.built_in = noun, built_in
        self._base, self._group = base, group

    def __contains__(self, name: str) -> bool:
        return name in self.built_in or name in self._installed

    def __iter__(self) -> Iterator[str]:
        return iter({**self.built_in, **self._installed})

    def load(self, name: str) -> Any:
        """Returns the class, which is a subclass of `base`."""
        fix = "fix or reinstall its package, or remove it from the settings"
        try:
            found = pkgutil.resolve_name(self.built_in.get(name) or self._installed[name])
        except Exception as error:  # importing another package's module can raise anything
            raise ConfigError(f"cannot load the {self.noun} {name} ({error!r}); {fix}") from None
        base = pkgutil.resolve_name(self._base)
        if not (isinstance(found, type) and issubclass(found, base)):
            raise ConfigError(
                f"the entry point of the {self.noun} {name} names no subclass of {base.__name__}"
            )
        table = getattr(found, "settings_class", None)
        if table is not None and not dataclasses.is_dataclass(table):
            problem = f"the `settings_class` of the {self.noun} {name} is not a dataclass"
            raise ConfigError(f"{problem}; {fix}")
        return found

    @cached_property
    def _installed(self) -> dict[str, str]:
        from importlib.metadata import entry_points  # slow, and seldom needed

        return {point.name.lower(): point.value for point in entry_points(group=self._group)}
