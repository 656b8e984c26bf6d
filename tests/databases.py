"""Lets one suite test both databases. With `--postgres`, each state folder stands for a schema.

That holds for a Store in the test's own process, and for the commands that tests/support.py runs.
A folder that has an SQLite file already keeps it, and so does a test with the mark `sqlite`.
"""

from pathlib import Path

import pytest

from glideway.common.config.postgres_url import PostgresUrl
from glideway.server.settings import ServerSettings
from glideway.server.storage.store import Store
from tests import support
from tests.postgres import Postgres


def settings_of(store):
    """Returns settings that name the database of a store."""
    url = support.database_of(store.file.parent)
    return ServerSettings(state_dir=store.file.parent, database=url and PostgresUrl(url))


def pytest_addoption(parser):
    parser.addoption("--postgres", action="store_true", help="test on PostgreSQL, not on SQLite")


def pytest_configure(config):
    config.addinivalue_line("markers", "sqlite: is about SQLite's files, so --postgres omits it")
    config.addinivalue_line("markers", "postgres: is about PostgreSQL, so it needs --postgres")


def pytest_collection_modifyitems(config, items):
    other = "sqlite" if config.getoption("postgres") else "postgres"
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(other)])
    items[:] = [item for item in items if not item.get_closest_marker(other)]


@pytest.fixture(scope="session")
def postgres():
    """The run's PostgreSQL. A test that stops a database makes a `Postgres()` of its own."""
    with Postgres() as started:
        yield started


@pytest.fixture(scope="session", autouse=True)
def chosen_database(request):
    if not request.config.getoption("postgres"):
        yield
        return
    postgres, urls, open_store = request.getfixturevalue("postgres"), {}, Store.__init__

    def url_for(folder):
        if (Path(folder) / Store.FILE_NAME).exists():
            return None
        if str(folder) not in urls:
            urls[str(folder)] = postgres.new_url()
        return urls[str(folder)]

    def open_chosen(self, state_dir, url=None, **options):
        chosen = url or url_for(state_dir)
        open_store(self, state_dir, chosen and PostgresUrl(chosen), **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Store, "__init__", open_chosen)
        patch.setattr(support, "database_of", url_for)
        yield
