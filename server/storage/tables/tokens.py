"""The hashes of the tokens, and a count of their changes."""

from typing import Any

from glideway.server.storage.dialects.base import Database

_COUNT_CHANGE = "UPDATE token_version SET changes = changes + 1"


def insert(database: Database, name: str, role: str, digest: str, created: float) -> bool:
    """Adds a token, unless the name has one. Returns whether it did."""
    statement = "INSERT INTO tokens VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
    if added := database.execute(statement, (name, role, digest, created)).rowcount > 0:
        database.execute(_COUNT_CHANGE)
    return added


def delete(database: Database, name: str) -> None:
    database.execute("DELETE FROM tokens WHERE name = ?", (name,))
    database.execute(_COUNT_CHANGE)


def rows(database: Database) -> list[Any]:
    """Returns the digest, name, role and time of creation of each token, in order of name."""
    query = "SELECT digest, name, role, created FROM tokens ORDER BY name"
    return database.execute(query).fetchall()


def version(database: Database) -> int:
    return int(database.value("SELECT changes FROM token_version"))
