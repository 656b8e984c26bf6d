"""The saved states of the wait predictors."""

from collections.abc import Iterator, Sequence

from glideway.server.storage.dialects.base import Database

Row = tuple[str, str, bytes, bytes | None]  # a site, a partition, and its two predictors' states


def load(database: Database) -> Iterator[Row]:
    return database.stream(
        "SELECT site, partition, predictors.state, account_predictors.state"
        " FROM predictors LEFT JOIN account_predictors USING (site, partition)"
    )


def save(database: Database, rows: Sequence[Row]) -> None:
    for *place, state, account in rows:
        database.replace("predictors", "site partition", "state", (*place, state))
        if account:
            database.replace("account_predictors", "site partition", "state", (*place, account))
