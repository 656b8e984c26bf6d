"""What a sink must do. Backlog, retries and health are the forwarder's business."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from glideway.server.settings import ServerSettings
from glideway.server.storage.store import LoggedReport


class Sink(ABC):
    """Used by one thread. Methods may block for a bounded time, and raise SinkError.

    After an error the sink is closed, and is then sent all that it had not confirmed again.
    """

    settings_class: type | None = None  # the dataclass of its own table in the settings
    left_out = 0  # what the service refused, and no retry would mend
    _warning, _warn_until = "", 0.0

    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.standby = bool(settings.standby_for)  # then the store is stale, but for new reports

    @property
    def warning(self) -> str | None:
        """A fault that the sink is working around."""
        return self._warning if time.monotonic() < self._warn_until else None

    def warn(self, text: str, seconds: float = math.inf) -> None:
        self._warning, self._warn_until = text, time.monotonic() + seconds

    def end_warning(self) -> None:
        self._warn_until = 0

    @classmethod
    @abstractmethod
    def is_configured(cls, settings: ServerSettings) -> bool: ...

    @abstractmethod
    def send(self, reports: Sequence[LoggedReport]) -> None:
        """Passes on one or more reports, which come in the order of the log."""

    def confirm(self, sent: int) -> int:
        """The position up to which nothing needs sending again. Called about once a second."""
        return sent

    def close(self) -> None:  # noqa: B027
        """Drops connections and forgets what is unconfirmed. The sink may be used again."""
