import pytest

from tests.compatibility.pool import Server, Site
from tests.compatibility.versions import RELEASES, install_release


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    return install_release(request.param, tmp_path_factory.mktemp("release"))


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path / "server") as server:
        yield server


@pytest.fixture
def site(tmp_path, server):
    with Site(tmp_path / "site", server) as site:
        yield site
