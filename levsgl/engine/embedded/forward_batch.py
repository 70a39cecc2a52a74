"""The layout of one forward pass: the tree's pending nodes, packed depth first.

In that order the queries that attend to a given key are one contiguous range, which is all that
attention needs to know about the tree.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np

from levsgl.engine.embedded.radix_cache import PAD_SLOT_ID, IndexArray, RadixTreeNode


@dataclass(slots=True, eq=False)
class BatchSegment:
    """A node that a forward pass computes, or attends to."""

    node: RadixTreeNode
    parent: "BatchSegment | None"
    query_start: int
    """The index of the first packed token that attends to this node."""
    query_stop: int
    """The index after the last packed token that attends to it."""
    children: list["BatchSegment"] = field(default_factory=list)


class KeyTable(NamedTuple):
    """One entry for each key that the batch attends to, cached or new."""

    slots: IndexArray
    positions: IndexArray
    query_starts: IndexArray
    query_stops: IndexArray


class ForwardBatch:
    def __init__(self, last_nodes: Iterable[RadixTreeNode]) -> None:
        """Pack the paths that lead to `last_nodes`, of which there is at least one."""
        self.segments = _build_segments(last_nodes)
        nodes = [segment.node for segment in self.segments]
        self.pending_nodes = [node for node in nodes if node.is_prefill_pending]
        """The nodes to compute, parents first."""
        segment_lengths, end_positions, is_pending, query_starts, query_stops = np.array(
            [
                [len(node.tokens) for node in nodes],
                [node.end_position for node in nodes],
                [node.is_prefill_pending for node in nodes],
                [segment.query_start for segment in self.segments],
                [segment.query_stop for segment in self.segments],
            ],
            np.int64,
        )
        slots = np.concatenate([node.slots for node in nodes])
        self.keys = KeyTable(
            slots,
            np.arange(len(slots))
            + (end_positions - segment_lengths.cumsum()).repeat(segment_lengths),
            query_starts.repeat(segment_lengths),
            query_stops.repeat(segment_lengths),
        )
        is_pending_token = is_pending.astype(bool).repeat(segment_lengths)
        self.slots: IndexArray = slots[is_pending_token]
        self.positions: IndexArray = self.keys.positions[is_pending_token]
        self.token_count = len(self.slots)
        self.keys.query_starts[is_pending_token] = np.arange(self.token_count)
        tokens = chain.from_iterable(node.tokens for node in self.pending_nodes)
        self.tokens: IndexArray = np.fromiter(tokens, np.int64, self.token_count)


def _build_segments(last_nodes: Iterable[RadixTreeNode]) -> list[BatchSegment]:
    """Return the nodes on the paths to `last_nodes`, roots aside, in depth-first order."""
    children: dict[RadixTreeNode | None, list[RadixTreeNode]] = {}
    visited_nodes: set[RadixTreeNode] = set()
    for node in last_nodes:
        while (parent := node.parent) is not None and node not in visited_nodes:
            visited_nodes.add(node)
            children.setdefault(parent if parent.tokens else None, []).append(node)
            node = parent
    segments, token_count = [], 0
    stack: list[tuple[RadixTreeNode, BatchSegment | None]] = [(n, None) for n in children[None]]
    while stack:
        node, parent_segment = stack.pop()
        query_start = token_count
        if node.is_prefill_pending:
            token_count += len(node.tokens)
        segments.append(segment := BatchSegment(node, parent_segment, query_start, token_count))
        if parent_segment:
            parent_segment.children.append(segment)
        if node in children:
            stack += [(child, segment) for child in children[node]]
    for segment in reversed(segments):
        if segment.children:
            segment.query_stop = segment.children[-1].query_stop
    return segments


def build_long_context_mask(nodes: Sequence[RadixTreeNode]) -> IndexArray:
    """Return [tokens of `nodes`]: 1 for each token under a long-context root, otherwise 0."""
    is_long = [any(ancestor.is_long_context_root for ancestor in n.iter_path()) for n in nodes]
    return np.array(is_long, np.int64).repeat([len(node.tokens) for node in nodes])


def build_convolution_slots(nodes: Sequence[RadixTreeNode], kernel_size: int) -> IndexArray:
    """Return [tokens of `nodes`, `kernel_size`]: the slots that end at each token, on its path."""
    history_length = kernel_size - 1
    padding_slots = np.full(history_length, PAD_SLOT_ID)
    slot_arrays: list[IndexArray] = []
    for node in nodes:
        history_slots, ancestor = padding_slots[:0], node.parent
        while len(history_slots) < history_length:
            ancestor_slots = ancestor.slots if ancestor and ancestor.tokens else padding_slots
            ancestor_slots = ancestor_slots[len(history_slots) - history_length :]
            history_slots = (
                np.concatenate((ancestor_slots, history_slots))
                if len(history_slots)
                else ancestor_slots
            )
            ancestor = ancestor and ancestor.parent
        slot_arrays += (history_slots, node.slots)
    node_indices = np.arange(len(nodes)).repeat([len(node.tokens) for node in nodes])
    window_starts = np.arange(len(node_indices)) + history_length * node_indices
    return np.concatenate(slot_arrays)[window_starts[:, None] + np.arange(kernel_size)]
