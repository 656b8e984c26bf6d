"""With a stand-in for the queue, which shows when it is open."""

import asyncio

from glideway.server.settings import ServerSettings
from glideway.server.sources.pulsar import consumer
from glideway.server.sources.pulsar.galaxy import read_job_conf
from tests.pulsar import write_job_conf


def test_a_queue_is_open_only_while_the_server_is_active(tmp_path, monkeypatch):
    events = []

    class EmptyQueue:
        def __init__(self, *_):
            events.append("opened")

        def take(self):
            return None

        def close(self):
            events.append("closed")

    async def until(event):
        async with asyncio.timeout(20):
            while event not in events:
                await asyncio.sleep(0.01)

    async def change_roles():
        active, settings = asyncio.Event(), ServerSettings(state_dir=tmp_path)
        task = asyncio.create_task(consumer.PulsarQueues(conf, settings, None, active).run())
        for change, event in ((active.set, "opened"), (active.clear, "closed")):
            await asyncio.sleep(0.2)  # time to act too early
            events.append("change")
            change()
            await until(event)
        task.cancel()

    monkeypatch.setattr(consumer, "SiteQueue", EmptyQueue)
    urls = {"it02": "pyamqp://u:p@127.0.0.1//pulsar/it02"}
    conf = read_job_conf(write_job_conf(tmp_path / "job_conf.yml", urls))
    asyncio.run(change_roles())
    assert events == ["change", "opened", "change", "closed"]
