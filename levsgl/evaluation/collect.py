"""Sends labelled items to a decider or an endpoint, and stores the outputs."""

import math
import time
from collections.abc import Container, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from levsgl.calibration.observation import MIN_PROBABILITY, Observation
from levsgl.data.tasks import TaskItem
from levsgl.errors import DataError, RequestError
from levsgl.evaluation.answerer import IdentifiedAnswerer, check_weights_unchanged, fetch_identity
from levsgl.evaluation.runs import RunSource, SavedAnswer, SavedRun, hash_state_and_question
from levsgl.protocol.layer_output import FINAL_LAYER
from levsgl.protocol.request import Effort, Question
from levsgl.utils.concurrency import map_in_order
from levsgl.utils.progress import print_progress_message, track_progress


class ObservationCollector:
    def __init__(
        self,
        answerer: IdentifiedAnswerer,
        run_path: str | Path | None,
        effort: Effort,
        orders: int,
        concurrency: int,
        measure_latency: bool = True,
        exit_depths: Sequence[int] = (),
    ) -> None:
        """With `exit_depths`, the whole model runs whatever `effort`, and those are read too."""
        self._answerer, self._exit_depths = answerer.with_hidden_states(exit_depths), exit_depths
        self._effort: Effort = "high" if exit_depths else effort
        self._orders, self._concurrency = orders, concurrency
        self._measure_latency = measure_latency
        self._calibrator = answerer.get_calibrator(self._effort, orders)
        self._head_fingerprints: Container[str] = ()
        needs_probe = run_path or answerer.identity.endpoint
        self._identity = fetch_identity(answerer) if needs_probe else answerer.identity
        self._saved_run = SavedRun(run_path, RunSource(self._identity, effort, orders))

    def save_probabilities(self, observations: Sequence[Observation]) -> None:
        """Store the probabilities of `observations` in the run, for later comparisons with it."""
        for observation in observations:
            key, probabilities = observation.key, observation.probabilities
            answer = self._saved_run.answers[key]
            if not np.allclose(answer.probabilities, probabilities):
                self._saved_run.add_answer(key, replace(answer, probabilities=probabilities))

    def collect_observations(
        self, items: Sequence[TaskItem], head_fingerprints: Container[str] = ()
    ) -> list[Observation]:
        """Return one observation for each labelled question of each item, in order.

        A saved answer to one of `head_fingerprints` is computed again if it has no hidden state.
        """
        self._head_fingerprints = head_fingerprints
        for error in self._answer_items(items):
            raise DataError(error)
        return [self._build_observation(item, name) for item in items for name in item.questions]

    def iter_valid_observations(
        self, items: Sequence[TaskItem]
    ) -> Iterator[tuple[str, list[Observation]]]:
        """Yield the id and the observations of each item. One that is refused gets a notice."""
        for error in self._answer_items(items):
            print_progress_message(error)
        for item in items:
            if not self._get_pending_questions(item):
                yield item.id, [self._build_observation(item, name) for name in item.questions]

    def _answer_items(self, items: Sequence[TaskItem]) -> Iterator[str]:
        """Compute what the run lacks, and yield the error of each item that is refused."""
        pending_items = [item for item in items if self._get_pending_questions(item)]
        with closing(map_in_order(self._answer_item, pending_items, self._concurrency)) as errors:
            yield from filter(None, track_progress(errors, len(pending_items), "items"))
        if pending_items:
            check_weights_unchanged(self._answerer, self._identity)

    def _build_observation(self, item: TaskItem, name: str) -> Observation:
        question = item.questions[name]
        key = hash_state_and_question(item.state, question)
        answer = self._saved_run.answers[key]
        outputs, layer = self._saved_run.get_outputs(key), FINAL_LAYER
        probabilities: list[float] | None = answer.probabilities
        if self._calibrator:
            self._calibrator.check_codes(name, question, self._answerer.has_revised_codes)
            self._calibrator.check_effort(name, question)
            layer, probabilities = self._calibrator.predict(question, outputs)
        assert probabilities
        return Observation(
            item.task,
            name,
            question,
            item.state_key,
            outputs[layer].logprobs,
            item.targets[name],
            probabilities,
            item.id,
            key,
            answer.seconds,
            name in item.model_labelled_names,
            outputs,
            layer,
            name in item.selected_names,
        )

    def _get_pending_questions(self, item: TaskItem) -> dict[str, Question]:
        return {
            name: question.remove_guarantees()
            for name, question in item.questions.items()
            if not self._is_saved(item, question)
        }

    def _is_saved(self, item: TaskItem, question: Question) -> bool:
        answer = self._saved_run.answers.get(key := hash_state_and_question(item.state, question))
        if not answer or answer.has_revised_codes != self._answerer.has_revised_codes(question):
            return False
        outputs = self._saved_run.get_outputs(key)
        if self._exit_depths or question.fingerprint() in self._head_fingerprints:
            return all(
                layer in outputs and outputs[layer].hidden_state is not None
                for layer in (FINAL_LAYER, *self._exit_depths)
            )
        return not self._calibrator or bool(self._calibrator.predict(question, outputs)[1])

    def _answer_item(self, item: TaskItem) -> str | None:
        if not (questions := self._get_pending_questions(item)):
            return None
        start_time = time.perf_counter()
        try:
            result = self._answerer.system_one(
                item.state, questions, effort=self._effort, orders=self._orders
            )
        except RequestError as error:
            return f"{item.task}, item {item.id}: {error}"
        latency_seconds = time.perf_counter() - start_time if self._measure_latency else 0.0
        for name, question in questions.items():
            probabilities = result.get_distribution(name, question)
            if outputs := result.get_layer_outputs(name):
                logprobs = outputs[min(outputs)].logprobs
            else:
                logprobs = [math.log(max(p, MIN_PROBABILITY)) for p in probabilities]
            self._saved_run.add_answer(
                hash_state_and_question(item.state, question),
                SavedAnswer(
                    logprobs,
                    probabilities,
                    latency_seconds,
                    self._answerer.has_revised_codes(question),
                ),
                outputs,
            )
        return None
