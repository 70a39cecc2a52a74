"""The health check, which runs a real request on the engine."""

import asyncio
import time

from levsgl.errors import LevsglError
from levsgl.program.engine_answerer import EngineAnswerer

_QUESTION = {"up": {"type": "noul", "instructions": "Is it up?"}}


class HealthCheck:
    """`/health` needs no key, so its callers share a result that is cached for 1 second."""

    def __init__(self, decider: EngineAnswerer) -> None:
        self._decider = decider.with_profile(None)
        self._lock = asyncio.Lock()
        self._last_check_time, self._is_ready = -1e9, False

    async def is_ready(self) -> bool:
        async with self._lock:
            if time.monotonic() - self._last_check_time > 1:
                try:
                    await self._decider.asystem_one("up", _QUESTION, timeout=30)
                    self._is_ready = True
                except LevsglError:
                    self._is_ready = False
                self._last_check_time = time.monotonic()
        return self._is_ready
