"""Pins a state's tokens in the engine's cache."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

from levsgl.engine.base import ReleasePin
from levsgl.errors import StateNotFoundError, UnsupportedError
from levsgl.program.cancellation import CancellationToken
from levsgl.program.encoder import PromptEncoder
from levsgl.program.engine_answerer import EngineAnswerer
from levsgl.protocol.options import RequestOptions
from levsgl.protocol.request import Content, Effort, Questions, State, parse_state
from levsgl.protocol.response import Result


class Pinned:
    """A pinned state. Until `close`, every call and program on the same state finds it cached."""

    def __init__(
        self,
        answerer: EngineAnswerer,
        state: Content,
        effort: Effort,
        token_count: int,
        release_pin: ReleasePin,
    ) -> None:
        self.state = state
        self.effort = effort
        self.tokens = token_count
        self._answerer = answerer
        self._release_callbacks = [release_pin]
        self._owner_pid = os.getpid()

    def system_one(self, questions: Questions, **options: Any) -> Result:
        """Answer `questions` about the pinned state. `options` are those of the decider."""
        return self._answerer.system_one(self.state, questions, **self._resolve_options(options))

    async def asystem_one(self, questions: Questions, **options: Any) -> Result:
        """The async form of `system_one`."""
        return await self._answerer.asystem_one(
            self.state, questions, **self._resolve_options(options)
        )

    def _resolve_options(self, options: dict[str, Any]) -> dict[str, Any]:
        if not self._release_callbacks:
            raise StateNotFoundError("this pinned state has been released")
        return {"effort": self.effort, **options}

    def close(self) -> None:
        """Release the pin. Further calls, and calls in a forked child, have no effect."""
        if os.getpid() != self._owner_pid:
            return
        release_callbacks, self._release_callbacks = self._release_callbacks, []
        for release_pin in release_callbacks:
            release_pin()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def pin_state(
    answerer: EngineAnswerer,
    state: State,
    options: RequestOptions,
    cancellation: CancellationToken,
    check_token_count: Callable[[int], None] | None = None,
) -> Pinned:
    """Compute `state` at `options.effort`, and return its pin.

    `check_token_count` receives the pin's length before any model work, and may raise.
    """
    prompt_builder, engine = answerer.prompt_builder, answerer.engine
    if prompt_builder.format.layout == "questions_first":
        raise UnsupportedError("a state cannot be pinned when the questions come before it")
    content, scope = parse_state(state), answerer.get_cache_scope(options.effort)
    token_ids = PromptEncoder(prompt_builder, engine.max_prompt_length).encode_state(content)
    scopes = [scope._replace(effort="low"), scope] if scope.effort == "auto" else [scope]
    token_count = len(scopes) * len(token_ids)
    if check_token_count:
        check_token_count(token_count)
    with ExitStack() as stack:
        for scope in scopes:
            stack.callback(cancellation.wait_for_result(engine.pin(token_ids, scope)))
        return Pinned(answerer, content, options.effort, token_count, stack.pop_all().close)


async def apin_state(
    answerer: EngineAnswerer,
    state: State,
    options: RequestOptions,
    check_token_count: Callable[[int], None] | None = None,
) -> Pinned:
    """The async form of `pin_state`. A pin that completes after cancellation is released."""
    create_pin = partial(pin_state, answerer, state, options, check_token_count=check_token_count)
    return await answerer.worker_pool.run_cancellable(create_pin, options.timeout, Pinned.close)
