"""Batch-invariant tree attention on a CPU: a token's output depends on its own path alone.

Masking other branches out changes the order of a sum, and so its rounding, which int8 amplifies.
Here each key's index is its position, and the shape of each call depends only on the position.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from levsgl.engine.embedded.forward_batch import ForwardBatch

_BLOCK_SIZE = 64
# MKL has other kernels for the last three rows of a matrix.
_ROW_MULTIPLE = 4


class _QueryBlock(NamedTuple):
    """The pending tokens of one node that lie in one block of positions."""

    queries: slice
    """A range of the padded queries."""
    positions: Tensor
    start_position: int
    """Where the block starts, which can be before its first query."""


class _PathSegment(NamedTuple):
    slots: Tensor
    positions: slice
    blocks: list[_QueryBlock]


class PathAttention:
    """Walks the tree depth first, with the current path's keys and values in one buffer."""

    def __init__(self, batch: ForwardBatch) -> None:
        self._segments: list[_PathSegment] = []
        padded_indices: list[int] = []
        output_indices: list[int] = []
        for segment in batch.segments:
            node, blocks = segment.node, []
            start, stop = node.end_position - len(node.tokens), node.end_position
            block_starts = range(start - start % _BLOCK_SIZE, stop, _BLOCK_SIZE)
            for block_start in block_starts if node.is_prefill_pending else ():
                positions = np.arange(max(start, block_start), min(stop, block_start + _BLOCK_SIZE))
                offset = len(padded_indices)
                output_indices += range(offset, offset + len(positions))
                positions = np.pad(positions, (0, -len(positions) % _ROW_MULTIPLE), "edge")
                padded_indices += (positions - start + segment.query_start).tolist()
                queries = slice(offset, len(padded_indices))
                blocks.append(_QueryBlock(queries, torch.from_numpy(positions), block_start))
            self._segments.append(
                _PathSegment(torch.as_tensor(node.slots), slice(start, stop), blocks)
            )
        self._padded_indices = torch.tensor(padded_indices)
        self._output_indices = torch.tensor(output_indices)
        self._buffer_length = int(batch.positions.max()) + _BLOCK_SIZE
        self._buffers: dict[torch.Size, Tensor] = {}
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}

    def compute_attention(
        self, query: Tensor, kv_pool: Tensor, scale: float, sliding_window: int | None
    ) -> Tensor:
        _, _, key_head_count, head_dim = kv_pool.shape
        if (shape := kv_pool.shape[2:]) not in self._buffers:
            self._buffers[shape] = torch.zeros(2, key_head_count, self._buffer_length, head_dim)
        buffer, group_size = self._buffers[shape], query.shape[1] // key_head_count
        # Query heads that share a key head become rows of one matrix.
        grouped_query = query.unflatten(1, (key_head_count, group_size)).transpose(0, 1)
        grouped_query = grouped_query.index_select(1, self._padded_indices)
        outputs = []
        for slots, positions, blocks in self._segments:
            buffer[:, :, positions] = kv_pool.index_select(0, slots).permute(1, 2, 0, 3)
            for block in blocks:
                mask = self._get_mask(block, group_size, sliding_window)
                stop = block.start_position + _BLOCK_SIZE
                keys, values = buffer[:, None, :, stop - mask.shape[1] : stop]
                rows = grouped_query[None, :, block.queries].flatten(2, 3)
                outputs.append(scaled_dot_product_attention(rows, keys, values, mask, scale=scale))
        output: Tensor = torch.cat(outputs, 2)[0].unflatten(1, (-1, group_size)).transpose(0, 1)
        return output.index_select(0, self._output_indices).flatten(1, 2)

    def _get_mask(self, block: _QueryBlock, group_size: int, sliding_window: int | None) -> Tensor:
        """Return [rows of `block`, keys up to its end]. All layers of one kind share it."""
        key = (block.queries.start, group_size, sliding_window)
        if key not in self._masks:
            stop = block.start_position + _BLOCK_SIZE
            window = sliding_window or stop
            key_positions = torch.arange(max(0, block.start_position - window), stop)
            distances = block.positions[:, None] - key_positions
            mask = torch.where((distances >= 0) & (distances < window), 0.0, -torch.inf)
            self._masks[key] = mask.repeat_interleave(group_size, 0)
        return self._masks[key]
