"""What the tree's layers receive about the current forward pass."""

from typing import TYPE_CHECKING, NamedTuple, Protocol

from torch import Tensor

if TYPE_CHECKING:
    from levsgl.engine.embedded.layers.gated_delta_net import TreeGatedDeltaNet


class AttentionBackend(Protocol):
    def compute_attention(
        self, query: Tensor, kv_pool: Tensor, scale: float, sliding_window: int | None
    ) -> Tensor:
        """Return attention for `query`, [tokens, heads, head_dim], in the same shape.

        `kv_pool` is [slots, 2, key heads, head_dim], and already holds the batch's own tokens.
        """


class ScanBackend(Protocol):
    def scan_chunks(self, layer: "TreeGatedDeltaNet", token_count: int) -> Tensor:
        """Return the delta rule's output, [tokens, value heads, value_dim], and cache its states.

        `layer.input_pool` already holds the batch's own tokens.
        """


class ForwardContext(NamedTuple):
    """Passed through the model's own forward pass as the keyword argument `tree`."""

    slots: Tensor
    """The pool slot of each token."""
    attention: AttentionBackend
    scan: ScanBackend | None = None
    convolution_slots: Tensor | None = None
    """[tokens, kernel size], for short convolution layers."""
