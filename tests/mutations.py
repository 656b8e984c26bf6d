"""Seeded bad input: damaged text, and JSON that nearly fits a type."""

import re
import time

from msgspec import inspect

_WORDS = [b"", b"-1", b"0", b"1e999", b"nan", b"inf", b"9" * 30, b"9" * 5000, b"null", b"true"]
_WORDS += [b"[]", b"{}", b'""', b"1.5", b"99999", b"\\ud800", b"\\u0000", "²".encode()]
_SIGNS = [bytes([byte]) for byte in b"\0\xff\n\r\t \"'\\,:;=|%$*~-.()[]{}<>&"]
_JUNK = [None, True, -1, 1e308, 2**64, "", "\0", "x" * 3000, [], [[]], {}, {"": None}]
_NAMES = ["cedar", "cedar", "cedar", "main", "a b.c", "*", "Zürich\n", "\0"]


def mutate(chance, data):
    """One to three edits, most of which leave the rest readable."""
    for _ in range(chance.choice([1, 1, 2, 3])):
        spans = [m.span() for m in re.finditer(chance.choice([rb"\d+", rb"[\w.]+"]), data)]
        start, end = chance.choice(spans or [(0, 0)])
        at, lines = chance.randint(0, len(data)), data.splitlines(keepends=True) or [b""]
        line = chance.randrange(len(lines))
        edits = [data[:start] + chance.choice(_WORDS) + data[end:]] * 5 + [
            data[:at],
            data[:at] + chance.choice(_SIGNS) + data[at + chance.randrange(2) :],
            data[:start] + chance.choice(_SIGNS) + data[start:],
            b"".join(lines[:line] + lines[line + 1 :]),
            b"".join([*lines[:line], chance.choice(lines), *lines[line:]]),
        ]
        data = chance.choice(edits)
    return data


def nearly(chance, kind):
    """A value of a msgspec type, often at its limits, and now and then of another type."""
    if chance.random() < 0.004:
        return chance.choice(_JUNK)
    several = range(chance.randrange(3))
    match kind:
        case inspect.StructType(array_like=True):
            return [nearly(chance, field.type) for field in kind.fields]
        case inspect.StructType():
            given = [field for field in kind.fields if field.required or chance.random() < 0.6]
            return {field.encode_name: nearly(chance, field.type) for field in given}
        case inspect.UnionType():
            return nearly(chance, chance.choice(kind.types))
        case inspect.CollectionType():
            return [nearly(chance, kind.item_type) for _ in several]
        case inspect.TupleType():
            return [nearly(chance, each) for each in kind.item_types]
        case inspect.DictType():
            return {chance.choice(_NAMES): nearly(chance, kind.value_type) for _ in several}
        case inspect.IntType() | inspect.FloatType():
            return _number(chance, kind)
        case inspect.LiteralType():
            return chance.choice(kind.values)
        case inspect.StrType():
            return chance.choice(_NAMES)
        case inspect.BoolType():
            return chance.random() < 0.5
        case inspect.NoneType():
            return None
    return chance.choice(_JUNK)


def _number(chance, kind):
    is_float = isinstance(kind, inspect.FloatType)
    far = 1e308 if is_float else 2**63
    least = next((limit for limit in (kind.ge, kind.gt) if limit is not None), -far)
    most = far if kind.le is None else kind.le
    usual = [0, 1, 1, 2, 60, 4000, *([5e-324, time.time()] if is_float else [])]
    return chance.choice([n for n in [least, most, *usual] if least <= n <= most and n != kind.gt])
