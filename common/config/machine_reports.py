"""The table [machine_reports], of a site and of the server.

See docs/integrations/machine-reports.md.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from glideway.common.config.loader import between
from glideway.common.config.units import HostPort, HttpUrl, Seconds
from glideway.common.messages.names import check_name


def _index(value: object) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,199}", str(value)):
        raise ValueError(f"{value!r} is no index name; use a-z, 0-9, . _ and -")
    return str(value)


@dataclass(frozen=True)
class MachineReportSettings:
    """How often machine reports are made, and where they are sent."""

    interval: Annotated[Seconds, between(1, 7 * 86400)] = 3600
    environment: Annotated[str, check_name] | None = None  # None is the site's name
    logstash: HostPort | None = None
    opensearch: HttpUrl | None = None
    index: Annotated[str, _index] = "glideway-machines"
    user: str | None = None
    password_file: Path | None = None
    ca_file: Path | None = None

    def __post_init__(self) -> None:
        if bool(self.user) != bool(self.password_file):
            raise ValueError("needs both `user` and `password_file`, or neither")
