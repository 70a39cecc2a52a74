"""Checks another server's answers against the questions that it was asked."""

from levsgl.protocol.request import Question
from levsgl.protocol.response import Answer, get_option_labels

_FLOAT_TOLERANCE = 1e-6
# A server may round each probability to two decimals.
_SUM_TOLERANCE_PER_OPTION = 0.005
_MIN_SUM_TOLERANCE, _MAX_SUM_TOLERANCE = 0.02, 0.25


def find_answer_error(question: Question, answer: Answer | None) -> str | None:
    """Return why `answer` is not a valid answer to `question`, or None."""
    if answer is None:
        return "it is missing"
    if answer.type != question.type:
        return f"its type is {answer.type}, not {question.type}"
    return _find_distribution_error(question, answer) or _find_guarantee_error(question, answer)


def _find_distribution_error(question: Question, answer: Answer) -> str | None:
    if answer.type == "noul":
        return None if 0 <= answer.noul <= 1 else f"noul is {answer.noul}, not from 0 to 1"
    options = question.options
    for option, probability in answer.probabilities.items():
        if str(option) not in options:
            return f"{option!r} is not one of its options"
        if not 0 <= probability <= 1:
            return f"the probability of {option!r} is {probability}, not from 0 to 1"
    probability_sum = sum(answer.probabilities.values())
    tolerance = _MIN_SUM_TOLERANCE + _SUM_TOLERANCE_PER_OPTION * len(options)
    if abs(probability_sum - 1) > min(tolerance, _MAX_SUM_TOLERANCE):
        return f"its probabilities sum to {probability_sum:.3g}, not 1"
    if not -_FLOAT_TOLERANCE <= answer.confidence <= 1 + _FLOAT_TOLERANCE:
        return f"confidence is {answer.confidence}, not from 0 to 1"
    if answer.type == "choice":
        return None if answer.choice in options else f"{answer.choice!r} is not one of its options"
    if not 0 <= answer.score <= len(options) - 1 + _FLOAT_TOLERANCE:
        return f"score is {answer.score}, not from 0 to {len(options) - 1}"
    return None


def _find_guarantee_error(question: Question, answer: Answer) -> str | None:
    if question.x_max_error and answer.x_abstain is None:
        return "it has no x_abstain, so the server ignored x_max_error"
    if question.x_coverage and answer.x_set is None:
        return "it has no x_set, so the server ignored x_coverage"
    has_guarantee = question.x_max_error or question.x_coverage
    if has_guarantee and question.x_per_option and not answer.x_per_option:
        return "it has no x_per_option, so the server ignored that key"
    for label in answer.x_set or ():
        if label not in get_option_labels(question):
            return f"{label!r} in x_set is not one of its options"
    return None
