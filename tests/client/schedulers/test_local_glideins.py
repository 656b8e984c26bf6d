import tempfile
from pathlib import Path

import pytest
from msgspec.structs import replace

from glideway.client.schedulers.local.adapter import Local
from glideway.client.schedulers.local.settings import LocalSettings
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import State
from glideway.common.errors import RejectedError
from glideway.common.messages.glideins import Shape
from glideway.common.runner import Runner
from tests.client.schedulers.launches import ODD_NAME, launch, logs, queued
from tests.support import eventually


@pytest.fixture
def local(tmp_path):
    settings = ClientSettings(
        state_dir=tmp_path, tables={"local": LocalSettings(cpus=1, memory=1000)}
    )
    local = Local(settings, Runner(10))
    yield local
    local.queue.cancel(job.id for job in local.queue.read()[1])
    eventually(lambda: not local.queue.is_active())


def test_a_glideins_life(local, tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "leak")
    glideins = launch(tmp_path / ODD_NAME, 'pwd -P; echo "err$SECRET" >&2; sleep 600', count=3)
    local.submit(glideins)
    eventually(lambda: logs(glideins) == [f"{Path(tempfile.gettempdir()).resolve()}\nerr\n"])
    started, second, third = queued(local, glideins)
    assert started.started_at >= started.submitted_at > second.started_at == 0

    local.cancel_pending([replace(started, state=State.IDLE), third])
    local.remove([replace(second, label="glideway.other"), third])
    assert queued(local, glideins) == [started, second]
    local.remove([started, second])
    eventually(lambda: not queued(local, glideins))


@pytest.mark.parametrize("options", [{"shape": Shape(2)}, {"submit_arguments": ["-x"]}])
def test_refusals(local, tmp_path, options):
    with pytest.raises(RejectedError):
        local.submit(launch(tmp_path, **options))
    assert not local.read(None).jobs
