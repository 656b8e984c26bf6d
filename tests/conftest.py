import itertools
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support import Daemon, Server

pytest_plugins = ["tests.databases"]
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def clean_environment(tmp_path, monkeypatch):
    """No test touches the user's own state folder, cluster or proxy."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg"))
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def daemons():
    started = []
    yield started
    for daemon in reversed(started):
        if daemon.process:
            daemon.kill()
            print(f"--- {daemon.log_file.name}\n{daemon.log}")
    assert not [daemon.log_file for daemon in started if "Traceback" in daemon.log]


@pytest.fixture
def start_server(tmp_path, daemons):
    def start(*flags):
        daemons.append(Server(tmp_path / f"server{len(daemons)}", *flags))
        return daemons[-1].start()

    return start


@pytest.fixture
def start_daemon(tmp_path, daemons):
    """start_daemon("client", "--site", ...) runs any `glideway` command in the background."""
    numbers = itertools.count()

    def start(*arguments, **options):
        daemons.append(
            Daemon(tmp_path / f"{arguments[0]}{next(numbers)}.log", arguments, **options)
        )
        return daemons[-1].start()

    return start
