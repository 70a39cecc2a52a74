"""Answers fixed questions about many states, reusing a saved run where it has the answer."""

from collections.abc import Mapping
from pathlib import Path

from levsgl.calibration.question_forms import get_option_indices
from levsgl.evaluation.answerer import IdentifiedAnswerer, fetch_identity
from levsgl.evaluation.runs import RunSource, SavedRun, hash_state_and_question
from levsgl.protocol.request import Content, Effort, Question
from levsgl.protocol.response import Answer


class RowAnswerer:
    def __init__(
        self,
        answerer: IdentifiedAnswerer,
        questions: Mapping[str, Question],
        effort: Effort,
        orders: int,
        run_path: str | Path | None,
    ) -> None:
        """Raise for an invalid question, which would otherwise fail every row."""
        self._answerer, self._questions = answerer, questions
        self._effort, self._orders = effort, orders
        answerer.system_one("-", questions, effort=effort, orders=orders)
        self._calibrator = answerer.get_calibrator(effort, orders)
        self._run = None
        if run_path and self._calibrator:
            source = RunSource(fetch_identity(answerer), effort, orders)
            self._run = SavedRun(run_path, source, is_read_only=True)

    def answer_state(self, state: Content) -> dict[str, Answer]:
        answers = {
            name: answer
            for name, question in self._questions.items()
            if (answer := self._find_saved_answer(state, question))
        }
        if questions := {name: q for name, q in self._questions.items() if name not in answers}:
            answers |= self._answerer.system_one(
                state, questions, effort=self._effort, orders=self._orders
            ).answers
        return answers

    def _find_saved_answer(self, state: Content, question: Question) -> Answer | None:
        if not (self._run and self._calibrator):
            return None
        form = self._calibrator.get_fitted_form(question)
        saved_answer = self._run.answers.get(key := hash_state_and_question(state, form))
        if not saved_answer or saved_answer.has_revised_codes != self._answerer.has_revised_codes(
            form
        ):
            return None
        layer, probabilities = self._calibrator.predict(form, self._run.get_outputs(key))
        if probabilities is None:
            return None
        if form is not question:
            probabilities = [probabilities[index] for index in get_option_indices(form, question)]
        return self._calibrator.build_answer(question, probabilities, layer)
