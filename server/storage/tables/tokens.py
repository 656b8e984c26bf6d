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


def replace(database: Database, name: str, digest: str, now: float, ends: float) -> None:
    """Gives a name a new token. The one that it has is kept among the replaced ones."""
    database.execute("DELETE FROM replaced_tokens WHERE ends < ?", (now,))
    database.execute(
        "INSERT INTO replaced_tokens"
        " SELECT name, role, digest, created, ? FROM tokens WHERE name = ?",
        (ends, name),
    )
    database.execute(
        "UPDATE tokens SET digest = ?, created = ? WHERE name = ?", (digest, now, name)
    )
    database.execute(_COUNT_CHANGE)


def delete(database: Database, name: str, *, only_replaced: bool = False) -> None:
    if not only_replaced:
        database.execute("DELETE FROM tokens WHERE name = ?", (name,))
    database.execute(_COUNT_CHANGE)
    if not database.has_first_format():
        database.execute("DELETE FROM replaced_tokens WHERE name = ?", (name,))


def rows(database: Database) -> list[Any]:
    """Returns the digest, name, role, time of creation and end of each token, in order of name."""
    query = "SELECT digest, name, role, created, NULL FROM tokens"
    if not database.has_first_format():
        query += " UNION ALL SELECT digest, name, role, created, ends FROM replaced_tokens"
    return database.execute(f"{query} ORDER BY name, created").fetchall()


def version(database: Database) -> int:
    return int(database.value("SELECT changes FROM token_version"))
