"""Splits a long table into pages. Its template is pager.html."""

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Page(NamedTuple, Generic[T]):
    """The rows of one page, which is `number` of `pages`."""

    rows: Sequence[T]
    number: int
    pages: int


def page_of(rows: Sequence[T], asked: str, size: int) -> Page[T]:
    """Returns the page with the number `asked`, or else the nearest one."""
    pages = max(1, math.ceil(len(rows) / size))
    number = min(pages, max(1, int(asked[:9]))) if asked.isdecimal() else 1
    return Page(rows[(number - 1) * size : number * size], number, pages)
