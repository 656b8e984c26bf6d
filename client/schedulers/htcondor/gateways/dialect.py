"""`Dialect`, what differs between the types of gateway."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from glideway.client.schedulers.launch import Launch

Assignments = Iterable[tuple[str, str]]  # keys and values of a submit description


class Dialect(NamedTuple):
    """How one type of gateway is told what a glidein needs."""

    size: tuple[str, ...]  # templates for `Launch.directives`; `size_directives` replace them
    lines: Callable[[Launch], list[str]]  # the other lines; a site's `directives` override them
    combine: Callable[[Assignments], Assignments] = iter  # rewrites the size and the directives
