"""Fills a settings dataclass from a TOML file and from flags.

A field's type says how to read it. `Annotated[T, f, g]` passes the value through the functions
f and g, which raise ValueError to refuse it. A field named `tables`, annotated with `Plugins`, is
not a setting: it collects the tables that are named after those plugins.
"""

import dataclasses
import difflib
import keyword
import os
import re
import tomllib
import typing
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from glideway.common.config.plugins import Plugins
from glideway.common.errors import ConfigError, SettingError
from glideway.common.text import decode_text

T = TypeVar("T")
MAX_FILE_BYTES = 1024 * 1024
_QUOTED_NUMBER = r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?"
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}
_NESTED: dict[type, str] = {list: "a list", dict: "a table"}  # not quoted: they may hold a secret


def load(kind: type[T], file: Path | None = None, flags: Mapping[str, object] | None = None) -> T:
    """Returns the settings. Flags override the file; a flag whose value is None was not given."""
    values = _Source(file).fields(kind, read_toml(file), "") if file else {}
    given = {key: value for key, value in (flags or {}).items() if value is not None}
    values |= _Source(None).fields(kind, given, "")
    try:
        return kind(**values)
    except ValueError as error:
        raise ConfigError(f"{file}: {error}" if file else str(error)) from None


def defaults(kind: type[T], table: str) -> T:
    """Returns the settings of a table that the file leaves out, unless it has required ones."""
    try:
        found: T = _Source(None).convert(kind, {}, table)
    except SettingError as error:
        raise ConfigError(f"add the table [{table}] to the settings: it {error.problem}") from None
    return found


