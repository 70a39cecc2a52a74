"""Metrics for each calibrated question. Labels come from the profile, never from a request."""

import threading
from collections import deque

from prometheus_client import CollectorRegistry, Counter, Gauge

from levsgl.calibration.calibrator import Calibrator
from levsgl.calibration.drift import AnswerDistribution
from levsgl.calibration.question_forms import get_option_indices
from levsgl.protocol.request import Request
from levsgl.protocol.response import Result

_MAX_QUESTION_COUNT = 200
_WINDOW_SIZE, _MIN_WINDOW_SIZE = 1000, 50


class QuestionMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._answer_counter, self._abstention_counter, self._miss_counter = (
            Counter(f"levsgl_question_{name}", description, ["question"], registry=registry)
            for name, description in (
                ("answers", "Answers from the question's own fit"),
                ("abstentions", "Answers that abstained"),
                ("profile_misses", "Answers to a question that has no fit in this wording"),
            )
        )
        self._drift_gauge = Gauge(
            "levsgl_question_drift",
            "Total variation distance of the latest answers from the calibration data",
            ["question", "effort", "orders", "kind"],
            registry=registry,
        )
        self._names: set[str] = set()
        self._windows: dict[
            tuple[str, str, int], tuple[AnswerDistribution, deque[tuple[int, float]]]
        ] = {}
        self._lock = threading.Lock()

    def record_answers(self, request: Request, result: Result, calibrator: Calibrator) -> None:
        for name, question in request.questions.items():
            match = calibrator.find_match(question)
            with self._lock:
                if match:
                    label = self._get_label(match.calibration.name)
                else:
                    label = self._get_label(name) if name in calibrator.fit_names else ""
                (self._answer_counter if match else self._miss_counter).labels(label).inc()
                self._abstention_counter.labels(label).inc(bool(result.answers[name].x_abstain))
                if not (label and match and (reference := match.calibration.answer_distribution)):
                    continue
                key = label, calibrator.effort, calibrator.orders
                if key not in self._windows or self._windows[key][0] != reference:
                    self._windows[key] = reference, deque(maxlen=_WINDOW_SIZE)
                probabilities = result.get_distribution(name, question)
                probabilities = [probabilities[i] for i in get_option_indices(question, match.form)]
                top_probability = max(probabilities)
                self._windows[key][1].append(
                    (probabilities.index(top_probability), top_probability)
                )

    def update_drift(self) -> None:
        with self._lock:
            self._drift_gauge.clear()
            for key, (reference, window) in self._windows.items():
                if len(window) >= _MIN_WINDOW_SIZE:
                    for kind, distance in reference.compute_distances(window).items():
                        self._drift_gauge.labels(*key, kind).set(distance)

    def _get_label(self, name: str) -> str:
        """Return `name`, or "" once the maximum count of names is in use."""
        if len(self._names) < _MAX_QUESTION_COUNT:
            self._names.add(name)
        return name if name in self._names else ""
