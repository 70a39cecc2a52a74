"""`levsgl.evaluate`: measures a decider or an endpoint on labelled items."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from levsgl.calibration.calibrator import Calibrator
from levsgl.calibration.fitting import count_fitted_observations
from levsgl.calibration.observation import Observation
from levsgl.data.tasks import TaskItem
from levsgl.errors import DataError
from levsgl.evaluation.answerer import IdentifiedAnswerer
from levsgl.evaluation.collect import ObservationCollector
from levsgl.evaluation.fitted_forms import convert_observation, convert_to_fitted_forms
from levsgl.evaluation.probes import run_probes
from levsgl.evaluation.report import Report
from levsgl.protocol.error_policy import ErrorPolicy, MaxError
from levsgl.protocol.request import Effort


def evaluate(
    answerer: IdentifiedAnswerer,
    items: Sequence[TaskItem],
    *,
    save: str | Path | None = None,
    probes: bool = False,
    effort: Effort = "high",
    orders: int = 1,
    concurrency: int = 1,
    max_error: MaxError = None,
) -> Report:
    """Score a decider or an endpoint. With `save`, a second call resumes from that file.

    With `max_error`, the report has the coverage and the error under the certified thresholds.
    """
    if not items:
        raise DataError("there are no labelled items to evaluate")
    collector = ObservationCollector(answerer, save, effort, orders, concurrency)
    calibrator = answerer.get_calibrator(effort, orders) or Calibrator()
    policy = ErrorPolicy.from_value(max_error)
    if policy and answerer.identity.endpoint:
        raise DataError(
            "max_error reads the certified thresholds of a profile; an endpoint has none"
        )
    policy.check_names({name for item in items for name in item.questions})
    for item in items if policy else ():
        for name, question in policy.apply(item.questions).items():
            calibrator.check_guarantees(name, question)

    def mark_abstention(observation: Observation) -> Observation:
        if not policy.get_rate(observation.name):
            return observation
        [question] = policy.apply({observation.name: observation.question}).values()
        answer = calibrator.build_answer(question, observation.probabilities)
        return replace(observation, is_abstained=answer.x_abstain)

    def collect_observations(items: Sequence[TaskItem]) -> list[Observation]:
        # A saved run must key each answer by the form that the model was asked.
        return collector.collect_observations(convert_to_fitted_forms(items, calibrator))

    def collect_probe_observations(items: Sequence[TaskItem]) -> list[Observation]:
        questions = [question for item in items for question in item.questions.values()]
        return list(map(convert_observation, collect_observations(items), questions))

    observations = list(map(mark_abstention, collect_observations(items)))
    collector.save_probabilities(observations)
    name = answerer.identity.endpoint or answerer.identity.model
    probe_results = run_probes(items, collect_probe_observations) if probes else {}
    fitted_count = count_fitted_observations(calibrator, observations)
    profile_id = answerer.profile.id if answerer.profile else None
    return Report(name, observations, probe_results, fitted_count, profile_id, effort)
