"""The model states of whole prefixes, with LRU eviction.

Recurrent and sliding-window states cannot be truncated, so an entry serves only the sequences
that start with all of its tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass

from levsgl.engine.base import CacheScope, Tokens
from levsgl.engine.embedded.fork_runner import ModelState

# Bounds the linear search in `match_prefix`.
_MAX_ENTRY_COUNT = 256


@dataclass(eq=False, slots=True)
class PrefixEntry:
    scope: CacheScope
    tokens: Tokens
    state: ModelState
    is_partial: bool = False
    """It ends within a prefix, and is removed once it has been extended."""
    ref_count: int = 0
    """The requests and pins that use it."""


class PrefixCache:
    def __init__(self, capacity_bytes: int, estimate_state_bytes: Callable[[int], int]) -> None:
        self.capacity_bytes = capacity_bytes
        self._estimate_state_bytes = estimate_state_bytes
        self.entries: list[PrefixEntry] = []
        """Least recently used first."""

    @property
    def used_bytes(self) -> int:
        return sum(self._estimate_state_bytes(len(entry.tokens)) for entry in self.entries)

    def match_prefix(self, scope: CacheScope, tokens: Tokens, is_long_context: bool) -> PrefixEntry:
        """Return the longest entry that `tokens` starts with, or else an empty one."""
        matches = [
            entry
            for entry in self.entries
            if (entry.scope, entry.state.is_long_context) == (scope, is_long_context)
            and entry.tokens == tokens[: len(entry.tokens)]
        ]
        if not matches:
            return PrefixEntry(scope, (), ModelState(is_long_context))
        entry = max(matches, key=lambda match: len(match.tokens))
        self.entries.remove(entry)
        self.entries.append(entry)
        return entry

    def insert(self, entry: PrefixEntry, parent: PrefixEntry) -> None:
        """Add `entry`, which was computed from `parent`."""
        if parent.is_partial and not parent.ref_count:
            self.entries.remove(parent)
        self.entries.append(entry)

    def evict_excess(self) -> None:
        """Remove unreferenced entries, least recently used first, until the rest fit."""
        used_bytes = self.used_bytes
        for entry in [entry for entry in self.entries if not entry.ref_count]:
            if used_bytes <= self.capacity_bytes and len(self.entries) <= _MAX_ENTRY_COUNT:
                break
            self.entries.remove(entry)
            used_bytes -= self._estimate_state_bytes(len(entry.tokens))
