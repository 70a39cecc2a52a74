"""Classify down a tree by beam search, with one wave for each level."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sglang as sgl
from sglang.lang.interpreter import ProgramState

import levsgl

type Tree = Mapping[str, Tree | None] | Sequence[str]
"""Names mapped to their subtrees, or a list of leaves."""

_MAX_EXAMPLE_COUNT = 6


class CategoryPath(NamedTuple):
    names: tuple[str, ...]
    probability: float
    """The product of the probabilities of its categories."""


@sgl.function
def taxonomy(
    s: ProgramState,
    state: levsgl.State,
    tree: Tree,
    instructions: str = "Which category fits best?",
    beam: int = 2,
) -> list[CategoryPath]:
    """Return the `beam` most probable root-to-leaf paths of `tree` for `state`, best first."""
    if not tree or beam < 1:
        raise levsgl.RequestError(
            f"taxonomy requires a non-empty tree and beam >= 1; got beam={beam}"
        )
    levsgl.read(s, state)
    frontier = [(CategoryPath((), 1.0), _get_children(tree))]
    while expandable_paths := [(path, subtree) for path, subtree in frontier if subtree]:
        questions = {
            str(i): {
                "type": "choice",
                "instructions": instructions,
                "criteria": _build_criteria(subtree),
            }
            for i, (_, subtree) in enumerate(expandable_paths)
        }
        answers = levsgl.decide(s, questions)
        frontier = [(path, subtree) for path, subtree in frontier if not subtree]
        for (path, subtree), answer in zip(expandable_paths, answers.values(), strict=True):
            assert answer.type == "choice"
            for name, probability in answer.probabilities.items():
                child_path = CategoryPath((*path.names, name), path.probability * probability)
                frontier.append((child_path, _get_children(subtree[name])))
        frontier = sorted(frontier, key=lambda entry: -entry[0].probability)[:beam]
    return [path for path, _ in frontier]


def _get_children(tree: Tree | None) -> Mapping[str, Tree | None]:
    if isinstance(tree, str):
        raise levsgl.RequestError(
            f"a subtree must be a mapping, a list or None; got the string {tree[:40]!r}"
        )
    return tree if isinstance(tree, Mapping) else dict.fromkeys(tree or ())


def _build_criteria(children: Mapping[str, Tree | None]) -> dict[str, str | None]:
    """Describe each category by up to 6 of its children, since a name alone can be ambiguous."""
    return {
        name: ", ".join(list(_get_children(subtree))[:_MAX_EXAMPLE_COUNT]) or None
        for name, subtree in children.items()
    }
