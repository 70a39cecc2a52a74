"""Runs synchronous programs on threads, for async callers."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from levsgl.errors import StoppedError
from levsgl.program.cancellation import CancellationToken
from levsgl.utils.process import check_owner_process

_MAX_WORKER_COUNT = 512


class WorkerPool:
    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(_MAX_WORKER_COUNT, thread_name_prefix="levsgl-program")
        self._owner_pid = os.getpid()

    async def run_cancellable[T](
        self,
        function: Callable[[CancellationToken], T],
        timeout: float | None = None,
        release_result: Callable[[T], None] | None = None,
    ) -> T:
        """Return the result of `function`, called on a worker with a token for `timeout` seconds.

        Cancelling the await cancels the token. If `function` still returns, its result is passed
        to `release_result`, because the caller never receives it.
        """

        def release_if_completed(future: Future[T]) -> None:
            if release_result and not future.cancelled() and not future.exception():
                release_result(future.result())

        check_owner_process(self._owner_pid)
        cancellation = CancellationToken(timeout)
        try:
            future = self._executor.submit(function, cancellation)
        except RuntimeError:
            raise StoppedError("the decider is closed") from None
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            cancellation.cancel()
            future.add_done_callback(release_if_completed)
            raise

    def close(self) -> None:
        """Reject further calls, without waiting for the running ones."""
        self._executor.shutdown(wait=False)
