"""Keeps the prompts in flight within a scheduler's `--max-queued-requests`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class QueueLimiter:
    """A first-in, first-out semaphore whose holders take several permits each."""

    def __init__(self) -> None:
        self._in_flight_count = 0
        self._admission_lock = asyncio.Lock()
        self._release_event = asyncio.Event()

    @asynccontextmanager
    async def reserve_slots(self, prompt_count: int, limit: int | None) -> AsyncIterator[None]:
        """Wait until `prompt_count` more prompts fit within `limit`, or none is in flight."""
        async with self._admission_lock:
            while limit and self._in_flight_count and self._in_flight_count + prompt_count > limit:
                self._release_event.clear()
                await self._release_event.wait()
            self._in_flight_count += prompt_count
        try:
            yield
        finally:
            self._in_flight_count -= prompt_count
            self._release_event.set()
