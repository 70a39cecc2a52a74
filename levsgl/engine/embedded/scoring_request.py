"""One engine call in progress."""

import math
import sys
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from itertools import chain
from typing import Any

import numpy as np

from levsgl.engine.base import CacheScope, ScoringOutput, ScoringPrompt, argsort_by_prefix
from levsgl.engine.embedded.radix_cache import RadixTreeNode
from levsgl.errors import EngineError, LevsglError, get_first_line
from levsgl.protocol.layer_output import LayerOutput


class ScoringRequest:
    """Its future stays pending until the end, so that the caller can always cancel it."""

    def __init__(
        self,
        prompts: Sequence[ScoringPrompt],
        scope: CacheScope,
        longrope_threshold: int | None = None,
        *,
        is_pin: bool = False,
    ) -> None:
        self.prompts, self.scope, self.is_pin = prompts, scope, is_pin
        self.future: Future[Any] = Future()
        """Its result is `output`, or for a pin the function that releases it."""
        self._max_short_length = longrope_threshold or sys.maxsize
        indices = argsort_by_prefix(prompts)
        if longrope_threshold:
            indices.sort(key=lambda index: self.is_long_context(prompts[index]))
        self.pending_indices = deque(indices)
        self.output = ScoringOutput([[] for _ in prompts], [0] * len(prompts))
        self.max_prompt_length = max(prompt.length for prompt in prompts)
        prefix_lengths = {id(prompt.prefix): len(prompt.prefix) for prompt in prompts}
        self.remaining_token_count = sum(prefix_lengths.values()) + sum(
            len(prompt.suffix) for prompt in prompts
        )
        """An estimate of the tokens left to compute."""
        self.last_node: RadixTreeNode | None = None
        """The node that it has reached, to which it holds a reference."""

    def is_long_context(self, prompt: ScoringPrompt) -> bool:
        """Whether `prompt` takes LongRoPE's long factors, and shares nothing with shorter ones."""
        return prompt.length > self._max_short_length

    def record_output(self, index: int, output: LayerOutput) -> None:
        self.output.logprobs[index] = output.logprobs
        if output.hidden_state is not None:
            self.output.hidden_states[index] = output.hidden_state

    def set_result(self, result: object) -> bool:
        """Resolve the future with `result`. Returns False if the caller has cancelled it."""
        if is_active := self.future.set_running_or_notify_cancel():
            self.future.set_result(result)
        return is_active

    def return_output(self) -> None:
        if all(map(math.isfinite, chain.from_iterable(self.output.logprobs))) and all(
            np.isfinite(hidden_state).all() for hidden_state in self.output.hidden_states.values()
        ):
            self.set_result(self.output)
        else:
            self.set_error(EngineError("the model gave a non-finite logprob; try dtype='float32'"))

    def set_error(self, error: Exception) -> None:
        if not isinstance(error, LevsglError):
            cause, error = error, EngineError(f"the model failed: {get_first_line(error)}")
            error.__cause__ = cause
        if not self.future.done() and self.future.set_running_or_notify_cancel():
            self.future.set_exception(error)


def group_by_partition(requests: Sequence[ScoringRequest]) -> dict[str, list[ScoringRequest]]:
    partitions: dict[str, list[ScoringRequest]] = {}
    for request in requests:
        partitions.setdefault(request.scope.cache_salt, []).append(request)
    return partitions
