import asyncio
import threading
from contextlib import asynccontextmanager
from functools import partial

import pytest

from headway.exceptions import DeadlineExceeded
from headway.hosting.tokenizer_pool import INLINE_BYTES, LARGE_BYTES, TokenizerPool
from headway.urgency import Urgency

NORMAL, URGENT = Urgency(), Urgency(priority=-10)
SMALL, MEDIUM, LARGE = INLINE_BYTES, LARGE_BYTES, LARGE_BYTES + 1


@asynccontextmanager
async def lanes_busy_with_a_large_body():
    pool, release = TokenizerPool(), threading.Event()
    blocked = asyncio.create_task(pool.run(release.wait, NORMAL, size=LARGE))
    await asyncio.sleep(0)
    try:
        yield pool
    finally:
        release.set()
        await blocked


@pytest.mark.parametrize(("urgency", "size"), [(NORMAL, SMALL), (NORMAL, MEDIUM), (URGENT, LARGE)])
def test_a_large_body_holds_up_neither_smaller_nor_more_urgent_ones(urgency, size):
    async def scenario():
        async with lanes_busy_with_a_large_body() as pool:
            return await pool.run(lambda: "done", urgency, size=size)

    assert asyncio.run(scenario()) == "done"


def test_work_that_expires_in_its_queue_never_runs():
    ran = []

    async def scenario():
        async with lanes_busy_with_a_large_body() as pool:
            with pytest.raises(DeadlineExceeded):
                await pool.run(lambda: ran.append("late"), NORMAL.override(timeout=0), size=LARGE)
            await asyncio.sleep(
                0
            )  # the cancellation reaches the thread's queue on the loop's next turn
        await pool.run(lambda: ran.append("next"), NORMAL, size=LARGE)

    asyncio.run(scenario())
    assert ran == ["next"]


def test_a_thread_goes_by_priority_and_then_by_the_tenant_that_has_had_least():
    ran = []
    bulk = {"first": (10, "a"), "second": (10, "a"), "other": (10, "b"), "better": (1, "a")}

    async def scenario():
        pool = TokenizerPool()
        await asyncio.gather(
            *(
                pool.run(partial(ran.append, name), Urgency(p, tenant=tenant), size=MEDIUM)
                for name, (p, tenant) in bulk.items()
            )
        )

    asyncio.run(scenario())
    assert ran == ["first", "better", "other", "second"]
