import asyncio
import queue
import threading

import pytest

import levsgl
from levsgl.program.worker_pool import WorkerPool


def test_result_completed_after_cancellation_is_released():
    has_started, can_return, released_results = threading.Event(), threading.Event(), queue.Queue()

    def wait_for_release_event(cancellation):
        has_started.set()
        can_return.wait(60)
        return cancellation

    async def cancel_call():
        task = asyncio.ensure_future(
            WorkerPool().run_cancellable(wait_for_release_event, None, released_results.put)
        )
        await asyncio.to_thread(has_started.wait, 60)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cancel_call())
    can_return.set()
    with pytest.raises(levsgl.StoppedError, match="cancelled"):
        released_results.get(timeout=60).raise_if_cancelled()


def test_closed_pool_raises_stopped_error():
    worker_pool = WorkerPool()
    worker_pool.close()
    with pytest.raises(levsgl.StoppedError, match="closed"):
        asyncio.run(worker_pool.run_cancellable(lambda _: None))
