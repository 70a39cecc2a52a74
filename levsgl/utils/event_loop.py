"""Runs coroutines on one event loop, for callers on any thread."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any

from levsgl.errors import StoppedError


class LoopRunner:
    def __init__(self, name: str, loop: asyncio.AbstractEventLoop | None = None) -> None:
        """Without `loop`, it runs one on a thread called `name`."""
        self._pending_futures: set[Future[Any]] = set()
        self._is_closed = False
        self._loop = loop or asyncio.new_event_loop()
        self._thread = None
        if not loop:
            self._thread = threading.Thread(target=self._loop.run_forever, name=name, daemon=True)
            self._thread.start()

    def submit[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        if self._is_closed:
            coroutine.close()
            raise StoppedError("the decider is closed")
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        self._pending_futures.add(future)
        future.add_done_callback(self._pending_futures.discard)
        return future

    def close(self, release_resources: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Cancel pending work. On a loop of its own, run `release_resources` and stop."""
        if self._is_closed:
            return
        for future in self._pending_futures.copy():
            future.cancel()
        if self._thread:
            self.submit(release_resources()).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
        self._is_closed = True
