"""Questions that are answered through simpler ones: long Choices, and Scores level by level.

A plan yields the questions of one wave, is sent their logprobs, and returns the whole question's.
"""

from collections.abc import Generator, Sequence

from levsgl.prompt.format import PromptFormat, render_template
from levsgl.protocol.request import ChoiceQuestion, NoulQuestion, Question
from levsgl.utils.numeric import log_softmax

type Plan = Generator[Sequence[Question], Sequence[list[float]], list[float]]

_MAX_GROUP_SIZE = 16
_TOP_K = 2


def create_plan(question: Question, prompt_format: PromptFormat) -> Plan | None:
    """Return the plan for `question`, or None if `prompt_format` asks it in one prompt."""
    if question.type == "score" and prompt_format.level_instructions:
        return _plan_levels(
            question, prompt_format.level_instructions, prompt_format.level_temperature
        )
    max_flat_options = prompt_format.max_flat_options
    if question.type == "choice" and max_flat_options and len(question.options) > max_flat_options:
        return _plan_rounds(question, list(question.options), max_flat_options)
    return None


def _plan_levels(question: Question, template: str, temperature: float) -> Plan:
    """Ask whether each level fits, and normalize the probabilities of yes."""
    level_logprobs = yield [
        NoulQuestion(
            type="noul",
            instructions=render_template(template, instructions=question.instructions, level=level),
        )
        for level in question.options.values()
    ]
    return log_softmax([log_softmax([x / temperature for x in row])[0] for row in level_logprobs])


def _plan_rounds(question: Question, names: list[str], max_flat_options: int) -> Plan:
    """Ask groups of `names`, and then the best of each group, until one list holds them."""
    group_count = 1
    if len(names) > max_flat_options:
        group_count = -(-len(names) // min(_MAX_GROUP_SIZE, max_flat_options))
    # Round-robin assignment puts similar options, adjacent when sorted, in different groups.
    groups = [names[index::group_count] for index in range(group_count)]
    group_logprobs = yield [
        ChoiceQuestion(
            type="choice",
            instructions=question.instructions,
            criteria={name: question.options[name] for name in group},
        )
        for group in groups
    ]
    if group_count == 1:
        return group_logprobs[0]
    rankings = [
        sorted(zip(row, group, strict=True), key=lambda entry: -entry[0])
        for row, group in zip(group_logprobs, groups, strict=True)
    ]
    top_names = {name for ranking in rankings for _, name in ranking[:_TOP_K]}
    candidates = [name for name in names if name in top_names]
    final_logprobs = yield from _plan_rounds(question, candidates, max_flat_options)
    logits = dict(zip(candidates, final_logprobs, strict=True))
    for (best_logprob, best_name), *others in rankings:
        # An eliminated option keeps its logit difference from its group's top option.
        for logprob, name in others:
            logits.setdefault(name, logits[best_name] + logprob - best_logprob)
    # The final round's normalizer is kept, since it may be that of the whole vocabulary.
    log_mass = max(final_logprobs) - max(log_softmax(final_logprobs))
    return [logprob + log_mass for logprob in log_softmax([logits[name] for name in names])]
