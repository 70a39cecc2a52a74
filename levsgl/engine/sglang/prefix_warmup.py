"""Selects the shared prefixes to compute before a batch.

SGLang computes a cold prefix once for each prompt that arrives with it, so a prefix is sent alone
first wherever that saves more tokens than the extra call costs.
"""

from collections.abc import Sequence
from typing import NamedTuple

from levsgl.engine.base import Prompt, get_common_prefix_length


class WarmUp(NamedTuple):
    prompt: Prompt
    first_index: int
    """The index of the first prompt that needs it."""


def plan_warm_ups(prompts: Sequence[Prompt], min_saved_tokens: int) -> list[list[WarmUp]]:
    """Return rounds of warm-ups, shortest prefixes first, for `prompts` sorted by token ids.

    A prefix gets a warm-up if that saves at least `min_saved_tokens` tokens.
    """
    shared_lengths = [
        _count_shared_tokens(prompts[i], prompts[i + 1]) for i in range(len(prompts) - 1)
    ]
    warm_up_rounds: list[list[WarmUp]] = []
    # Each entry: a range of prompts, the tokens already cached for it, and its round.
    pending_ranges = [(0, len(prompts), 0, 0)]
    while pending_ranges:
        start, stop, cached_length, round_index = pending_ranges.pop()
        if stop - start < 2:
            continue
        common_depth = min(shared_lengths[start : stop - 1])
        split_indices = [i + 1 for i in range(start, stop - 1) if shared_lengths[i] == common_depth]
        if (stop - start - 1) * (common_depth - cached_length) >= min_saved_tokens:
            prefix, suffix = prompts[start]
            prompt = (prefix[:common_depth], suffix[: max(0, common_depth - len(prefix))])
            if round_index == len(warm_up_rounds):
                warm_up_rounds.append([])
            warm_up_rounds[round_index].append(WarmUp(prompt, start))
            cached_length, round_index = common_depth, round_index + 1
        pending_ranges += [
            (child_start, child_stop, cached_length, round_index)
            for child_start, child_stop in zip(
                [start, *split_indices], [*split_indices, stop], strict=True
            )
        ]
    return warm_up_rounds


def _count_shared_tokens(first_prompt: Prompt, second_prompt: Prompt) -> int:
    if first_prompt[0] is second_prompt[0]:
        return len(first_prompt[0]) + get_common_prefix_length(first_prompt[1], second_prompt[1])
    return get_common_prefix_length(
        first_prompt[0] + first_prompt[1], second_prompt[0] + second_prompt[1]
    )
