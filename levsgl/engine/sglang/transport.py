"""The interface from the SGLang engine to a server: over HTTP, or inside its process."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from levsgl.engine.base import Prompt
from levsgl.engine.sglang.server_info import ServerInfo
from levsgl.errors import EngineError, EngineUnavailableError, LevsglError, TooManyTokensError

_RETRYABLE_STATUSES = (429, 500, 502, 503, 504)


class QueueFullError(EngineUnavailableError):
    """SGLang aborted a prompt because of `--max-queued-requests`."""


class SystemOneServerError(EngineError):
    """The URL is that of a System One server, and not of SGLang."""


class Transport(ABC):
    name: str
    server_info: ServerInfo
    """Set by `connect`, and updated when a restarted server has the same model and numerics."""

    @abstractmethod
    async def connect(self) -> None: ...

    @abstractmethod
    async def generate(
        self, prompts: Sequence[Prompt], fields: Mapping[str, Any], routing_key: int
    ) -> list[dict[str, Any]]:
        """Send one batched `/generate`. Calls with equal `routing_key` reach the same worker.

        With `return_hidden_states` in `fields`, each `meta_info` has its prompt's `hidden_states`.
        """

    @abstractmethod
    async def tokenize(self, text: str) -> list[int]: ...

    @abstractmethod
    async def close_session(self, session_id: str) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...


def build_request_error(status: int, message: str) -> LevsglError:
    """Return the error for a request that SGLang rejected or aborted with an HTTP `status`."""
    if status in _RETRYABLE_STATUSES:
        error_type = QueueFullError if "queue is full" in message else EngineUnavailableError
        return error_type(f"SGLang answered HTTP {status}: {message[:300]}")
    is_too_long = "is longer than" in message or "exceeds the" in message
    return (TooManyTokensError if is_too_long else EngineError)(f"SGLang refused: {message[:300]}")
