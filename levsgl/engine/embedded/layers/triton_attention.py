"""Tree attention as a Triton kernel that reads keys straight from the KV pool.

The tree, and even the number of keys, is data in device memory. So one CUDA graph serves every
batch of a given token count, whatever its cached context.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from levsgl.engine.embedded.forward_batch import ForwardBatch
from levsgl.engine.embedded.layers.triton_common import (
    copy_to_buffer,
    get_block_size,
    get_dot_precision,
    get_stage_count,
)

TILE_SIZE = 64
"""The tokens in a tile of queries, and in a tile of keys."""


class TritonAttention(NamedTuple):
    positions: Tensor
    """The position of each query."""
    keys: Tensor
    """[key tiles, 4, TILE_SIZE]: the columns of a `KeyTable`."""
    tile_lists: Tensor
    """The offset of each query tile's list in this array, the end offset, and then the lists: the
    indices of the key tiles that each query tile attends to."""

    @classmethod
    def allocate(cls, max_tokens: int, slot_count: int, device: torch.device) -> "TritonAttention":
        """Return buffers for any batch of up to `max_tokens`, which hold an empty batch."""
        query_tile_count, key_tile_count = (-(-n // TILE_SIZE) for n in (max_tokens, slot_count))
        buffer_shapes = (
            (query_tile_count * TILE_SIZE,),
            (key_tile_count, 4, TILE_SIZE),
            (1 + query_tile_count * (1 + key_tile_count),),
        )
        return cls(
            *(torch.zeros(shape, dtype=torch.int32, device=device) for shape in buffer_shapes)
        )

    def load_batch(self, batch: ForwardBatch, padded_token_count: int) -> None:
        key_count = len(batch.keys.slots)
        keys = np.empty((4, -(-key_count // TILE_SIZE) * TILE_SIZE), np.int32)
        keys[:, :key_count] = batch.keys
        # No query attends to padding. It names a written slot, since a masked NaN would spread.
        keys[:, key_count:] = [[batch.slots[0]], [0], [padded_token_count], [0]]
        tiles = keys.reshape(4, -1, TILE_SIZE)
        tile_starts = np.arange(0, padded_token_count, TILE_SIZE)[:, None]
        is_used = (tiles[2].min(1) < tile_starts + TILE_SIZE) & (tiles[3].max(1) > tile_starts)
        offsets = np.concatenate(([1 + len(is_used)], is_used.sum(1))).cumsum()
        copy_to_buffer(self.positions, batch.positions)
        copy_to_buffer(self.keys, tiles.transpose(1, 0, 2))
        copy_to_buffer(self.tile_lists, np.concatenate((offsets, is_used.nonzero()[1])))

    def compute_attention(
        self, query: Tensor, kv_pool: Tensor, scale: float, sliding_window: int | None
    ) -> Tensor:
        output: Tensor = _run_attention(query, kv_pool, *self, scale, sliding_window or 0)
        return output


@torch.library.custom_op("levsgl::tree_attention", mutates_args=())
def _run_attention(
    query: Tensor,
    kv_pool: Tensor,
    positions: Tensor,
    keys: Tensor,
    tile_lists: Tensor,
    scale: float,
    sliding_window: int,
) -> Tensor:
    output = query.new_empty(query.shape)
    token_count, head_count, head_dim = query.shape
    key_head_count = kv_pool.shape[2]
    group_size, dim_block_size = head_count // key_head_count, get_block_size(head_dim)
    row_bytes = dim_block_size * query.element_size()
    # Twice the rows read each key half as often, if their queries fit beside two stages.
    stage_bytes = 2 * TILE_SIZE * row_bytes
    has_room = not query.is_cuda or get_stage_count(query, stage_bytes, stage_bytes) > 1
    row_count = 2 * TILE_SIZE if group_size % 2 == 0 and has_room else TILE_SIZE
    _attention_kernel[(key_head_count, token_count * group_size // row_count)](
        query,
        kv_pool,
        output,
        positions,
        keys,
        tile_lists,
        scale * math.log2(math.e),
        *query.stride(),
        KEY_HEAD_COUNT=key_head_count,
        GROUP_SIZE=group_size,
        HEAD_DIM=head_dim,
        DIM_BLOCK_SIZE=dim_block_size,
        ROW_COUNT=row_count,
        TILE_SIZE=TILE_SIZE,
        SLIDING_WINDOW=sliding_window,
        PRECISION=get_dot_precision(query.dtype),
        num_warps=row_count // 16,
        num_stages=get_stage_count(query, row_count * row_bytes, stage_bytes),
    )
    return output


@_run_attention.register_fake
def _get_output_shape(query: Tensor, *_: object) -> Tensor:
    return query.new_empty(query.shape)


@triton.jit
def _attention_kernel(
    query: tl.tensor,
    kv_pool: tl.tensor,
    output: tl.tensor,
    positions: tl.tensor,
    keys: tl.tensor,
    tile_lists: tl.tensor,
    log2_scale: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    dim_stride: tl.tensor,
    KEY_HEAD_COUNT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_BLOCK_SIZE: tl.constexpr,
    ROW_COUNT: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Online softmax. A row is one token and one of the query heads that share a key head."""
    key_head = tl.program_id(0)
    # Later tokens have more keys, so they start first.
    first_row = (tl.num_programs(1) - 1 - tl.program_id(1)) * ROW_COUNT
    rows = first_row + tl.arange(0, ROW_COUNT)[:, None]
    tokens, heads = rows // GROUP_SIZE, key_head * GROUP_SIZE + rows % GROUP_SIZE
    dims = tl.arange(0, DIM_BLOCK_SIZE)[None, :]
    dim_mask = (dims < HEAD_DIM) | (HEAD_DIM == DIM_BLOCK_SIZE)
    query_offsets = tokens * token_stride + heads * head_stride + dims * dim_stride
    queries = tl.load(query + query_offsets, dim_mask, 0.0)
    window_starts = tl.load(positions + tokens) - SLIDING_WINDOW

    max_scores = tl.full((ROW_COUNT,), -1e30, tl.float32)
    weight_sums = tl.zeros((ROW_COUNT,), tl.float32)
    weighted_values = tl.zeros((ROW_COUNT, DIM_BLOCK_SIZE), tl.float32)
    list_bounds = tile_lists + first_row // (GROUP_SIZE * TILE_SIZE)
    for index in range(tl.load(list_bounds), tl.load(list_bounds + 1)):
        tile = keys + tl.load(tile_lists + index) * (4 * TILE_SIZE) + tl.arange(0, TILE_SIZE)
        slots = tl.load(tile).to(tl.int64)[:, None]
        key_pointers = kv_pool + (slots * 2 * KEY_HEAD_COUNT + key_head) * HEAD_DIM + dims
        tile_keys = tl.load(key_pointers, dim_mask, 0.0)
        tile_values = tl.load(key_pointers + KEY_HEAD_COUNT * HEAD_DIM, dim_mask, 0.0)
        is_visible = tokens >= tl.load(tile + 2 * TILE_SIZE)[None, :]
        is_visible &= tokens < tl.load(tile + 3 * TILE_SIZE)[None, :]
        if SLIDING_WINDOW > 0:
            is_visible &= window_starts < tl.load(tile + TILE_SIZE)[None, :]
        scores = tl.dot(queries, tl.trans(tile_keys), input_precision=PRECISION)
        scores = tl.where(is_visible, scores, float("-inf"))
        new_max_scores = tl.maximum(max_scores, tl.max(scores, 1) * log2_scale)
        weights = tl.exp2(scores * log2_scale - new_max_scores[:, None])
        rescale_factor = tl.exp2(max_scores - new_max_scores)
        max_scores, weight_sums = new_max_scores, weight_sums * rescale_factor + tl.sum(weights, 1)
        weighted_values = tl.dot(
            weights.to(queries.dtype),
            tile_values,
            weighted_values * rescale_factor[:, None],
            input_precision=PRECISION,
        )
    # A padding token has no keys.
    result = weighted_values * (1 / tl.maximum(weight_sums, 1e-30))[:, None]
    output_offsets = (tokens * (KEY_HEAD_COUNT * GROUP_SIZE) + heads) * HEAD_DIM + dims
    tl.store(output + output_offsets, result.to(queries.dtype), dim_mask)
