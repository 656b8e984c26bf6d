"""Checks the settings that become part of a worker's ClassAd: `attributes`, `start` and `cvmfs`."""

import math
import re
import sys
from collections.abc import Mapping

from glideway.common.messages.fields import MAX_NAME, MAX_TEXT

Attributes = dict[str, bool | int | float | str]

# These leave room for Glideway's own attributes and clauses within the limits of a WorkerProfile.
MAX_OWN_ATTRIBUTES = 80
MAX_OWN_START = 2000

# The names that neither a setting nor a health check may set, in lower case. Bash reads this
# pattern too, so it keeps to POSIX's extended syntax.
PROTECTED = "|".join(
    (
        "true|false|undefined|error|is|isnt|parent|my|target|currenttime",
        "glideway.*|glidein_todie|glidein_toretire|pyglidein_time_to_live|os",
        "start|requirements|rank|withinresourcelimits|maxjobretirementtime",
        "(total|totalslot|detected|child)?(cpus|memory|disk|gpus)|(assigned|available)gpus|gpus_.*",
        "machineresources|arch|opsys.*|condorversion|condorplatform",
        "name|machine|mytype|targettype|myaddress|addressv1|startdipaddr|authenticatedidentity",
        "state|activity|offline|lastheardfrom|mycurrenttime|daemonstarttime|updatesequencenumber",
        "slot(id|type|typeid|weight)|(partitionable|dynamic)slot|numdynamicslots",
        "capability|claimid.*|remote(user|owner)|daemonshutdown.*",
        # HTCondor would take these for the slot's own settings.
        "preempt|kill|suspend|continue|want_(suspend|vacate|hold.*)|is_owner|machinemaxvacatetime",
        "partitionable|backfill|name_prefix|slot_weight|consumption_.*|claim_worklife",
        "user|execute|startd_attrs|startd_exprs",
    )
)

_CVMFS_ALIASES = {
    "icecube.opensciencegrid.org": ["ICECUBE_CVMFS_Exists"],
    "oasis.opensciencegrid.org": ["OASIS_CVMFS_Exists"],
}
_QUOTED = re.compile(r"""("[^"\n]*"|'[^'\n]*')""")


def check_attributes(table: object) -> Attributes:
    """Returns a table of attributes, or raises ValueError if a worker could not advertise it."""
    if not isinstance(table, dict):
        raise ValueError('must be a table, such as { Region = "eu", HAS_AVX2 = true }')
    seen: dict[str, str] = {}
    for name, value in table.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or len(name) > MAX_NAME:
            raise ValueError(
                f"{name!r} is not an attribute's name; use up to {MAX_NAME} letters, digits and _"
            )
        if re.fullmatch(PROTECTED, name.lower()):
            raise ValueError(f"{name} is reserved for Glideway or HTCondor; choose another name")
        if (other := seen.setdefault(name.lower(), name)) != name:
            raise ValueError(f"{other} and {name} are the same attribute; remove one")
        _check_literal(name, value)
    return table


def _check_literal(name: str, value: object) -> None:
    if isinstance(value, str):
        # HTCondor's two syntaxes for ClassAds read a backslash differently.
        if not value.isprintable() or "\\" in value or len(value) > MAX_TEXT:
            raise ValueError(
                f"{name} must be one line of up to {MAX_TEXT} characters, without a backslash"
            )
    elif not isinstance(value, int | float):
        raise ValueError(f"{name} must be true, false, a number, or text in quotes")
    elif not (abs(value) < 2**63 if isinstance(value, int) else math.isfinite(value)):
        raise ValueError(f"{name} is {value}, which a ClassAd cannot hold; use a smaller number")


def merge(*tables: Mapping[str, bool | int | float | str]) -> Attributes:
    """Joins tables of attributes. A later value overrides, whatever the letter case of its name."""
    spelling: dict[str, str] = {}
    return {
        spelling.setdefault(name.lower(), name): value
        for table in tables
        for name, value in table.items()
    }


def check_start(value: object) -> str:
    """Returns a `start` setting on one line, or raises ValueError if it is not one expression."""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        raise ValueError("must be a ClassAd expression in quotes, such as 'TARGET.RequestCpus > 1'")
    if "\\" in value:
        raise ValueError("must not contain a backslash; in a pattern, write [.] to match a dot")
    if macro := re.search(r"\$\w*\(", value):
        raise ValueError(f"must not use a macro, {macro[0]}...); write the value itself")
    parts = _QUOTED.split(value)
    parts[::2] = [re.sub(r"\s+", " ", part) for part in parts[::2]]
    line = "".join(parts).strip()
    if len(line) > MAX_OWN_START or not line.isprintable():
        raise ValueError(f"must be at most {MAX_OWN_START} printable characters")
    _check_enclosed(" ".join(parts[::2]))
    if line and not _parses(line):
        raise ValueError(f"{line!r} is not a ClassAd expression; compare with == or =?=, not =")
    return line


def _check_enclosed(unquoted: str) -> None:
    """Refuses what would reach beyond the parentheses that START puts around the expression."""
    if re.search("[\"']", unquoted):
        raise ValueError("has a quote that is not closed on its line")
    if re.search(r"//|/\*|#", unquoted):
        raise ValueError("must not contain a comment; put it on a line above the setting")
    depth = 0
    for character in unquoted:
        depth += (character == "(") - (character == ")")
        if depth < 0:
            break
    if depth:
        raise ValueError("has parentheses that do not pair up")


def _parses(expression: str) -> bool:
    if sys.platform != "linux":  # HTCondor's bindings are installed only there
        return True
    from classad2 import ClassAdException, ExprTree

    try:
        ExprTree(f"({expression})")
    except (ClassAdException, ValueError):
        return False
    return True


def check_repository(value: object) -> str:
    """Returns the name of a CVMFS repository, or raises ValueError."""
    if not isinstance(value, str) or not re.fullmatch(r"\w[\w.-]{0,99}", value, re.ASCII):
        raise ValueError(
            f'{value!r} is not the name of a repository, such as "oasis.opensciencegrid.org"'
        )
    return value


def cvmfs_attributes(repository: str) -> list[str]:
    """The attributes that say whether a CVMFS repository works on a node."""
    return ["HAS_CVMFS_" + re.sub(r"\W", "_", repository), *_CVMFS_ALIASES.get(repository, [])]
