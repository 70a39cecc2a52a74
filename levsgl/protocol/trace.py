"""A record of a program's engine calls, for display. No result is computed from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from levsgl.protocol.token_decoder import Decode, restrict_vocabulary


@dataclass(slots=True)
class Branch:
    """One select. `options`, `codes`, `logprobs`, `raw` and `calibrated` have the same order."""

    name: str
    prefix: Sequence[int]
    """Token ids shared with the other branches of its fork."""
    suffix: Sequence[int]
    codes: list[str]
    logprobs: list[float]
    computed_tokens: int
    """Tokens computed for this branch, including shared tokens that it was first to need."""
    options: list[str]
    raw: list[float]
    calibrated: list[float]


@dataclass(slots=True)
class WaveTrace:
    """One engine call."""

    branches: list[Branch]
    input_tokens: int
    computed_tokens: int
    seconds: float


@dataclass(slots=True, eq=False)
class Trace:
    waves: list[WaveTrace] = field(default_factory=list)
    decode: Decode = field(default=str, repr=False)

    def __deepcopy__(self, memo: object) -> "Trace":
        return self

    def __reduce__(self) -> tuple[type["Trace"], tuple[list[WaveTrace], Decode]]:
        # Keyed by object, because the branches of a fork share one prefix.
        sequences = {
            id(tokens): tokens
            for branch in self.branches
            for tokens in (branch.prefix, branch.suffix)
        }
        return Trace, (self.waves, restrict_vocabulary(self.decode, sequences.values()))

    @property
    def branches(self) -> list[Branch]:
        return [branch for wave in self.waves for branch in wave.branches]

    @property
    def input_tokens(self) -> int:
        return sum(wave.input_tokens for wave in self.waves)

    @property
    def computed_tokens(self) -> int:
        return sum(wave.computed_tokens for wave in self.waves)

    @property
    def seconds(self) -> float:
        """The time spent waiting for the engine."""
        return sum(wave.seconds for wave in self.waves)

    def prompt(self, branch: Branch) -> str:
        """Return the decoded prompt of `branch`."""
        return self.decode([*branch.prefix, *branch.suffix])

    def _repr_html_(self) -> str:
        from levsgl.display.html import render_trace_html

        return render_trace_html(self)


class CacheNode(NamedTuple):
    parent: int | None
    """The index of the parent in `CacheView.nodes`, or None for a child of the root."""
    tokens: Sequence[int]
    is_pinned: bool


@dataclass(slots=True)
class CacheView:
    """A snapshot of the embedded engine's radix tree. Parents precede their children."""

    nodes: list[CacheNode]
    decode: Decode = field(repr=False)

    def __reduce__(self) -> tuple[type["CacheView"], tuple[list[CacheNode], Decode]]:
        sequences = (node.tokens for node in self.nodes)
        return CacheView, (self.nodes, restrict_vocabulary(self.decode, sequences))

    @property
    def tokens(self) -> int:
        return sum(len(node.tokens) for node in self.nodes)

    def _repr_html_(self) -> str:
        from levsgl.display.html import render_cache_html

        return render_cache_html(self)
