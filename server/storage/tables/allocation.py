"""The part of allocation that outlasts a restart: the demand set by hand, and the standings."""

import msgspec

from glideway.common.allocation.standing import Standing
from glideway.common.messages.glideins import Demand
from glideway.server.storage.dialects.base import Database


def load_demand(database: Database) -> Demand | None:
    return msgspec.json.decode(_load(database, "demand"), type=Demand | None)


def save_demand(database: Database, demand: Demand) -> None:
    _save(database, "demand", demand)


def load_standings(database: Database) -> dict[str, Standing] | None:
    """Returns None if none were ever saved, as in a database of the first release."""
    return msgspec.json.decode(_load(database, "standings"), type=dict[str, Standing] | None)


def save_standings(database: Database, standings: dict[str, Standing]) -> None:
    _save(database, "standings", standings)


def _load(database: Database, name: str) -> bytes:
    return database.value("SELECT body FROM allocation_state WHERE name = ?", (name,)) or b"null"


def _save(database: Database, name: str, value: object) -> None:
    database.replace("allocation_state", "name", "body", (name, msgspec.json.encode(value)))
