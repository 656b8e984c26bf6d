"""Each site's planned downtimes."""

import msgspec

from glideway.common.messages.glideins import Downtime
from glideway.server.storage.dialects.base import Database


def load(database: Database) -> dict[str, list[Downtime]]:
    rows = database.execute("SELECT site, plans FROM downtimes")
    return {site: msgspec.json.decode(plans, type=list[Downtime]) for site, plans in rows}


def save(database: Database, site: str, plans: list[Downtime]) -> None:
    database.replace("downtimes", "site", "plans", (site, msgspec.json.encode(plans)))
