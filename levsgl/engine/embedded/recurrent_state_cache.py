"""Decides which nodes keep the recurrent state at their last token.

A state is too large to keep at every node. A few are kept, at forks and referenced nodes, and a
step replays the cached tokens between the nearest one and its new tokens.
"""

from collections.abc import Iterable, Sequence

from levsgl.engine.embedded.config import EngineConfig
from levsgl.engine.embedded.forward_batch import BatchSegment
from levsgl.engine.embedded.radix_cache import RadixTreeNode

ZERO_STATE_INDEX = 0


class RecurrentStateCache:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self.state_indices: dict[RadixTreeNode, int] = {}
        """Each node's row in the state pools, least recently used first."""

    def allocate_states(self, segments: Sequence[BatchSegment]) -> dict[RadixTreeNode, int]:
        """Return a free row for each of the scanned `segments` whose final state is to be cached.

        No cached state is overwritten, so a step that fails leaves all of them valid.
        """
        used_indices = {ZERO_STATE_INDEX, *self.state_indices.values()}
        free_indices = (i for i in range(self._config.state_pool_size) if i not in used_indices)
        return {
            batch_segment.node: next(free_indices)
            for batch_segment in self._select_states_to_cache(segments)
        }

    def commit_states(
        self, resumed_nodes: Iterable[RadixTreeNode], new_states: dict[RadixTreeNode, int]
    ) -> None:
        """Add `new_states` after a step that started from `resumed_nodes`, and evict for them."""
        for node in resumed_nodes:
            self.state_indices[node] = self.state_indices.pop(node)
        excess_count = len(self.state_indices) + len(new_states) - self._config.max_cached_states
        for node in sorted(self.state_indices, key=_get_retention_priority)[: max(0, excess_count)]:
            del self.state_indices[node]
        self.state_indices |= new_states

    def _select_states_to_cache(self, segments: Sequence[BatchSegment]) -> list[BatchSegment]:
        """Return up to `max_new_cached_states` of `segments`, by dependent token count, ascending.

        A candidate is a fork, a referenced node or a referenced node's parent, at least
        `min_cached_state_distance` tokens after the previous cached state.
        """
        min_distance = self._config.min_cached_state_distance
        state_distances: dict[BatchSegment | None, int] = {None: 0}
        candidates = []
        for segment in segments:
            if (parent := segment.parent) and parent not in state_distances:
                state_distances[parent] = (
                    0 if _get_retention_priority(parent.node) else min_distance
                )
            state_distances[segment] = state_distances[parent] + len(segment.node.tokens)
            if state_distances[segment] < min_distance:
                continue
            if _get_retention_priority(segment.node):
                candidates.append(segment)
                state_distances[segment] = 0
            elif any(child.node.ref_count for child in segment.children):
                # Where a step ends in a request's first branch, the state's end is not yet a fork.
                candidates.append(segment)
        candidates.sort(
            key=lambda batch_segment: (
                batch_segment.query_stop - batch_segment.query_start,
                batch_segment.node.end_position,
            )
        )
        return candidates[-self._config.max_new_cached_states :]


def _get_retention_priority(node: RadixTreeNode) -> int:
    """Return 2 for a pin or a prompt in progress, 1 for a fork, and otherwise 0."""
    return 2 if node.ref_count else int(len(node.children) > 1)
