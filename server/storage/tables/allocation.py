"""The part of allocation that outlasts a restart: the demand set by hand, and the standings."""

import msgspec

from glideway.common.allocation.standing import Standing
from glideway.common.messages.glideins import Demand
from glideway.server.storage.store import Store


def load_demand(store: Store) -> Demand | None:
    return msgspec.json.decode(_load(store, "demand"), type=Demand | None)


def save_demand(store: Store, demand: Demand) -> None:
    _save(store, "demand", demand)


def load_standings(store: Store) -> dict[str, Standing] | None:
    """Returns None if none were ever saved, as in a database of the first release."""
    return msgspec.json.decode(_load(store, "standings"), type=dict[str, Standing] | None)


def save_standings(store: Store, standings: dict[str, Standing]) -> None:
    _save(store, "standings", standings)


def _load(store: Store, name: str) -> bytes:
    with store.transaction() as database:
        return (
            database.value("SELECT body FROM allocation_state WHERE name = ?", (name,)) or b"null"
        )


def _save(store: Store, name: str, value: object) -> None:
    with store.transaction() as database:
        database.replace("allocation_state", "name", "body", (name, msgspec.json.encode(value)))
