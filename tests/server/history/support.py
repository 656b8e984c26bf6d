import time

from glideway.server.history import pruning
from glideway.server.history.keeper import Keeper
from glideway.server.history.rolling import roll_some
from glideway.server.settings import ServerSettings
from glideway.server.storage.store import SiteRecord
from glideway.server.storage.tables import reports


def add(store, site, sent, received=None):
    entries = [(SiteRecord(site, each), each) for each in sent]
    return store.append(entries, time.time() if received is None else received)


def tidy(store, **settings):
    """Does all that a server with these settings would do to the history now."""
    keeper = Keeper(ServerSettings(**settings), store)
    while keeper.step(store):
        pass
    return keeper


def roll_all(store, now=1e11):
    with store.transaction() as database:
        while sites := reports.waiting_sites(database, 1e11, 1e11, 100):
            for site in sites:
                roll_some(database, site, now)


def expire_all(store):
    with store.transaction() as database:
        while pruning.expire_reports(database, 1e11, 1e11):
            pass
