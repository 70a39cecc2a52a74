"""Select one of thousands of options by tournament. Time and memory are linear in their count."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import cast

import sglang as sgl
from sglang.lang.interpreter import ProgramState

import levsgl


@dataclass(frozen=True)
class PickResult:
    choice: str
    finalists: dict[str, float]
    """The distribution over the last round's options, by descending probability."""


@sgl.function
def pick(
    s: ProgramState,
    state: levsgl.State,
    options: Mapping[str, str | None] | Iterable[str],
    instructions: str = "Which option fits best?",
    group_size: int = 16,
    top_k: int = 2,
) -> PickResult:
    """Return the option that best fits `state`. `options` are names, optionally with descriptions.

    Each round is one wave. It keeps the `top_k` options of each group of up to `group_size`.
    """
    if isinstance(options, str):
        raise levsgl.RequestError(
            f"pick requires a list as options; got the string {options!r:.40}"
        )
    descriptions = options if isinstance(options, Mapping) else dict.fromkeys(options)
    if not descriptions or not 1 <= top_k <= group_size // 2:
        raise levsgl.RequestError(
            "pick requires at least 1 option and 1 <= top_k <= group_size // 2; "
            f"got {len(descriptions)} options, top_k={top_k} and group_size={group_size}"
        )
    levsgl.read(s, state)
    candidates = list(descriptions)
    while True:
        group_count = -(-len(candidates) // group_size)
        forks = s.fork(group_count)
        # Round-robin assignment puts similar options, adjacent when sorted, in different groups.
        for group_index, fork in enumerate(forks):
            criteria = {name: descriptions[name] for name in candidates[group_index::group_count]}
            levsgl.ask(
                fork,
                "group",
                {"type": "choice", "instructions": instructions, "criteria": criteria},
            )
        answers = [cast(levsgl.ChoiceAnswer, levsgl.answer(fork, "group")) for fork in forks]
        rankings = [
            sorted(answer.probabilities.items(), key=lambda entry: -entry[1]) for answer in answers
        ]
        if group_count == 1:
            return PickResult(rankings[0][0][0], dict(rankings[0]))
        candidates = [name for ranking in rankings for name, _ in ranking[:top_k]]
