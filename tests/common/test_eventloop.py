import asyncio

import pytest

from glideway.common.eventloop import until_one_fails


async def tidy_up_slowly(done):
    try:
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(0.01)
        done.append(True)


async def fail():
    await asyncio.sleep(0)
    raise KeyError


def test_a_failure_is_raised_once_the_other_tasks_have_tidied_up():
    done = []
    with pytest.raises(KeyError):
        asyncio.run(until_one_fails(asyncio.sleep(0), tidy_up_slowly(done), fail()))
    assert done == [True]


def test_a_cancellation_waits_for_tasks_within_tasks():
    async def cancel():
        done = []
        inner = until_one_fails(asyncio.Event().wait(), tidy_up_slowly(done))
        outer = asyncio.create_task(until_one_fails(asyncio.Event().wait(), inner))
        for _ in range(5):  # so that every task has begun
            await asyncio.sleep(0)
        outer.cancel()
        await asyncio.wait([outer])
        return list(done)

    assert asyncio.run(cancel()) == [True]
