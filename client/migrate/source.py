"""Reads a pyglidein file, and explains each key that the conversion did not use."""

import ast
import configparser
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from glideway.client.migrate.slips import slips_in_line, with_plain_spaces
from glideway.common.config.loader import read_text
from glideway.common.errors import ConfigError

SECTIONS = (
    *("Mode", "Glidein", "Cluster", "SubmitFile"),
    *("StartdChecks", "StartdLogging", "CustomEnv"),
)
# Comment lines. An indented scheduler directive is not one: it continues the value above it, as
# it did for pyglidein on Python 2.
_COMMENT = re.compile(r"^(?![ \t]+#(?:PBS|SBATCH|BSUB|\$) +-)[ \t]*[#;].*", re.MULTILINE)
_SECRET = re.compile(
    r"(?:passw|secret|token|credential|(?:[_-]|api)key|[_-]pass)"
    r"\w{0,30}(?<!file)(?<!dir)(?<!path)(?:\s*[=:]|\s+['\"\w])"
    r"|://[^/\s]*@|signature=|bearer\s",
    re.IGNORECASE,
)

_NEVER_READ = "pyglidein never read it"
_COUNTED = (
    "the client reads the queue itself; `max_total` counts waiting and running glideins, so raise "
    "it if this counted only running ones, and add other jobs that it counted to `other_pilots`"
)
_CLEANED = "each glidein removes its own scratch folder; delete pyglidein's old ones by hand"
_UNUSED = "it had no effect with this scheduler and these sizes; nothing to do"
_NO_FILE = "the client names its own job scripts; nothing to do"
_NOT_PRINTED = "secrets are never printed; keep it in the file that `secrets_file` names"
_UNUSED_IN_PARTITION = (
    *("mem_per_core", "partition", "node_property", "set_gpu_req"),
    *("pmem_only", "pvmem", "vmem_only", "mem_only"),
    *(f"whole_node_{name}" for name in ("cpus", "memory", "disk", "gpus")),
    *(f"max_{name}_per_job" for name in ("cpus", "memory", "disk", "gpus")),
)
_UNUSED_IN_SUBMIT_FILE = (
    *("local_dir", "custom_footer", "log", "env_wrapper_name"),
    *("gpu_submit", "mem_safety_scale", "mem_scale", "ref_host"),
)
_REASONS = {
    "Mode": {"debug": "every glidein's output is kept, in `log_dir`"},
    "Glidein": {
        "address": "with `ssh_state`, the client contacts no server; nothing to do",
        "uuid": "`site` and the token identify the client, so its Graphite paths will change",
        "tarball": "Glideway cannot use pyglidein's archive; set `tarball` to an HTCondor release",
        "executable": f"{_NEVER_READ} in this section; a script of your own is `start_script`",
        "loc": "it only said where pyglidein's `tarball` was; nothing to do",
        "glidein_script": "[SubmitFile] executable ran in its place, and is now `start_script`",
    },
    "Cluster": {
        "user": "the client counts the glideins of the account that runs it; nothing to do",
        "os": f"{_NEVER_READ}; set `os` only to turn away jobs that ask for another system",
        "cvmfs": f"{_NEVER_READ}; each node is checked",
        "running_cmd": _COUNTED,
        "idle_cmd": "the client counts its waiting glideins itself; nothing to do",
        "mma_cmd": "the client works out idle times itself; nothing to do",
        "max_disk": f"{_NEVER_READ}; the limit on disk comes from max_disk_per_job",
        "max_running_jobs": f"{_NEVER_READ}; lower `max_total` if you want this cap",
        "cleanup": _CLEANED,
        "dir_cleanup": _CLEANED,
        **dict.fromkeys(_UNUSED_IN_PARTITION, _UNUSED),
    },
    "SubmitFile": {
        "filename": _NO_FILE,
        "sbatch": f"{_NEVER_READ}; nothing to do",
        "requirements": f"{_NEVER_READ}; to apply it, add a line to `directives`",
        "custom_end": "nothing runs after the worker, which removes its own scratch folder; "
        "other last steps need a `start_script`",
        **dict.fromkeys(_UNUSED_IN_SUBMIT_FILE, _UNUSED),
    },
    "StartdLogging": {
        **dict.fromkeys(("url", "bucket"), "send_startd_logs is off; to upload, add [glideins.s3]"),
        **dict.fromkeys(("access_key", "secret_key"), _NOT_PRINTED),
    },
}
_OVERRIDABLE = (
    *("submit_command", "max_total_jobs", "max_idle_jobs", "limit_per_submit", "walltime_hrs"),
    *("prioritize_jobs", "cpu_only", "gpu_only", "whole_node", "group_jobs"),
    *(f"min_{name}_per_job" for name in ("cpus", "memory", "disk", "gpus")),
)


