import pytest


@pytest.fixture
def adapter(system, tmp_path):
    """The adapter that reads the test module's `system`, a stand-in."""
    return system.adapter(tmp_path)
