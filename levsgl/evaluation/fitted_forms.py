"""Rewrites labelled items so that all the forms of a question count as that one question."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from levsgl.calibration.calibrator import Calibrator
from levsgl.calibration.observation import Observation
from levsgl.calibration.question_forms import compute_canonical_key, get_option_indices
from levsgl.data.tasks import TaskItem
from levsgl.protocol.layer_output import FINAL_LAYER
from levsgl.protocol.request import Question


def convert_to_fitted_forms(items: Sequence[TaskItem], calibrator: Calibrator) -> list[TaskItem]:
    """Return `items` with each question in the form in which `calibrator` has it asked."""
    return [_convert_item(item, calibrator.get_fitted_form) for item in items]


def unify_question_forms(items: Sequence[TaskItem], calibrator: Calibrator) -> list[TaskItem]:
    """Return `items` with each question in its fitted form, or else in its first form."""
    first_forms: dict[str, Question] = {}

    def get_form(question: Question) -> Question:
        if match := calibrator.find_match(question):
            return match.form
        return first_forms.setdefault(compute_canonical_key(question), question)

    return [_convert_item(item, get_form) for item in items]


def convert_observation(observation: Observation, question: Question) -> Observation:
    """Return `observation` in the option order of `question`, another form of its question."""
    indices = get_option_indices(observation.question, question)
    return replace(
        observation,
        question=question,
        logprobs=[observation.logprobs[index] for index in indices],
        target=[observation.target[index] for index in indices],
        probabilities=[observation.probabilities[index] for index in indices],
        outputs={},
        layer=FINAL_LAYER,
    )


def _convert_item(item: TaskItem, get_form: Callable[[Question], Question]) -> TaskItem:
    forms = {name: get_form(question) for name, question in item.questions.items()}
    targets = {
        name: [item.targets[name][i] for i in get_option_indices(item.questions[name], form)]
        for name, form in forms.items()
    }
    return replace(item, questions=forms, targets=targets)