@dataclass(frozen=True)
class Note:
    """A message to the admin about one key of the old file."""

    key: str  # as "[Section] key"
    text: str
    todo: bool = False  # the admin must act before the first start

    def __str__(self) -> str:
        return f"{'TODO' if self.todo else 'Note'}: {self.key}: {self.text}"


class PyglideinFile:
    """A parsed pyglidein file. It records which keys were read, and collects the notes."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.notes: list[Note] = []
        self.sections: dict[str, dict[str, str]] = {}
        self.handled: set[tuple[str, str]] = set()
        parser = _parse(file)
        for written in parser.sections():
            name = next((s for s in SECTIONS if s.lower() == written.strip().lower()), written)
            for key, value in parser[written].items():
                ours = key if name == "CustomEnv" else key.lower()
                plain, odd = with_plain_spaces(value)
                self.sections.setdefault(name, {})[ours] = plain.strip(" ").replace("%%", "%")
                if odd:
                    fixed = "odd spaces are now plain, and invisible marks are removed"
                    self.note(f"[{name}] {ours}", f"had {', '.join(odd)}; {fixed}")
                if (name, ours) != (written, key):
                    self.note(
                        f"[{written}] {key}",
                        f"pyglidein ignored this spelling; it is read as [{name}] {ours}",
                    )
            self.sections.setdefault(name, {})

    def __getitem__(self, name: str) -> "IniSection":
        return IniSection(self, (name,))

    def partition(self, name: str) -> "IniSection":
        """A partition's section, which falls back on [Cluster] for the keys that it lacks."""
        return IniSection(self, (name, "Cluster"))

    def note(self, key: str, text: str, *, todo: bool = False) -> None:
        self.notes.append(Note(key, text, todo))

    def left_over(self) -> Iterator[tuple[str, str]]:
        """The (section, key) pairs that were neither read nor given a note."""
        for name, keys in self.sections.items():
            yield from ((name, key) for key in keys if (name, key) not in self.handled)


