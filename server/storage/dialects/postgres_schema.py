"""Applies the migrations to PostgreSQL, and keeps count of the size of its data."""

import re
from collections import defaultdict

from glideway.server.storage.dialects.postgres_link import Link
from glideway.server.storage.migrations import MIGRATIONS, SQLITE_ONLY

FORMAT_TABLE = "glideway_format"  # its lock is the turn to write
SIZE_TABLE = "glideway_size"
_TYPES = {  # SQLite's words, and what means the same in PostgreSQL
    "INTEGER": "BIGINT",
    "REAL": "DOUBLE PRECISION",
    "BLOB": "BYTEA",
    "TEXT": 'TEXT COLLATE "C"',
    "AUTOINCREMENT": "",
    "WITHOUT ROWID": "",
}
_TYPE = re.compile(rf"\b({'|'.join(_TYPES)})\b")
_MIGRATION_LOCK = 0x676C6964  # of the advisory lock, since at first there is no table to lock
_ROW_BYTES = 160  # a row's header and its entries in two indexes, roughly


def read_format(link: Link) -> int:
    """Returns the format of the database, or 0 if it has none of our tables."""
    # to_regclass() would answer from a cache that waiting for an advisory lock does not renew.
    query = "SELECT 1 FROM pg_tables WHERE schemaname = current_schema() AND tablename = $1"
    if not link.execute(query, [FORMAT_TABLE]).fetchall():
        return 0
    return int(link.execute(f"SELECT format FROM {FORMAT_TABLE}").fetchall()[0][0])


def lock(link: Link) -> int:
    """Keeps others from writing or migrating until the transaction ends. Returns the format."""
    link.script(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
    if found := read_format(link):
        link.script(f"LOCK {FORMAT_TABLE} IN EXCLUSIVE MODE")
    return found


def migrate(link: Link, found: int) -> None:
    """Leads from the format `found` to this release's, in a transaction that has called `lock`."""
    if not found:
        link.script(
            f"CREATE TABLE {FORMAT_TABLE} AS SELECT 0 AS format;"
            f"CREATE TABLE {SIZE_TABLE} AS SELECT 0::bigint AS bytes"
        )
    for migration in MIGRATIONS[found:]:
        shared = ";".join(each for each in migration.split(";") if SQLITE_ONLY not in each)
        link.script(_TYPE.sub(lambda word: _TYPES[word[0]], shared))
    _count_sizes(link)
    link.script(f"UPDATE {FORMAT_TABLE} SET format = {len(MIGRATIONS)}")


def columns(link: Link) -> dict[str, dict[str, str]]:
    """Returns the tables that the migrations made, each with the types of its columns."""
    rows = link.execute(
        "SELECT relname::text, attname::text, typname::text FROM pg_class"
        " JOIN pg_namespace ON pg_namespace.oid = relnamespace"
        " JOIN pg_attribute ON attrelid = pg_class.oid JOIN pg_type ON pg_type.oid = atttypid"
        " WHERE nspname = current_schema() AND relkind = 'r' AND attnum > 0 ORDER BY 1, attnum"
    )
    ours = set(re.findall(r"(?:CREATE TABLE|RENAME TO) (\w+)", "".join(MIGRATIONS)))
    tables: dict[str, dict[str, str]] = defaultdict(dict)
    for table, column, kind in rows:
        if table in ours:
            tables[table][column] = kind
    return dict(tables)


def _count_sizes(link: Link) -> None:
    """Makes triggers keep the size of all rows in SIZE_TABLE.

    PostgreSQL's own sizes are those of files, which do not shrink when rows are deleted.
    """
    script = [f"UPDATE {SIZE_TABLE} SET bytes = 0"]
    for table, types in columns(link).items():
        lengths = (
            f'coalesce(octet_length("{name}"), 0)' if kind in ("text", "bytea") else "8"
            for name, kind in types.items()
        )
        size = f"SELECT coalesce(sum({_ROW_BYTES} + {' + '.join(lengths)}), 0) FROM"
        script += [
            f"UPDATE {SIZE_TABLE} SET bytes = bytes + ({size} {table})",
            f"DROP FUNCTION IF EXISTS {table}_size CASCADE",
            f"""CREATE FUNCTION {table}_size() RETURNS trigger LANGUAGE plpgsql AS $$
                DECLARE grown bigint := 0;
                BEGIN
                    IF TG_OP <> 'DELETE' THEN grown := ({size} added); END IF;
                    IF TG_OP <> 'INSERT' THEN grown := grown - ({size} removed); END IF;
                    IF grown <> 0 THEN UPDATE {SIZE_TABLE} SET bytes = bytes + grown; END IF;
                    RETURN NULL;
                END $$""",
        ]
        added, removed = "NEW TABLE AS added", "OLD TABLE AS removed"
        for event, rows in ("insert", added), ("delete", removed), ("update", f"{added} {removed}"):
            script.append(
                f"CREATE TRIGGER size_on_{event} AFTER {event} ON {table}"
                f" REFERENCING {rows} EXECUTE FUNCTION {table}_size()"
            )
    link.script(";".join(script))
