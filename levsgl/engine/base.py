"""The interface that both engines implement."""

import atexit
import ctypes
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from levsgl.errors import UnsupportedError
from levsgl.protocol.layer_output import HiddenState, LayerOutputs
from levsgl.protocol.request import Effort
from levsgl.protocol.trace import CacheNode

type Tokens = tuple[int, ...]
type Prompt = tuple[Tokens, Tokens]
"""A shared prefix and a suffix."""


class ScoringPrompt(NamedTuple):
    """A prompt, and the token ids whose logprobs to return at its last position.

    The prompts of one fork hold the same `prefix` object, so a state is never copied per question.
    """

    prefix: Tokens
    suffix: Tokens
    label_token_ids: Tokens
    normalize_over_vocabulary: bool = False
    """Whether to normalize over the vocabulary instead of over `label_token_ids` alone."""
    return_hidden_state: bool = False

    @property
    def length(self) -> int:
        return len(self.prefix) + len(self.suffix)


class CacheScope(NamedTuple):
    """Work in different scopes never shares a cache entry."""

    cache_salt: str = ""
    effort: Effort = "high"
    """Effort "auto" runs every layer, and resumes from the exit where "low" has reached it."""
    exit_depth: int | None = None
    """The layer count of the exit, for the efforts "low" and "auto"."""
    captured_depths: tuple[int, ...] = ()
    """Earlier layers to read too, for each prompt with `return_hidden_state`."""


@dataclass(slots=True)
class ScoringOutput:
    """The result of `Engine.score`, with one entry for each prompt."""

    logprobs: list[list[float]]
    computed_token_counts: list[int]
    """A shared token is counted once, for one of the prompts that contain it."""
    hidden_states: dict[int, HiddenState] = field(default_factory=dict)
    """By prompt index, for the prompts with `return_hidden_state`."""
    captured_outputs: dict[int, LayerOutputs] = field(default_factory=dict)
    """By prompt index, for the scope's `captured_depths`."""


class GenerationOutput(NamedTuple):
    text: str
    computed_token_count: int
    meta_info: dict[str, Any]


type ReleasePin = Callable[[], None]


class Engine(ABC):
    """Methods are thread-safe and do not block. Cancelling a future drops its work."""

    max_prompt_length: int
    """The longest prompt, in tokens."""
    description: str
    """The engine and its settings, for logs and `repr`."""
    numerics = ""
    """The settings other than the weights that affect logprobs, such as the dtype."""
    legacy_numerics: str | None = None
    """The value that levsgl 0.1 stored as `numerics` for this engine, if it differs."""
    pin_capacity: int | None = None
    """The maximum total count of pinned tokens, or None if it is unlimited."""
    efforts: tuple[Effort, ...] = ("high",)
    """The efforts that it can run, given an exit depth."""
    layer_count: int | None = None
    """The model's depth if the engine can exit after any layer, and otherwise None."""
    can_resume = False
    """Whether effort "auto" reuses the layers that effort "low" has computed."""
    trained_exit_depth: int | None = None
    """The layer at which the model was trained to answer too."""
    served_exit_depth: int | None = None
    """The depth of the model on a separate server for low effort, if it is known."""
    hidden_state_error: str | None = None
    """Why it cannot return hidden states, with the remedy. None if it can."""

    @abstractmethod
    def score(self, rows: Sequence[ScoringPrompt], scope: CacheScope) -> Future[ScoringOutput]:
        """Return the label logprobs of each prompt in `rows`, cached within `scope`."""

    @abstractmethod
    def close(self) -> None:
        """Cancel pending work, and free the engine's memory and connections."""

    def pin(self, tokens: Tokens, scope: CacheScope) -> Future[ReleasePin]:
        """Compute `tokens` and hold them in the cache until the returned function is called."""
        raise UnsupportedError("this model runs without a cache, so nothing can be pinned")

    def generate(
        self,
        prompts: Sequence[Prompt],
        sampling_params: Sequence[Mapping[str, Any]],
        scope: CacheScope,
    ) -> Future[list[GenerationOutput]]:
        """Return a completion for each of `prompts`, with its entry of `sampling_params`."""
        raise UnsupportedError(
            "sgl.gen needs an SGLang server (levsgl.connect); the embedded engine only prefills"
        )

    def can_partition(self) -> bool:
        """Return whether scopes with different `cache_salt` values have separate caches."""
        return True

    def get_cache_nodes(self) -> list[CacheNode]:
        """Return the nodes of the radix tree. Parents precede their children."""
        raise UnsupportedError("only the embedded engine's radix tree can be drawn")


_PROCESS_ENGINES: weakref.WeakSet[Engine] = weakref.WeakSet()


def detach_on_fork(engine: Engine) -> None:
    """Prevent a forked child from closing or finalizing `engine`, which belongs to its parent."""
    _PROCESS_ENGINES.add(engine)


def _detach_engines() -> None:
    for engine in _PROCESS_ENGINES:
        atexit.unregister(engine.close)  # It would wait for a thread that the child lacks.
        # Never released: a connection's finalizer would remove its socket from the epoll instance
        # that the parent shares, and the parent's next request would time out.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_detach_engines)


def get_common_prefix_length(first_tokens: Tokens, second_tokens: Tokens) -> int:
    """Return the length of the longest common prefix of the two token sequences."""
    min_length = min(len(first_tokens), len(second_tokens))
    if first_tokens[:min_length] == second_tokens[:min_length]:
        return min_length
    return next(i for i in range(min_length) if first_tokens[i] != second_tokens[i])


def argsort_by_prefix(rows: Sequence[ScoringPrompt]) -> list[int]:
    """Return the indices of `rows`, sorted by prefix and then by suffix."""
    prefixes = sorted({id(row.prefix): row.prefix for row in rows}.values())
    prefix_ranks = {id(prefix): index for index, prefix in enumerate(prefixes)}
    return sorted(
        range(len(rows)), key=lambda i: (prefix_ranks[id(rows[i].prefix)], rows[i].suffix)
    )