@dataclass(frozen=True)
class IniSection:
    """Typed access to one section. Reading a key marks it as converted.

    Errors never quote a value, because it may be a secret.
    """

    source: PyglideinFile
    names: tuple[str, ...]  # the sections in which to look for a key, in order

    def __contains__(self, key: str) -> bool:
        return key in self.source.sections.get(self._section_of(key), {})

    def note(self, key: str, text: str, *, todo: bool = False) -> None:
        self.source.handled.add((self._section_of(key), key))
        self.source.note(f"[{self._section_of(key)}] {key}", text, todo=todo)

    def refuse(self, key: str, problem: str) -> ConfigError:
        """Returns an error about a key, for the caller to raise."""
        return ConfigError(f"{self.source.file}: [{self._section_of(key)}] {key} {problem}")

    def value(self, key: str, default: object = None) -> object:
        """The value as pyglidein read it: a Python literal if it is one, or else text."""
        if key not in self:
            return default
        self.source.handled.add((self._section_of(key), key))
        text = self.source.sections[self._section_of(key)][key]
        try:
            with warnings.catch_warnings(action="ignore"):
                value = ast.literal_eval(text)
            str(value).encode()  # fails if an escape such as \ud800 gave invalid text
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return text
        return value

    def lines(self, key: str) -> list[str]:
        """The value's lines. Any that look like a secret are left out, with a TODO."""
        value = self.value(key, "")
        text = value if isinstance(value, str) else self.source.sections[self._section_of(key)][key]
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        safe = [line for line in lines if not _SECRET.search(f"{key}={line}")]
        if safe != lines:
            self.note(key, "a line may hold a secret, so it is left out; add it by hand", todo=True)
        for line in safe:
            for slip in slips_in_line(line):
                self.note(key, slip, todo=True)
        return safe

    def text(self, key: str) -> str:
        lines = self.lines(key)
        if len(lines) > 1:
            raise self.refuse(key, "must be one line; an indented line below it continues it")
        if re.search(r"\s[#;]", "".join(lines)):
            self.note(key, "a comment on the same line is part of the value; remove it", todo=True)
        return "".join(lines)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.value(key, default)
        if value is None:
            raise self.refuse(key, "is missing; add it")
        if isinstance(value, str) and re.fullmatch(r"\d{1,9}", value):
            return int(value)
        if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e12:
            raise self.refuse(key, "must be a plain number, with no unit")
        return value

    def whole(self, key: str, default: int | None = None) -> int:
        number = self.number(key, default)
        if number != int(number):
            self.note(key, f"is cut to the whole number {int(number)}")
        return int(number)

    def flag(self, key: str, default: bool = False, *, unless: str = "") -> bool:
        """A flag as pyglidein read it. `unless` says why it cannot have worked as true, if so."""
        value = self.value(key, default)
        if unless and str(value).lower() in ("false", "no", "off") and isinstance(value, str):
            self.note(key, f"is read as false; pyglidein took any text as true, and {unless}")
            return False
        if value and isinstance(value, str) and value.lower() not in ("true", "yes", "on"):
            advice = "if you meant False, write it so and migrate again"
            self.note(
                key,
                f"is read as true, because pyglidein took any text as true; {advice}",
                todo=True,
            )
        return bool(value)

    def _section_of(self, key: str) -> str:
        sections = self.source.sections
        return next((name for name in self.names if key in sections.get(name, {})), self.names[0])


class _Parser(configparser.ConfigParser):
    def optionxform(self, optionstr: str) -> str:
        return optionstr


def _parse(file: Path) -> configparser.ConfigParser:
    # Not strict: Python 2 merged repeated sections and keys, and real files rely on it.
    parser = _Parser(strict=False, interpolation=None, comment_prefixes=())
    try:
        parser.read_string(_COMMENT.sub("", read_text(file)))
    except configparser.MissingSectionHeaderError as error:
        problem = f"line {error.lineno} comes before any [section]; is this a pyglidein file?"
        raise ConfigError(f"{file}: {problem}") from None
    except configparser.ParsingError as error:
        line = error.errors[0][0]
        raise ConfigError(f"{file}: line {line} is neither `key = value` nor `[section]`") from None
    return parser


def note_left_overs(source: PyglideinFile, partitions: list[str]) -> None:
    """Adds a note for each key that was not converted: why not, and what to do instead."""
    for section, key in source.left_over():
        if section == "Cluster" and key in _OVERRIDABLE:
            reason = "every partition has its own value; nothing to do"
        elif section in partitions or section in SECTIONS:
            reasons = _REASONS.get("Cluster" if section in partitions else section, {})
            reason = reasons.get(key, f"{_NEVER_READ} here; if it is misspelt, fix it and retry")
        else:
            reason = (
                "pyglidein ignored this section; to use it, correct its name or add it to "
                "`partitions`, and migrate again"
            )
        source.note(f"[{section}] {key}", reason)