def read_text(file: Path, most: int = MAX_FILE_BYTES) -> str:
    """Returns the text of a small file, with its line ends made uniform. Raises ConfigError."""
    try:
        with file.open("rb") as stream:
            data = stream.read(most + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    if len(data) > most:
        raise ConfigError(f"{file} is larger than {most >> 20} MB; is it the right file?")
    try:
        text = decode_text(data)
    except ValueError as error:
        raise ConfigError(f"{file}: {error}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_secret(file: Path) -> str:
    """Returns the token in a token file, skipping comments. Errors never quote the token."""
    if file.name.startswith("gw_") and not os.access(file, os.F_OK):
        raise ConfigError("`token_file` takes the name of a file, not the token; save it in one")
    words = [line.strip() for line in read_text(file).split("\n")]
    words = [word for word in words if word and not word.startswith("#")]
    if len(words) != 1 or not re.fullmatch(r"[!-~]+", words[0]):
        raise ConfigError(f"{file} must hold one token and nothing else")
    return words[0]


def read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(file))
    except ValueError as error:
        hint = 'each line is `key = value`, with text in straight quotes: site = "cedar"'
        raise ConfigError(f"{file} is not valid TOML: {error}; {hint}") from None
    except RecursionError:
        raise ConfigError(f"{file} is nested too deeply to be a settings file") from None


def field_name(key: str) -> str:
    """Returns the dataclass field for a key, which may have capitals and hyphens.

    The field of a key such as `from` ends in an underscore.
    """
    name = key.lower().replace("-", "_")
    return f"{name}_" if keyword.iskeyword(name) else name


def setting_names(kind: type) -> list[str]:
    """Returns the keys that a settings dataclass reads, with the tables of its plugins."""
    hints, plugins = _hints(kind)
    return [*(name.removesuffix("_") for name in hints), *(plugins or ())]


def _hints(kind: type) -> tuple[dict[str, Any], Plugins | None]:
    hints = typing.get_type_hints(kind, include_extras=True)
    match typing.get_args(hints.get("tables")):
        case (_, Plugins() as plugins):
            del hints["tables"]
            return hints, plugins
    return hints, None


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a hint for a misspelt word: the closest choice, or else all of them."""
    if not (names := sorted(choices)):
        return "remove it"
    close = difflib.get_close_matches(word.lower(), names, n=1, cutoff=0.5)
    return f"did you mean `{close[0]}`?" if close else f"choose from {', '.join(names)}"


def between(low: float, high: float) -> Callable[[object], object]:
    """Returns a check that a setting is a number from `low` to `high`."""

    def check(value: object) -> object:
        if isinstance(value, str) and re.fullmatch(_QUOTED_NUMBER, value.strip()):
            value = int(value) if value.strip().lstrip("+-").isdecimal() else float(value)
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise ValueError(f"{value!r} is not a number")
        if not low <= value <= high:
            raise ValueError(f"{value} is out of range; use {low:.12g} to {high:.12g}")
        return value

    return check


def default_state_dir(role: str) -> Path:
    base = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(base) / "glideway" / role


@dataclasses.dataclass(frozen=True)
class _Source:
    """Where values come from: a file or, for None, the command line."""

    file: Path | None

    def refuse(self, key: str, problem: object) -> SettingError:
        where = f"{self.file}: `{key}`" if self.file else f"--{key.replace('_', '-')}"
        return SettingError(where, key, str(problem))

    def fields(self, kind: type, table: Mapping[str, object], prefix: str) -> dict[str, Any]:
        """Returns the arguments for the dataclass `kind`."""
        hints, plugins = _hints(kind)
        values: dict[str, Any] = {}
        tables: dict[str, Any] = {}
        for key, value in table.items():
            if (name := field_name(key)) in hints:
                target, hint = values, hints[name]
            elif plugins and (name := key.lower()) in plugins:
                target, hint = tables, plugins.load(name).settings_class
                if hint is None:
                    problem = f"the {plugins.noun} {name} has no settings of its own; remove it"
                    raise self.refuse(key, problem)
            else:
                problem = f"no such setting; {suggest(field_name(key), setting_names(kind))}"
                raise self.refuse(prefix + key, problem)
            if name in target:
                raise self.refuse(prefix + key, "is set twice; remove one")
            target[name] = self.convert(hint, value, prefix + key)
        return values | ({"tables": tables} if tables else {})

    def convert(self, hint: Any, value: Any, key: str) -> Any:
        try:
            return self._convert(hint, value, key)
        except ValueError as error:
            raise self.refuse(key, error) from None

    def _convert(self, hint: Any, value: Any, key: str) -> Any:
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if origin in (UnionType, typing.Union):
            return self.convert(next(a for a in arguments if a is not NoneType), value, key)
        if origin is Annotated:
            for step in arguments[1:]:
                value = step(value)
            return _scalar(arguments[0], value) if arguments[0] in _KINDS else value
        if origin is Literal:
            if (word := str(value).strip().lower()) not in arguments:
                raise ValueError(f"{value!r} is not known; {suggest(word, arguments)}")
            return word
        if origin is list:
            items = value if isinstance(value, list | tuple) else [value]
            return [self.convert(arguments[0], item, key) for item in items]
        if origin is dict or dataclasses.is_dataclass(hint):
            return self._table(hint, value, key)
        if hint is Path:
            return self._path(value)
        return _scalar(hint, value)

    def _table(self, hint: Any, table: object, key: str) -> Any:
        if not isinstance(table, dict):
            raise ValueError(f"must be a table; write [{key}] on a line of its own")
        if typing.get_origin(hint) is dict:
            names, values = typing.get_args(hint)
            return {
                self.convert(names, name, key): self.convert(values, value, f"{key}.{name}")
                for name, value in table.items()
            }
        given = self.fields(hint, table, f"{key}.")
        for field in dataclasses.fields(hint):
            needed = field.default is field.default_factory is dataclasses.MISSING
            if needed and field.name not in given:
                raise ValueError(f"needs the setting `{field.name}`")
        return hint(**given)

    def _path(self, value: object) -> Path:
        text = str(value) if isinstance(value, Path) else _scalar(str, value)
        if not text or "\0" in text:
            raise ValueError("must name a file or folder")
        # os.path's version leaves an unknown ~user as it is, where pathlib's raises.
        path = Path(os.path.expanduser(text))  # noqa: PTH111
        return (self.file.parent / path if self.file else path).absolute()


def _scalar(kind: type, value: object) -> Any:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        given = _NESTED.get(type(value), repr(value))
        raise ValueError(f"must be {_KINDS[kind]}, not {given}") from None
