"""Reads the cluster's configuration with qconf, and tells from it what our account may use."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from glideway.common.runner import CommandError

MAX_HOSTS = 1000  # qconf asks the master once for each
Record = Mapping[str, str]  # one object as qconf prints it
_FIRST_KEYS = {"qname", "name", "pe_name", "group_name"}
_MISSING = re.compile(
    "does not exist|no resource quota set|can't resolve hostname|is not an execution host", re.I
)
_FILTER = re.compile(r"(users|projects|pes|queues|hosts)\s+(\{[^}]*\}|\S+)")


class User(NamedTuple):
    """Our account. `groups` has the primary group first, and is empty if they are unknown."""

    name: str
    groups: tuple[str, ...] = ()


class Rule(NamedTuple):
    """One `limit` line of a resource quota set."""

    place: tuple[int, int]  # of its set, and in its set
    filters: Mapping[str, str]  # such as {"users": "{*}"}
    amounts: Mapping[str, str]  # such as {"slots": "10"}


@dataclass
class Config:
    """What qconf told. A question that it leaves open has the answer None."""

    user: User
    queue_names: set[str] | None = None  # with those that have no hosts
    instances: dict[tuple[str, str], Record] = field(default_factory=dict)  # by queue and host
    hosts: dict[str, Record] = field(default_factory=dict)  # with "global"
    quota_sets: list[list[Rule]] = field(default_factory=list)
    environments: dict[str, Record] = field(default_factory=dict)
    projects: dict[str, Record] = field(default_factory=dict)
    host_groups: dict[str, Record] = field(default_factory=dict)
    access_lists: dict[str, Record] = field(default_factory=dict)
    _memberships: dict[str, bool | None] = field(default_factory=dict)

    def layers(self, queue: str, host: str) -> dict[str, Record]:
        """Returns the three objects that must all admit a job, by the word for each."""
        return {
            "queue": self.instances.get((queue, host), {}),
            "host": self.hosts.get(host, {}),
            "global host": self.hosts.get("global", {}),
        }

    def refusal(self, record: Record, allow: str = "user_lists") -> str:
        """Returns the setting of an object that surely shuts our account out, or ""."""
        if any(map(self.is_member, words(record, f"x{allow}"))):
            return f"x{allow}"
        if (lists := words(record, allow)) and any_of(map(self.is_member, lists)) is False:
            return allow
        projects = [self.projects.get(name, {}) for name in words(record, "projects")]
        return "projects" if projects and all(self.refusal(p, "acl") for p in projects) else ""

    def is_member(self, access_list: str) -> bool | None:
        """Returns whether our account is in an access list."""
        if (record := self.access_lists.get(access_list, {})).get("entries") is None:
            return None
        if access_list not in self._memberships:  # a list may name thousands
            self._memberships[access_list] = any_of(map(self._is_us, words(record, "entries")))
        return self._memberships[access_list]

    def _is_us(self, entry: str) -> bool | None:
        if not entry.startswith("@"):
            return fnmatchcase(self.user.name, entry)
        found = [fnmatchcase(group, entry[1:]) for group in self.user.groups]
        if not found or (any(found) and not found[0]):
            return None  # only some forks count an account's further groups
        return found[0]


def any_of(answers: Iterable[bool | None]) -> bool | None:
    """Like `any`, but None if that depends on an answer that is unknown."""
    found = set(answers)
    return True if True in found else None if None in found else False


def words(record: Record, key: str) -> frozenset[str]:
    """Returns the items of a setting that is a list."""
    return _split(record.get(key, ""))


@functools.lru_cache(maxsize=1024)
def _split(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"[^\s,]+", text)) - {"NONE"}


def complex_values(record: Record) -> dict[str, str]:
    """Returns the resources that a queue instance or a host defines."""
    return _pairs(record.get("complex_values", ""))


def read_config(
    run: Callable[..., str], user: User, hosts: Sequence[str], environment: str
) -> Config:
    """Reads the configuration in two to four calls. Bad text raises ValueError."""
    config = Config(user)
    asked = _each("-se", ["global", *hosts[:MAX_HOSTS]])
    output = _show(run, ["-sql", "-sq", "*@*", *asked])
    config.queue_names = set(re.findall(r"^\S+$", output.partition("qname ")[0], re.MULTILINE))
    for record in parse_records(output):
        if "qname" in record:
            config.instances[record["qname"], record.get("hostname", "")] = record
        elif "hostname" in record:
            config.hosts[record["hostname"]] = record
    if "global" not in config.hosts:
        raise ValueError("the output is cut off")
    config.quota_sets = parse_quota_sets(_show(run, ["-srqs"]))
    _read_named_objects(run, config, environment)
    return config


def _read_named_objects(run: Callable[..., str], config: Config, environment: str) -> None:
    """Adds the objects to which the queues, hosts and quotas refer."""
    records = [*config.instances.values(), *config.hosts.values()]
    filters = [rule.filters for rules in config.quota_sets for rule in rules]

    def named(*keys: str) -> set[str]:
        return {name for record in records for key in keys for name in words(record, key)}

    def groups(key: str) -> set[str]:
        return {name for each in filters for name in re.findall(r"@[^\s,}]+", each.get(key, ""))}

    asked = _each("-sp", sorted(pe for pe in named("pe_list") if fnmatchcase(pe, environment)))
    asked += _each("-sprj", sorted(named("projects"))) + _each("-shgrp", sorted(groups("hosts")))
    found = parse_records(_show(run, asked))
    config.environments = _by("pe_name", found)
    config.projects = _by("name", found)
    config.host_groups = _by("group_name", found)
    records += found
    lists = named("user_lists", "xuser_lists", "acl", "xacl") | {n[1:] for n in groups("users")}
    config.access_lists = _by("name", parse_records(_show(run, _each("-su", sorted(lists)))))


def _show(run: Callable[..., str], options: Sequence[str]) -> str:
    """Runs qconf for objects that need not exist, as those that a quota names, or a stale host."""
    try:
        return run("qconf", *options) if options else ""
    except CommandError as error:
        if error.code and _MISSING.search(error.stderr):
            return error.stdout
        raise


def _each(option: str, names: Iterable[str]) -> list[str]:
    return [word for name in names for word in (option, name)]


def _by(key: str, records: Iterable[Record]) -> dict[str, Record]:
    return {record[key]: record for record in records if key in record}


def _pairs(text: str) -> dict[str, str]:
    return dict(re.findall(r"([^\s,=]+)=([^\s,]*)", text))


def _unfolded(output: str) -> str:
    if output and (not output.endswith("\n") or output.endswith("\\\n")):
        raise ValueError("the output is cut off")
    return re.sub(r"\s*\\\n\s*", " ", output)


def parse_records(output: str) -> list[Record]:
    """Returns the objects that qconf printed. It puts nothing between those of two options."""
    records: list[dict[str, str]] = []
    for key, value in re.findall(r"^(\w+) +(.*)", _unfolded(output), re.MULTILINE):
        if not records or key in _FIRST_KEYS or key in records[-1]:
            records.append({})
        records[-1][key] = value.strip()
    return list(records)


def parse_quota_sets(output: str) -> list[list[Rule]]:
    """Returns the rules of each enabled set, from `qconf -srqs`."""
    sets = re.findall(r"^\{$(.*?)^\}$", _unfolded(output), re.MULTILINE | re.DOTALL)
    enabled = [text for text in sets if re.search(r"(?im)^\s*enabled +true", text)]
    return [
        [
            Rule((number, place), dict(_FILTER.findall(filters)), _pairs(amounts))
            for place, (filters, amounts) in enumerate(_limit_lines(text))
        ]
        for number, text in enumerate(enabled)
    ]


def _limit_lines(text: str) -> list[tuple[str, str]]:
    return re.findall(r"^ *limit(?: +name +\S+)?(.*) to (.*)", re.sub(", +", ",", text), re.M)
