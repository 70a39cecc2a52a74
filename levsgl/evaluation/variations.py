"""Question transformations for probes and for data augmentation."""

from collections.abc import Sequence

from levsgl.prompt.filters import format_as_text
from levsgl.protocol.request import ChoiceQuestion, NoulQuestion, Outcomes


def negate_question(question: NoulQuestion) -> NoulQuestion:
    """Return a Noul that is true exactly when `question` is false."""
    instructions = None
    if question.instructions:
        instructions = f"Is the answer to this no? {format_as_text(question.instructions)}"
    criteria = Outcomes(true=question.criteria.false, false=question.criteria.true)
    return NoulQuestion(type="noul", instructions=instructions, criteria=criteria)


def reorder_options(question: ChoiceQuestion, order: Sequence[int]) -> ChoiceQuestion:
    """Return a Choice whose option `i` is option `order[i]` of `question`."""
    options = list(question.criteria.items())
    criteria = dict(options[index] for index in order)
    return ChoiceQuestion(type="choice", instructions=question.instructions, criteria=criteria)
