"""Reconstructs the prefix tree of a wave from its branches."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from levsgl.engine.base import get_common_prefix_length
from levsgl.protocol.trace import Branch, WaveTrace

_MIN_SHARED_TOKENS = 4


@dataclass
class PrefixTreeNode:
    tokens: Sequence[int]
    computed_token_count: int
    """The number of trailing `tokens` that the engine computed. The others were cached."""
    branch: Branch | None = None
    """Set on leaves only."""
    children: list["PrefixTreeNode"] = field(default_factory=list)

    def format_token_counts(self) -> str:
        token_count = len(self.tokens)
        if not token_count:
            return "no unshared tokens"
        if self.computed_token_count in (0, token_count):
            status = "computed" if self.computed_token_count else "cached"
            return f"{token_count:,} tokens, {status}"
        return f"{token_count:,} tokens, {self.computed_token_count:,} computed"


def build_prefix_tree(wave: WaveTrace) -> list[PrefixTreeNode]:
    """Return one root node per fork prefix in `wave`."""
    branches_by_prefix: dict[int, list[Branch]] = {}
    for branch in wave.branches:
        branches_by_prefix.setdefault(id(branch.prefix), []).append(branch)
    return [
        _split_cached_prefix(_build_subtree(branches, 0, tuple(branches[0].prefix)))
        for branches in branches_by_prefix.values()
    ]


def _split_cached_prefix(node: PrefixTreeNode) -> PrefixTreeNode:
    """Split a partly cached `node` into a cached parent and a computed child."""
    if not 0 < node.computed_token_count < len(node.tokens):
        return node
    child = replace(node, tokens=node.tokens[-node.computed_token_count :])
    return PrefixTreeNode(node.tokens[: -node.computed_token_count], 0, children=[child])


def _build_subtree(
    branches: list[Branch], start: int, prefix: tuple[int, ...] = ()
) -> PrefixTreeNode:
    """Return the subtree whose root is `prefix` plus the common suffix tokens from `start` on."""
    first_suffix = tuple(branches[0].suffix)
    stop = min(get_common_prefix_length(first_suffix, tuple(branch.suffix)) for branch in branches)
    tokens = prefix + first_suffix[start:stop]
    # A branch's computed tokens are the last ones of its prompt.
    computed_token_count = max(
        branch.computed_tokens - (len(branch.suffix) - stop) for branch in branches
    )
    node = PrefixTreeNode(tokens, min(len(tokens), max(0, computed_token_count)))
    if len(branches) == 1:
        node.branch = branches[0]
        return node

    def get_next_tokens(branch: Branch) -> tuple[int, ...]:
        return tuple(branch.suffix[stop : stop + _MIN_SHARED_TOKENS])

    for next_tokens, group in groupby(sorted(branches, key=get_next_tokens), get_next_tokens):
        if next_tokens:
            node.children.append(_build_subtree(list(group), stop))
        else:
            node.children += [_build_subtree([branch], stop) for branch in group]
    return node
