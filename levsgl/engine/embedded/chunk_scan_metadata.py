"""Splits a forward batch into the equal chunks that a recurrent layer scans.

A run is a list of chunks that continue from one another. A sequential run is a path without a
fork whose final state is needed. A leaf run passes on no state, so leaf runs are independent: each
is a long path to a leaf, or one chunk that holds several small subtrees.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from levsgl.engine.embedded.config import EngineConfig
from levsgl.engine.embedded.forward_batch import BatchSegment, ForwardBatch, build_convolution_slots
from levsgl.engine.embedded.radix_cache import PAD_SLOT_ID, IndexArray, RadixTreeNode
from levsgl.engine.embedded.recurrent_state_cache import ZERO_STATE_INDEX, RecurrentStateCache

NO_INDEX = PAD_SLOT_ID


class ChunkScanMetadata(NamedTuple):
    chunks: IndexArray
    """[chunks, chunk size, 2 + kernel size]. For each token: the size of its subtree, its index in
    the batch (`NO_INDEX` if it is replayed), and its convolution's slots. Padding comes first."""
    runs: IndexArray
    """[runs, 4]: first chunk, chunk count, initial state index, and final state index or
    `NO_INDEX`. An index from `state_pool_size` on is a temporary state of this step."""
    sequential_run_count: int
    """Sequential runs come first, in dependency order."""
    temporary_state_count: int
    resumed_nodes: list[RadixTreeNode]
    new_states: dict[RadixTreeNode, int]


@dataclass(slots=True)
class _ChunkRun:
    initial_state_index: int
    final_state_index: int = NO_INDEX
    segments: list[BatchSegment] = field(default_factory=list)
    token_count: int = 0


def build_chunk_scan_metadata(
    batch: ForwardBatch, state_cache: RecurrentStateCache, config: EngineConfig, kernel_size: int
) -> ChunkScanMetadata:
    """Plan the scan of `batch`, for layers whose convolution spans `kernel_size` tokens."""
    subtree_sizes = _get_subtree_sizes(batch, state_cache)
    scanned_segments = [segment for segment in batch.segments if segment in subtree_sizes]
    new_states = state_cache.allocate_states(scanned_segments)
    children: dict[BatchSegment | None, list[BatchSegment]] = {}
    for segment in scanned_segments:
        children.setdefault(segment.parent, []).append(segment)
    resumed_segments = [parent for parent in children if parent and parent not in subtree_sizes]
    forks: list[tuple[BatchSegment | None, int]] = [(None, ZERO_STATE_INDEX)]
    forks += [(segment, state_cache.state_indices[segment.node]) for segment in resumed_segments]
    cached_paths = {ancestor for node in new_states for ancestor in node.iter_path()}

    def iter_subtree(subtree_root: BatchSegment) -> Iterator[BatchSegment]:
        stack = [subtree_root]
        while stack:
            yield (segment := stack.pop())
            stack += children.get(segment, ())

    chunk_size, temporary_state_count = config.recurrent_chunk_size, 0
    sequential_runs: list[_ChunkRun] = []
    leaf_runs: list[_ChunkRun] = []
    for fork, state_index in forks:
        packed_run = None
        for child in children.get(fork, ()):
            if (
                subtree_size := subtree_sizes[child]
            ) <= chunk_size and child.node not in cached_paths:
                if not packed_run or packed_run.token_count + subtree_size > chunk_size:
                    leaf_runs.append(packed_run := _ChunkRun(state_index))
                packed_run.segments += iter_subtree(child)
                packed_run.token_count += subtree_size
                continue
            path = [child]
            while len(children.get(path[-1], ())) == 1 and path[-1].node not in new_states:
                path += children[path[-1]]
            run = _ChunkRun(
                state_index,
                NO_INDEX,
                path,
                sum(len(batch_segment.node.tokens) for batch_segment in path),
            )
            if path[-1].node in new_states:
                run.final_state_index = new_states[path[-1].node]
            elif path[-1] in children:
                run.final_state_index = config.state_pool_size + temporary_state_count
                temporary_state_count += 1
            else:
                leaf_runs.append(run)
                continue
            sequential_runs.append(run)
            forks.append((path[-1], run.final_state_index))
    return ChunkScanMetadata(
        *_build_tables(sequential_runs + leaf_runs, subtree_sizes, chunk_size, kernel_size),
        len(sequential_runs),
        temporary_state_count,
        [segment.node for segment in resumed_segments],
        new_states,
    )


def _get_subtree_sizes(
    batch: ForwardBatch, state_cache: RecurrentStateCache
) -> dict[BatchSegment, int]:
    """Return the segments to scan, each with the token count to scan in its subtree."""
    subtree_sizes: dict[BatchSegment, int] = {}
    for segment in reversed(batch.segments):
        descendant_count = sum([subtree_sizes.get(child, 0) for child in segment.children])
        node = segment.node
        if node.is_prefill_pending or (descendant_count and node not in state_cache.state_indices):
            subtree_sizes[segment] = len(node.tokens) + descendant_count
    return subtree_sizes


def _build_tables(
    runs: list[_ChunkRun], subtree_sizes: dict[BatchSegment, int], chunk_size: int, kernel_size: int
) -> tuple[IndexArray, IndexArray]:
    """Return the `chunks` and `runs` tables of `ChunkScanMetadata`."""
    segments = [segment for run in runs for segment in run.segments]
    segment_lengths = np.array([len(segment.node.tokens) for segment in segments])
    token_indices = np.arange(segment_lengths.sum())
    offsets = token_indices - (segment_lengths.cumsum() - segment_lengths).repeat(segment_lengths)
    token_subtree_sizes, query_starts, is_pending = np.array(
        [
            (
                subtree_sizes[batch_segment],
                batch_segment.query_start,
                batch_segment.node.is_prefill_pending,
            )
            for batch_segment in segments
        ]
    ).T.repeat(segment_lengths, axis=1)
    token_counts, initial_indices, final_indices = np.array(
        [(run.token_count, run.initial_state_index, run.final_state_index) for run in runs]
    ).T
    chunk_counts = -(-token_counts // chunk_size)
    chunk_stops = chunk_counts.cumsum()
    # Each run ends at the end of a chunk, whose last row then gives the final state's decay.
    rows = token_indices + (chunk_stops * chunk_size - token_counts.cumsum()).repeat(token_counts)
    chunks = np.full((chunk_stops[-1] * chunk_size, 2 + kernel_size), NO_INDEX)
    chunks[rows, 0] = token_subtree_sizes - offsets
    chunks[rows, 1] = np.where(is_pending, query_starts + offsets, NO_INDEX)
    chunks[rows, 2:] = build_convolution_slots(
        [batch_segment.node for batch_segment in segments], kernel_size
    )
    return chunks.reshape(-1, chunk_size, 2 + kernel_size), np.stack(
        (chunk_stops - chunk_counts, chunk_counts, initial_indices, final_indices), axis=1
    )
