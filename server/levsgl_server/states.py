"""One caller's pinned states, by id. Used only from the event loop."""

import asyncio
import secrets
from dataclasses import dataclass
from functools import partial

from pydantic import BaseModel, Field

from levsgl.errors import QuotaError, StateNotFoundError
from levsgl.pinning import Pinned, apin_state
from levsgl.program.engine_answerer import EngineAnswerer
from levsgl.protocol.options import RequestOptions
from levsgl.protocol.request import Effort, StateBody


class PinRequest(StateBody):
    ttl_seconds: float = Field(
        600, gt=0, le=86_400, strict=True, description="Renewed by each use."
    )
    x_effort: Effort = "high"


class PinResponse(BaseModel):
    id: str
    tokens: int
    ttl_seconds: float


@dataclass
class _StateEntry:
    pinned_state: Pinned
    ttl_seconds: float
    expiry_timer: asyncio.TimerHandle


class PinnedStateStore:
    def __init__(self, max_state_count: int, max_token_count: int | None) -> None:
        self._max_state_count = max_state_count
        self._entries: dict[str, _StateEntry] = {}
        self._max_token_count = max_token_count
        self._pin_lock = asyncio.Lock()

    async def add_state(self, decider: EngineAnswerer, request: PinRequest) -> PinResponse:
        """Pin `request.state` and return its id, or raise `QuotaError` before any model work."""
        async with self._pin_lock:
            if len(self._entries) >= self._max_state_count:
                raise QuotaError(
                    f"this key may pin {self._max_state_count} states at once; delete one first"
                )
            pinned_token_count = sum(entry.pinned_state.tokens for entry in self._entries.values())
            pinned_state = await apin_state(
                decider,
                request.state,
                RequestOptions(request.x_effort),
                partial(self._check_token_quota, pinned_token_count),
            )
        state_id, ttl_seconds = f"state_{secrets.token_hex(16)}", request.ttl_seconds
        self._entries[state_id] = _StateEntry(
            pinned_state, ttl_seconds, self._schedule_expiry(state_id, ttl_seconds)
        )
        return PinResponse(id=state_id, tokens=pinned_state.tokens, ttl_seconds=ttl_seconds)

    def renew_state(self, state_id: str) -> Pinned:
        """Restart the TTL of `state_id`, and return its pinned state."""
        entry = self._get_entry(state_id)
        entry.expiry_timer.cancel()
        entry.expiry_timer = self._schedule_expiry(state_id, entry.ttl_seconds)
        return entry.pinned_state

    def remove_state(self, state_id: str) -> None:
        entry = self._get_entry(state_id)
        del self._entries[state_id]
        entry.expiry_timer.cancel()
        entry.pinned_state.close()

    def remove_all_states(self) -> None:
        for state_id in list(self._entries):
            self.remove_state(state_id)

    def _check_token_quota(self, pinned_token_count: int, token_count: int) -> None:
        if self._max_token_count is None:
            return
        if token_count > (free_token_count := self._max_token_count - pinned_token_count):
            raise QuotaError(
                f"the state has {token_count:,} tokens, and the quota has {free_token_count:,} left"
            )

    def _get_entry(self, state_id: str) -> _StateEntry:
        if state_id not in self._entries:
            raise StateNotFoundError(
                "no pinned state has this id: it expired or was deleted; pin it again"
            )
        return self._entries[state_id]

    def _schedule_expiry(self, state_id: str, ttl_seconds: float) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(ttl_seconds, self.remove_state, state_id)
