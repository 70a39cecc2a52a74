"""Tree attention, plugged into transformers' own attention layers."""

from contextlib import nullcontext
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from levsgl.engine.embedded.forward_batch import ForwardBatch
from levsgl.engine.embedded.layers.context import ForwardContext
from levsgl.errors import EngineError

ATTENTION_IMPLEMENTATION = "levsgl_tree"

# Small blocks of queries skip more of the causal mask; large ones gather keys less often.
_ACCELERATOR_BLOCK_SIZE = 1024
_CPU_BLOCK_SIZE, _CPU_LONG_CONTEXT_BLOCK_SIZE = 192, 512
_LONG_CONTEXT_LENGTH = 1024
_MIN_BLOCK_BOUNDARY_LENGTH = 129
# Not cuDNN, which builds a plan for each new shape, and nearly every block has one.
_CUDA_SDPA_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _QueryBlock(NamedTuple):
    queries: slice
    key_slots: Tensor
    """The slots that any of the queries attends to."""
    mask: Tensor


class TorchAttention:
    """Attention on torch's SDPA. Masks are per block of queries, so none is questions × state."""

    def __init__(self, batch: ForwardBatch, dtype: torch.dtype, device: torch.device) -> None:
        self._batch, self._dtype, self._device = batch, dtype, device
        self._blocks_by_window: dict[int | None, list[_QueryBlock]] = {}

    def compute_attention(
        self, query: Tensor, kv_pool: Tensor, scale: float, sliding_window: int | None
    ) -> Tensor:
        if sliding_window not in self._blocks_by_window:
            self._blocks_by_window[sliding_window] = [
                self._build_block(start, stop, sliding_window)
                for start, stop in _split_queries(self._batch, self._device)
            ]
        # Query heads that share a key head form a batch. CUDA has no memory-efficient kernel for
        # `enable_gqa` with a mask.
        grouped_query = query.unflatten(1, (kv_pool.shape[2], -1)).permute(1, 2, 0, 3)
        outputs = []
        for block in self._blocks_by_window[sliding_window]:
            keys_and_values = kv_pool.index_select(0, block.key_slots).permute(1, 2, 0, 3)
            keys, values = keys_and_values[:, :, None].expand(
                -1, -1, grouped_query.shape[1], -1, -1
            )
            with sdpa_kernel(_CUDA_SDPA_BACKENDS) if query.is_cuda else nullcontext():
                output = scaled_dot_product_attention(
                    grouped_query[:, :, block.queries], keys, values, block.mask, scale=scale
                )
            outputs.append(output.permute(2, 0, 1, 3))
        return torch.cat(outputs).flatten(1, 2)

    def _build_block(self, start: int, stop: int, sliding_window: int | None) -> _QueryBlock:
        keys, query_positions = self._batch.keys, self._batch.positions[start:stop]
        is_used = (keys.query_starts < stop) & (keys.query_stops > start)
        if sliding_window:
            is_used &= keys.positions > query_positions.min() - sliding_window
        slots, positions, query_starts, query_stops = (
            torch.from_numpy(column[is_used]).to(self._device) for column in keys
        )
        query_indices = torch.arange(start, stop, device=self._device)[:, None]
        is_masked = (query_indices < query_starts) | (query_indices >= query_stops)
        if sliding_window:
            window_starts = torch.from_numpy(query_positions - sliding_window).to(self._device)
            is_masked |= positions <= window_starts[:, None]
        mask = torch.zeros_like(is_masked, dtype=self._dtype).masked_fill_(is_masked, -torch.inf)
        return _QueryBlock(slice(start, stop), slots, mask)


def _split_queries(batch: ForwardBatch, device: torch.device) -> list[tuple[int, int]]:
    """Return the start and stop index of each block of queries."""
    block_size = _ACCELERATOR_BLOCK_SIZE
    if device.type == "cpu":
        is_long = batch.positions.max() > _LONG_CONTEXT_LENGTH
        block_size = _CPU_LONG_CONTEXT_BLOCK_SIZE if is_long else _CPU_BLOCK_SIZE
    block_boundaries = {0, batch.token_count}
    for segment in batch.segments:
        # One request's queries should not pay for another's long context.
        node = segment.node
        if not node.is_prefill_pending and len(node.tokens) >= _MIN_BLOCK_BOUNDARY_LENGTH:
            block_boundaries |= {segment.query_start, segment.query_stop}
    blocks: list[tuple[int, int]] = []
    for start, stop in pairwise(sorted(block_boundaries)):
        block_count = -(-(stop - start) // block_size)
        blocks += pairwise(
            [start + (stop - start) * i // block_count for i in range(block_count + 1)]
        )
    return blocks


def _run_tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    tree: ForwardContext,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """transformers' attention interface: inputs are [1, heads, tokens, head_dim]."""
    if softcap is not None or s_aux is not None:
        raise EngineError("tree attention implements neither softcap nor s_aux (attention sinks)")
    kv_pool = module.kv_pool
    assert isinstance(kv_pool, Tensor)
    keys_and_values = torch.stack([x[0].transpose(0, 1).to(kv_pool.dtype) for x in (key, value)], 1)
    kv_pool.index_copy_(0, tree.slots, keys_and_values)
    query = query[0].transpose(0, 1).to(value.dtype)
    return tree.attention.compute_attention(query, kv_pool, scaling, sliding_window)[None], None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _run_tree_attention)
