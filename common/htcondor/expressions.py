"""Reads ClassAd expressions as text: their clauses, and the attributes that they refer to.

Nothing here evaluates an expression or loads HTCondor's bindings, and the time that it takes grows
only with the length of the text.
"""

import json
import re
from collections.abc import Callable, Iterable
from functools import lru_cache

Ad = dict[str, str]  # a ClassAd: each attribute's expression, by its name in lower case

_STRING = r'"(?:[^"\\]|\\.)*+"?'
_NAME = r"[A-Za-z_]\w*+|'(?:[^'\\]|\\.)*+'?"
_STRUCTURE = re.compile(rf"{_STRING}|{_NAME}|=\?=|&&|\|\||[?()\[\]{{}}]", re.ASCII | re.DOTALL)
# A name before `(` is a function's, and one before a single `=` is being defined.
_REFERENCE = re.compile(
    rf"{_STRING}|\d\w*+|(?:(my|target)\s*\.\s*)?({_NAME})(\s*(?:\(|=(?![=?!])))?",
    re.ASCII | re.DOTALL | re.IGNORECASE,
)
_LITERAL = re.compile(rf"{_STRING}|-?\d[\d.]*(?:e[+-]?\d+)?|true|false|undefined|error", re.I)
_KEYWORDS = frozenset(("true", "false", "undefined", "error", "is", "isnt", "my", "target"))
_OF_SHAPES = {
    *(f"target.{name}>=request{name}" for name in ("cpus", "memory", "disk", "gpus")),
    "time()+(target.maxruntime?:0)<my.glidewayretiretime",
    "time()<my.glidein_toretire",
}


@lru_cache(maxsize=1 << 14)
def clauses(expression: str) -> tuple[str, ...]:
    """The parts that `&&` joins, at any depth of parentheses. The whole is true if each part is."""
    tokens = list(_STRUCTURE.finditer(expression))
    closing, opened = {}, []
    for index, token in enumerate(tokens):
        if token[0] in ("(", "[", "{"):
            opened.append(index)
        elif token[0] in (")", "]", "}") and opened:
            closing[opened.pop()] = index
    found = []
    todo = [(0, len(tokens), 0, len(expression))]  # a range of tokens, and the same of characters
    while todo:
        first, last, start, end = todo.pop()
        outside, index = [], first  # the tokens that no bracket in the range encloses
        while index < last:
            outside.append(index)
            index = closing.get(index, index) + 1
        ands = [each for each in outside if tokens[each][0] == "&&"]
        if ands and not any(tokens[each][0] in ("||", "?") for each in outside):
            for each in reversed(ands):
                todo.append((each + 1, last, tokens[each].end(), end))
                last, end = each, tokens[each].start()
            todo.append((first, last, start, end))
        elif closing.get(first) == last - 1 and _encloses(
            tokens[first], tokens[last - 1], start, end
        ):
            todo.append((first + 1, last - 1, tokens[first].end(), tokens[last - 1].start()))
        else:
            found.append(expression[start:end].strip())
    return tuple(found)


def _encloses(opening: re.Match[str], closing: re.Match[str], start: int, end: int) -> bool:
    """Whether two tokens are parentheses around all the text from `start` to `end`."""
    around = opening.string[start : opening.end()] + opening.string[closing.start() : end]
    return "".join(around.split()) == "()"


def all_of(parts: Iterable[str]) -> str:
    """The expression that is true if each part is."""
    return " && ".join(f"({part})" for part in parts) or "true"


@lru_cache(maxsize=1 << 14)
def beyond_shape(expression: str) -> str:
    """A job's Requirements or a worker's START, less the clauses that comparing shapes settles.

    They read amounts and times that differ for nearly every job or slot, so that none would match
    alike.
    """
    parts = clauses(expression)
    return all_of(part for part in parts if "".join(part.lower().split()) not in _OF_SHAPES)


@lru_cache(maxsize=1 << 16)
def references(expression: str) -> frozenset[tuple[str, str]]:
    """The attributes that an expression names, as (scope, name). A scope is my, target or empty."""
    found = (
        (scope.lower(), name.strip("'").lower())
        for scope, name, follows in _REFERENCE.findall(expression)
        if name and not follows
    )
    return frozenset(each for each in found if each[1] not in _KEYWORDS)


@lru_cache(maxsize=1 << 16)
def names_in(expression: str) -> frozenset[str]:
    """The names of the attributes that an expression refers to, in either ad."""
    return frozenset(name for _, name in references(expression))


def project(lookup: Callable[[str], str | None], names: Iterable[str]) -> Ad:
    """The named attributes of an ad, and all of its attributes that these refer to in turn."""
    found, seen = {}, set(names)
    todo = list(seen)
    while todo:
        if (expression := lookup(name := todo.pop())) is not None:
            found[name] = expression
            if more := names_in(expression) - seen:
                seen |= more
                todo += more
    return dict(sorted(found.items()))


def asked_of_target(ads: Iterable[Ad]) -> set[str]:
    """The attributes that ads look for in those that they are matched with.

    Names that need quotes are left out, because no query can ask for them.
    """
    return {
        name
        for ad in ads
        for expression in ad.values()
        for scope, name in references(expression)
        if (scope == "target" or (not scope and name not in ad)) and name.isidentifier()
    }


def is_literal(expression: str) -> bool:
    return bool(_LITERAL.fullmatch(expression))


def to_literal(value: bool | float | str) -> str:
    """A value as an expression."""
    return json.dumps(value, ensure_ascii=False)
