"""Fits, applies and cross-validates a `Calibrator`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from levsgl.calibration.adjustment_fitting import fit_adjustment
from levsgl.calibration.calibrator import Calibrator
from levsgl.calibration.drift import AnswerDistribution
from levsgl.calibration.evidence import build_evidence, is_held_out
from levsgl.calibration.exit_fitting import add_early_exit
from levsgl.calibration.layer_fitting import fit_layer
from levsgl.calibration.observation import Observation, count_states, merge_states
from levsgl.calibration.per_question import (
    MIN_STATE_COUNT,
    split_into_folds,
)
from levsgl.calibration.question_calibration import QuestionCalibration
from levsgl.calibration.state_hashes import decode_state_hashes, encode_state_hashes, hash_state
from levsgl.calibration.temperature import ScalingsByQuestionType, fit_temperature_scalings
from levsgl.errors import CalibrationError
from levsgl.protocol.layer_output import FINAL_LAYER

_MIN_GENERAL_QUESTION_COUNT = 10


def fit_calibrator(
    observations: Sequence[Observation],
    prior_calibrator: Calibrator,
    *,
    per_question: bool = True,
    certify: float = 0.0,
) -> Calibrator:
    """Return `prior_calibrator` updated with parameters fitted on `observations`.

    With `per_question`, each question that has `MIN_STATE_COUNT` states gets its own fit.
    `certify` is the fraction of states held out of the fit to compute guarantees.
    """
    rows_by_fingerprint = group_by_fingerprint(observations)
    training_sets = select_training_sets(observations, certify)
    training_set = [observation for rows in training_sets.values() for observation in rows]
    if (state_count := count_states(training_set)) < MIN_STATE_COUNT:
        raise CalibrationError(
            f"{state_count} labelled states are too few to fit; "
            f"at least {MIN_STATE_COUNT} are needed"
        )
    if not per_question:
        return prior_calibrator.model_copy(
            update={"general": prior_calibrator.general | _fit_general(training_set, {})}
        )
    fits = {
        fingerprint: _fit_question(
            rows, rows_by_fingerprint[fingerprint], prior_calibrator, certify
        )
        for fingerprint, rows in training_sets.items()
        if count_states(rows) >= MIN_STATE_COUNT
    }
    # A general temperature changes unlabelled questions. It is added only for data such as a
    # quiz, whose questions are numerous and too rarely labelled to be fitted one by one.
    unfitted_sets = [rows for key, rows in training_sets.items() if key not in fits]
    scalings = prior_calibrator.general
    if len(unfitted_sets) >= _MIN_GENERAL_QUESTION_COUNT:
        scalings = _fit_general(
            [observation for rows in unfitted_sets for observation in rows], scalings
        )
    return prior_calibrator.model_copy(
        update={"general": scalings, "questions": prior_calibrator.questions | fits}
    )


def select_training_sets(
    observations: Sequence[Observation], certify: float
) -> dict[str, list[Observation]]:
    """Return the observations that each question may be fitted on, by fingerprint."""
    _check_certify(observations, certify)
    return {
        fingerprint: _select_training_set(rows, certify)
        for fingerprint, rows in group_by_fingerprint(observations).items()
    }


def apply_calibrator(
    calibrator: Calibrator, observations: Sequence[Observation]
) -> list[Observation]:
    """Return copies of `observations` whose `probabilities` are computed by `calibrator`."""
    predictions = []
    for observation in observations:
        layer, probabilities = calibrator.predict(observation.question, observation.get_outputs())
        if probabilities is None:
            raise CalibrationError(
                f"question {observation.name!r} lacks the output of layer {layer}"
            )
        predictions.append(replace(observation.select_layer(layer), probabilities=probabilities))
    return predictions


def cross_validate_calibrator(
    observations: Sequence[Observation],
    prior_calibrator: Calibrator,
    *,
    per_question: bool = True,
    certify: float = 0.0,
) -> list[Observation]:
    """Return `observations`, each calibrated by a fit that excludes its state.

    With `certify`, return only the held-out ones, calibrated by `fit_calibrator`'s own result.
    Without `per_question` the calibrator is meant for new tasks, so each fold is one whole task.
    """
    if certify:
        calibrator = fit_calibrator(
            observations, prior_calibrator, per_question=per_question, certify=certify
        )
        return apply_calibrator(
            calibrator,
            [observation for observation in observations if is_held_out(observation, certify)],
        )
    task_names = np.array([observation.task for observation in observations])
    folds = split_into_folds(observations)
    if not per_question and len(set(task_names)) > 1:
        folds = [
            (np.flatnonzero(task_names != task), np.flatnonzero(task_names == task))
            for task in set(task_names)
        ]
    predictions = list(observations)
    for train_indices, test_indices in folds:
        training_set = [observations[i] for i in train_indices]
        calibrator = prior_calibrator
        if count_states(training_set) >= MIN_STATE_COUNT:
            calibrator = fit_calibrator(training_set, prior_calibrator, per_question=per_question)
        fold_predictions = apply_calibrator(calibrator, [observations[i] for i in test_indices])
        for index, prediction in zip(test_indices, fold_predictions, strict=True):
            predictions[index] = prediction
    return predictions


def count_fitted_observations(calibrator: Calibrator, observations: Sequence[Observation]) -> int:
    """Return how many of `observations` were in the training set of their own calibration."""
    decode_hashes = cache(decode_state_hashes)
    fitted_count = 0
    for observation in observations:
        match = calibrator.find_match(observation.question)
        if fit := match.calibration if match else calibrator.general.get(observation.question.type):
            fitted_count += hash_state(observation) in decode_hashes(fit.state_hashes)
    return fitted_count


def group_by_fingerprint(observations: Sequence[Observation]) -> dict[str, list[Observation]]:
    groups = defaultdict(list)
    for observation in observations:
        groups[observation.question.fingerprint()].append(observation)
    return groups


def _check_certify(observations: Sequence[Observation], certify: float) -> None:
    has_selected_rows = any(observation.is_selected for observation in observations)
    if not (0 <= certify < 1 or (certify == 1 and has_selected_rows)):
        raise CalibrationError(f"certify must be at least 0 and less than 1; got {certify}")
    if not certify or not observations:
        return
    human_labelled = [
        observation for observation in observations if not observation.is_model_labelled
    ]
    if not human_labelled:
        raise CalibrationError(
            f"cannot certify: a model wrote all {len(observations)} labels, so they measure "
            "agreement and not accuracy; have a person label a random sample of the rows"
        )
    if all(observation.is_selected for observation in human_labelled):
        raise CalibrationError(
            "cannot certify: no labelled row belongs to a complete random sample; label every "
            "random row of a file from levsgl review"
        )
    if not any(is_held_out(observation, certify) for observation in human_labelled):
        raise CalibrationError(
            f"cannot certify: certify={certify} holds out none of the "
            f"{count_states(human_labelled)} states that a person labelled; add labels"
        )


def _select_training_set(rows: Sequence[Observation], certify: float) -> list[Observation]:
    """Return the observations to fit on, from the `rows` of one question."""
    held_out_groups = {row.group for row in rows if is_held_out(row, certify)}
    training_set = [row for row in rows if row.group not in held_out_groups]
    # A model's own predictions would outvote the true labels, and make the fit overconfident.
    human_labelled = [
        observation for observation in training_set if not observation.is_model_labelled
    ]
    if count_states(human_labelled) >= MIN_STATE_COUNT:
        training_set = human_labelled
    # Merged, so that copied rows cannot change what is certified.
    return merge_states(training_set) if certify else training_set


def _fit_general(
    training_set: Sequence[Observation], fixed_scalings: ScalingsByQuestionType
) -> ScalingsByQuestionType:
    scalings = dict(fit_temperature_scalings(training_set, fixed_scalings))
    for question_type in scalings.keys() - fixed_scalings.keys():
        hashes = encode_state_hashes(
            observation
            for observation in training_set
            if observation.question.type == question_type
        )
        scalings[question_type] = scalings[question_type].model_copy(
            update={
                "state_hashes": hashes,
                "adjustment": fit_adjustment(training_set, question_type),
            }
        )
    return scalings


def _fit_question(
    training_set: Sequence[Observation],
    rows: Sequence[Observation],
    prior_calibrator: Calibrator,
    certify: float,
) -> QuestionCalibration:
    """Return the calibration of one question. `rows` has its held-out observations too."""
    question, scalings = training_set[0].question, prior_calibrator.general
    if certify and (scaling := scalings.get(question.type)):
        general_hashes = decode_state_hashes(scaling.state_hashes)
        if any(
            hash_state(observation) in general_hashes
            for observation in rows
            if is_held_out(observation, certify)
        ):
            scalings = {}  # The held-out labels must not reach the fit through its prior.
    exit_depth = prior_calibrator.exit_depth
    if exit_depth and prior_calibrator.effort == "low":
        fit = fit_layer(training_set, exit_depth, {})
    else:
        fit = fit_layer(training_set, FINAL_LAYER, scalings)
        # An exit can never predict an option that has no label.
        if exit_depth and not fit.calibration.unlabelled_indices:
            fit = add_early_exit(fit, fit_layer(training_set, exit_depth, {}))
    calibration = fit.calibration.model_copy(
        update={
            "question": question.remove_guarantees(),
            "state_hashes": encode_state_hashes(training_set),
            "has_checked_codes": True,
            "is_model_labelled": any(o.is_model_labelled for o in training_set),
        }
    )
    evidence, sample = None, [row for row in fit.held_out_states if not row.is_selected]
    if certify:
        update = {"questions": {question.fingerprint(): calibration}}
        rows = apply_calibrator(prior_calibrator.model_copy(update=update), rows)
        evidence = build_evidence(fit.held_out_states, rows, certify)
        sample += merge_states(
            x for x in rows if is_held_out(x, certify) and not x.is_model_labelled
        )
    distribution = None
    if len(sample) >= MIN_STATE_COUNT:
        distribution = AnswerDistribution.from_observations(sample)
    return calibration.model_copy(
        update={"evidence": evidence, "answer_distribution": distribution}
    )
