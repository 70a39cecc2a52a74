"""Finds the slots in which low effort computed the tokens of a full-depth batch."""

from collections.abc import Iterable
from functools import partial
from itertools import takewhile
from operator import is_not

import numpy as np

from levsgl.engine.base import CacheScope
from levsgl.engine.embedded.forward_batch import ForwardBatch
from levsgl.engine.embedded.radix_cache import IndexArray, RadixCache, RadixTreeNode


def find_exit_slots(
    cache: RadixCache, batch: ForwardBatch, scopes: Iterable[CacheScope]
) -> IndexArray | None:
    """Return the low-effort slot of each token of `batch`, or None if any is not cached."""
    exit_nodes: dict[RadixTreeNode | None, RadixTreeNode] = {
        cache.get_root(scope, is_long): cache.get_root(scope._replace(effort="low"), is_long)
        for scope in scopes
        for is_long in (False, True)
    }
    slot_arrays = []
    for node in (segment.node for segment in batch.segments):
        exit_parent = exit_nodes[node.parent]
        exit_node = exit_nodes[node] = cache.match_prefix(exit_parent, node.tokens)
        if exit_node.end_position < node.end_position:
            return None
        if node.is_prefill_pending:
            path = list(takewhile(partial(is_not, exit_parent), exit_node.iter_path()))
            slot_arrays += [ancestor.slots for ancestor in reversed(path)]
    return np.concatenate(slot_arrays)
