import tempfile
from pathlib import Path

import pytest
from msgspec.structs import replace

from glideway.client.schedulers.local.adapter import Local
from glideway.client.schedulers.local.model import JobSpec
from glideway.client.schedulers.local.queue import LocalQueue
from glideway.client.schedulers.local.settings import LocalSettings
from glideway.client.settings import ClientSettings
from glideway.client.snapshot import State
from glideway.common.errors import RejectedError
from glideway.common.messages.glideins import Shape
from glideway.common.messages.report import Resources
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
@pytest.mark.parametrize("method", ["submit", "test_submit"])
def test_refusals(local, tmp_path, options, method):
    with pytest.raises(RejectedError):
        getattr(local, method)(launch(tmp_path, **options))
    assert not local.read(None).jobs


def test_the_nodes_size_is_the_limit_even_for_a_job_that_was_queued_before(local, tmp_path):
    glidein = launch(tmp_path)
    assert local.test_submit(glidein) == "it fits the node"
    larger = LocalQueue(tmp_path, LocalSettings(cpus=2, memory=1000))
    for cpus in 1, 2:
        larger.submit(JobSpec(command=("true",), resources=Resources(cpus)), hold=True)
    snapshot = local.read(None)
    assert [bool(job.never_starts) for job in snapshot.jobs] == [False, True]
    assert {job.user for job in snapshot.jobs} == {local.account.name}
    limits = local.limits_for(glidein.kind, "ignored", snapshot)
    assert (limits.max_cpus.amount, limits.max_memory_mb.amount) == (1, 1000)
