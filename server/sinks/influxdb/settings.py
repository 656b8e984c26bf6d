"""The table [influxdb] of the server's settings."""

from dataclasses import dataclass
from pathlib import Path

from glideway.common.config.units import HttpUrl


@dataclass(frozen=True)
class InfluxSettings:
    url: HttpUrl
    ca_file: Path | None = None
    database: str | None = None
    user: str | None = None
    password_file: Path | None = None
    org: str | None = None
    bucket: str | None = None
    token_file: Path | None = None

    def __post_init__(self) -> None:
        first = (self.database, self.user, self.password_file)
        second = (self.org, self.bucket, self.token_file)
        if not (self.database or all(second)) or (any(first) and any(second)):
            raise ValueError(
                "needs either `database` (InfluxDB 1.x) or `org`, `bucket` and `token_file` (2.x)"
            )
        if bool(self.user) != bool(self.password_file):
            raise ValueError("needs both `user` and `password_file`, or neither")
