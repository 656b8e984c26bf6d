"""Reads the attributes of ClassAds. Users write most of a job's ad, so every value is checked."""

import math
from typing import Any

from classad2 import ClassAd, ClassAdException, ExprTree, Value

MAX_NUMBER = 10**12
MAX_TIMESTAMP = 10**11

_UNDEFINED = Value.Undefined
# What the bindings raise for a value that Python cannot hold, such as text that is not UTF-8.
UNREADABLE = (ValueError, OverflowError, ClassAdException)


def literal(ad: ClassAd, name: str) -> Any:
    """An attribute, unevaluated: `Value.Undefined` if it is absent, `Value.Error` if unreadable."""
    try:
        return ad[name]
    except KeyError:
        return Value.Undefined
    except UNREADABLE:
        return Value.Error


def value(ad: ClassAd, name: str, target: ClassAd | None = None) -> Any:
    """An attribute as `literal` gives it, but evaluated, with `target` as its TARGET."""
    try:  # not through `literal`: this runs some 40 times for each job
        found = ad[name]
        return found.eval(ad, target) if isinstance(found, ExprTree) else found
    except KeyError:
        return _UNDEFINED
    except UNREADABLE:
        return Value.Error


def as_number(found: object, limit: float = MAX_NUMBER) -> float | None:
    """The value if it is a number from 0 to `limit`, else None."""
    # Not isinstance: `undefined`, `error` and booleans are all ints to Python.
    if (type(found) is int or type(found) is float) and 0 <= found <= limit:
        return found
    return None


def number(ad: ClassAd, name: str, default: int = 0, limit: int = MAX_NUMBER) -> int:
    """An attribute, rounded up, or `default` if it is not a number from 0 to `limit`."""
    found = value(ad, name)
    if (type(found) is int or type(found) is float) and 0 <= found <= limit:  # as in `as_number`
        return math.ceil(found)
    return default


def timestamp(ad: ClassAd, name: str, default: int = 0) -> int:
    """An attribute in seconds since 1970, or `default` if it cannot be a time."""
    return number(ad, name, default, MAX_TIMESTAMP)


def text(ad: ClassAd, name: str) -> str:
    """An attribute if it is a string, else an empty one."""
    found = value(ad, name)
    return found if isinstance(found, str) else ""


def flag(ad: ClassAd, name: str) -> bool:
    """Whether an attribute is the boolean `true`."""
    return value(ad, name) is True


def expression(ad: ClassAd, name: str) -> str | None:
    """An attribute's expression as text, or None if the ad lacks it."""
    try:
        return repr(ad.lookup(name))
    except KeyError:
        return None
    except UNREADABLE:
        return "error"
