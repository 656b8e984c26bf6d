"""Begins each line of the log with the site that it is about, if the client has several."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_site: ContextVar[str | None] = ContextVar("site", default=None)


@contextmanager
def about(site: str | None) -> Iterator[None]:
    """Names the site in what this block logs, and the tasks and threads that it starts."""
    token = _site.set(site)
    try:
        yield
    finally:
        _site.reset(token)


def add_site(record: logging.LogRecord) -> bool:
    """A filter for a handler of the log."""
    if site := _site.get():
        record.msg, record.args = f"{site}: {record.getMessage()}", None
    return True
