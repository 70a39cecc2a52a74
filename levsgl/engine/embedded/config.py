"""The limits of one embedded engine."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    max_model_length: int
    """The model's longest sequence, in tokens."""
    slot_count: int
    """The capacity of the cache. A slot holds one token."""
    layer_count: int
    exit_depth: int | None = None
    """The layer count that gets CUDA graphs besides `layer_count`."""
    max_batched_tokens: int
    """The most tokens in one forward pass."""
    max_readout_batch_size: int = 256
    """The most prompts whose logits come from one matmul."""

    recurrent_chunk_size: int
    """The tokens in one chunk of a recurrent layer's scan."""
    max_cached_states: int = 8
    """The most recurrent states kept between steps. One takes 50 MB for Qwen3.5-4B."""
    max_new_cached_states: int = 4
    """The most recurrent states that one step adds."""
    min_cached_state_distance: int = 128
    """The fewest tokens between two cached recurrent states on one path."""

    max_graph_chunk_count: int = 192
    """The most recurrent chunks in a step that a CUDA graph runs. A larger step runs eagerly."""
    max_graph_temporary_states: int = 64
    """The most uncached recurrent states in a step that a CUDA graph runs."""

    @property
    def max_prompt_length(self) -> int:
        return min(self.max_model_length, self.slot_count)

    @property
    def pin_capacity(self) -> int:
        """The most pinned tokens: room stays for the longest prompt, or a quarter of the cache."""
        is_large_cache = 2 * self.max_model_length <= self.slot_count
        return self.slot_count - (self.max_model_length if is_large_cache else self.slot_count // 4)

    @property
    def state_pool_size(self) -> int:
        """The rows of a recurrent state pool: the zero state, cached states and new ones."""
        return 1 + self.max_cached_states + self.max_new_cached_states
