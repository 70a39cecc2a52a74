"""The interface that pinning, diagnostics and the server require of a decider."""

from typing import Protocol, Self

from levsgl.calibration.profile import Profile
from levsgl.engine.base import CacheScope, Engine
from levsgl.program.cancellation import CancellationToken
from levsgl.program.worker_pool import WorkerPool
from levsgl.prompt.builder import PromptBuilder
from levsgl.protocol.request import Effort, Questions, State
from levsgl.protocol.response import Result


class EngineAnswerer(Protocol):
    """Answers requests on an engine that it exposes. `Decider` documents each member."""

    engine: Engine
    prompt_builder: PromptBuilder
    worker_pool: WorkerPool

    @property
    def model(self) -> str: ...

    def system_one(
        self, state: State, questions: Questions, *, timeout: float | None = None
    ) -> Result: ...

    async def asystem_one(
        self, state: State, questions: Questions, *, timeout: float | None = None
    ) -> Result: ...

    def respond(self, body: object, cancellation: CancellationToken | None = None) -> Result: ...

    def get_cache_scope(self, effort: Effort) -> CacheScope: ...

    def partitioned(self, name: str) -> Self: ...

    def with_profile(self, profile: Profile | None) -> Self: ...
