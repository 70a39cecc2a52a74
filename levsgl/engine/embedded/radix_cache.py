"""A radix tree from token sequences to slots of the KV pool, with LRU eviction.

A node is safe from eviction while it is referenced, or was accessed since the last
`advance_clock`. Only leaves are evicted, so a safe node keeps its whole path.
"""

import heapq
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from levsgl.engine.base import Tokens, get_common_prefix_length

if TYPE_CHECKING:
    from torch import Tensor

type IndexArray = NDArray[np.int64]

PAD_SLOT_ID = -1
"""The last slot of a pool. It is never allocated, and holds zeros."""

_NO_SLOTS = np.empty(0, np.int64)


@dataclass(eq=False, slots=True)
class RadixTreeNode:
    parent: "RadixTreeNode | None" = field(default=None, repr=False)
    tokens: Tokens = ()
    """Empty only in a root."""
    slots: IndexArray = field(default_factory=_NO_SLOTS.view)
    end_position: int = 0
    """The length of the path that this node completes."""
    last_access_time: int = 0
    is_prefill_pending: bool = False
    """Its slots are allocated, and not yet computed."""
    children: dict[int, "RadixTreeNode"] = field(default_factory=dict)
    ref_count: int = 0
    is_in_eviction_heap: bool = False
    is_long_context_root: bool = False
    """The tokens below it take LongRoPE's long factors."""
    captured_states: "Tensor | None" = field(default=None, repr=False)
    """[captured depths, hidden size]: the residual stream at its last token."""

    def iter_path(self) -> Iterator["RadixTreeNode"]:
        """Yield this node, then its ancestors up to the root."""
        node: RadixTreeNode | None = self
        while node is not None:
            yield node
            node = node.parent

    def iter_subtree(self) -> Iterator["RadixTreeNode"]:
        """Yield this node and its descendants, parents first."""
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack += node.children.values()


class RadixCache:
    def __init__(self, slot_count: int) -> None:
        self.slot_count = slot_count
        self.free_slot_count = slot_count
        self.clock = 0
        self._roots: dict[Hashable, RadixTreeNode] = {}
        # A stack whose top is at index `slot_count - free_slot_count`.
        self._free_slots = np.arange(slot_count, dtype=np.int64)
        self._pins: list[RadixTreeNode] = []
        # Every unreferenced leaf has an entry, possibly with an outdated access time.
        self._eviction_heap: list[tuple[int, int, RadixTreeNode]] = []
        self._heap_sequence = itertools.count()

    def get_root(self, key: Hashable, is_long_context: bool = False) -> RadixTreeNode:
        """Return the root for these arguments. Trees under different roots share no node."""
        if (key, is_long_context) not in self._roots:
            self._roots[key, is_long_context] = RadixTreeNode(is_long_context_root=is_long_context)
        return self._roots[key, is_long_context]

    def iter_nodes(self) -> Iterator[RadixTreeNode]:
        """Yield every node that holds tokens, parents first."""
        return (
            node for root in self._roots.values() for node in root.iter_subtree() if node.tokens
        )

    def advance_clock(self) -> None:
        self.clock += 1

    def match_prefix(self, node: RadixTreeNode, tokens: Tokens) -> RadixTreeNode:
        """Return the node that ends the longest cached prefix of `tokens` below `node`."""
        return self.insert(node, tokens, 0)[0]

    def insert(
        self, node: RadixTreeNode, tokens: Tokens, max_new_tokens: int
    ) -> tuple[RadixTreeNode, int]:
        """Match `tokens` below `node`, and allocate up to `max_new_tokens` that are missing.

        Returns the node that ends at the last matched or added token, and the count added.
        """
        node.last_access_time = clock = self.clock
        start, token_count = 0, len(tokens)
        while start < token_count and (child := node.children.get(tokens[start])):
            candidate_tokens = tokens[start : start + len(child.tokens)]
            if candidate_tokens != child.tokens:
                child = self._split_node(
                    child, get_common_prefix_length(child.tokens, candidate_tokens)
                )
            node = child
            node.last_access_time = clock
            start += len(node.tokens)
        if (missing_count := min(max_new_tokens, token_count - start)) <= 0:
            return node, 0
        slots = self._allocate_slots(missing_count)
        if not (new_tokens := tokens[start : start + len(slots)]):
            return node, 0
        leaf = RadixTreeNode(node, new_tokens, slots, node.end_position + len(slots), clock, True)
        node.children[new_tokens[0]] = leaf
        self._push_if_evictable(leaf)
        return leaf, len(slots)

    def remove_leaf(self, leaf: RadixTreeNode) -> None:
        """Free the slots of `leaf`, and detach it from the tree."""
        parent, leaf.parent = leaf.parent, None
        assert parent is not None and not leaf.children
        del parent.children[leaf.tokens[0]]
        used_slot_count = self.slot_count - self.free_slot_count
        self._free_slots[used_slot_count - len(leaf.slots) : used_slot_count] = leaf.slots
        self.free_slot_count += len(leaf.slots)
        self._push_if_evictable(parent)

    def add_reference(self, node: RadixTreeNode) -> None:
        node.ref_count += 1

    def release_reference(self, node: RadixTreeNode) -> None:
        node.ref_count -= 1
        self._push_if_evictable(node)

    def add_pin(self, node: RadixTreeNode) -> None:
        self.add_reference(node)
        self._pins.append(node)

    def release_pin(self, node: RadixTreeNode) -> None:
        self._pins.remove(node)
        self.release_reference(node)

    def get_pinned_nodes(self) -> set[RadixTreeNode]:
        """Return every node on the path to a pin."""
        return {node for pin in self._pins for node in pin.iter_path()}

    def _split_node(self, node: RadixTreeNode, length: int) -> RadixTreeNode:
        """Return a new parent with the first `length` tokens. References stay with `node`."""
        assert node.parent is not None
        prefix_node = RadixTreeNode(
            node.parent,
            node.tokens[:length],
            node.slots[:length],
            node.parent.end_position + length,
            is_prefill_pending=node.is_prefill_pending,
            children={node.tokens[length]: node},
        )
        node.parent.children[node.tokens[0]] = prefix_node
        node.parent, node.tokens, node.slots = (
            prefix_node,
            node.tokens[length:],
            node.slots[length:],
        )
        return prefix_node

    def _allocate_slots(self, required_count: int) -> IndexArray:
        while self.free_slot_count < required_count and self._evict_leaf():
            pass
        used_slot_count = self.slot_count - self.free_slot_count
        slots = self._free_slots[used_slot_count : used_slot_count + required_count].copy()
        self.free_slot_count -= len(slots)
        return slots

    def _evict_leaf(self) -> bool:
        """Evict the least recently used leaf. Returns False if every leaf is in use."""
        heap = self._eviction_heap
        while heap and heap[0][0] < self.clock:
            access_time, _, node = heapq.heappop(heap)
            node.is_in_eviction_heap = False
            if access_time == node.last_access_time and _is_evictable(node):
                self.remove_leaf(node)
                return True
            self._push_if_evictable(node)
        return False

    def _push_if_evictable(self, node: RadixTreeNode) -> None:
        if not node.is_in_eviction_heap and _is_evictable(node):
            node.is_in_eviction_heap = True
            entry = (node.last_access_time, next(self._heap_sequence), node)
            heapq.heappush(self._eviction_heap, entry)


def _is_evictable(node: RadixTreeNode) -> bool:
    return node.parent is not None and not (node.children or node.ref_count)
