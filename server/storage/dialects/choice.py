"""Loads the code for PostgreSQL only when it is used, since psycopg is an extra."""

from typing import TYPE_CHECKING

from glideway.common.config.postgres_url import PostgresUrl
from glideway.common.errors import ConfigError

if TYPE_CHECKING:
    from glideway.server.storage.dialects.postgres import PostgresDatabase


def require_psycopg() -> None:
    try:
        import psycopg  # noqa: F401
    except ImportError:
        raise ConfigError(
            "`database` needs psycopg; install it with: pip install 'glideway[postgres]'"
        ) from None


def open_postgres(url: PostgresUrl, *, migrate: bool, create: bool = True) -> "PostgresDatabase":
    require_psycopg()
    from glideway.server.storage.dialects.postgres import PostgresDatabase

    return PostgresDatabase(url, migrate=migrate, create=create)
