"""Keeps a bug in an adapter from ending the client."""

import contextlib
import logging
from collections.abc import Iterator

from glideway.common.errors import GlidewayError, SchedulerError

log = logging.getLogger(__name__)


@contextlib.contextmanager
def calling(hook: str, expected: type[GlidewayError] = SchedulerError) -> Iterator[None]:
    """Turns whatever an adapter's method raises into SchedulerError: its effect is unknown.

    An `expected` error passes as it is. An unforeseen error's text may name a user, so only the
    client's log gets it.
    """
    try:
        yield
    except expected:
        raise
    except GlidewayError as error:
        raise SchedulerError(str(error)) from None
    except Exception as error:
        log.error("the adapter's `%s` raised %r", hook, error)
        log.debug("it came from here", exc_info=True)
        raise SchedulerError(
            f"the adapter's `{hook}` failed with {type(error).__name__}; see the client's log"
        ) from None
