"""Simulated and recorded observations for calibration and metric tests."""

import math
from dataclasses import replace

import numpy as np
from scipy.special import softmax

from levsgl.calibration.observation import MIN_PROBABILITY, Observation
from levsgl.protocol.layer_output import FINAL_LAYER, LayerOutput
from levsgl.protocol.request import ChoiceQuestion
from tests.support.data import read_shared_rows


def build_observations(logprobs, labels, task="task"):
    """Return one observation of a Choice per row of `logprobs`, each with a distinct state."""
    option_count = len(logprobs[0])
    criteria = dict.fromkeys("abcdefghijklmnop"[:option_count])
    question = ChoiceQuestion(type="choice", instructions=task, criteria=criteria)
    columns = np.array(logprobs), np.eye(option_count)[labels], softmax(logprobs, axis=1)
    return [
        Observation(
            task,
            "q",
            question,
            f"{task}{index}",
            *values,
        )
        for index, values in enumerate(zip(*(column.tolist() for column in columns), strict=True))
    ]


def simulate_observations(
    observation_count, seed, temperature=1.0, bias=0.0, option_count=4, task="task"
):
    """Return observations of a calibrated model, distorted by `temperature` and `bias`."""
    generator = np.random.default_rng(seed)
    logits = generator.normal(0, 1.5, (observation_count, option_count))
    labels = (logits + generator.gumbel(size=logits.shape)).argmax(1)
    return build_observations((logits + bias) * temperature, labels, task)


def read_recorded_observations(dataset_name):
    rows = read_shared_rows(f"data/recorded/{dataset_name}.jsonl")
    logprobs = [
        [math.log(max(p, MIN_PROBABILITY)) for p in row["probabilities"].values()] for row in rows
    ]
    labels = [
        [option.lower() for option in row["probabilities"]].index(str(row["label"]).lower())
        for row in rows
    ]
    return build_observations(logprobs, labels)


def draw_observations(logits, labels, frequencies, observation_count, seed):
    """Return `observation_count` rows drawn with replacement. `seed` also salts the hashes."""
    indices = np.random.default_rng(seed).choice(len(labels), observation_count, p=frequencies)
    observations = build_observations(logits[indices], labels[indices])
    return [replace(o, group=f"{seed} {i}") for o, i in zip(observations, indices, strict=True)]


def compute_probabilities(calibrator, question, logprobs):
    return calibrator.predict(question, {FINAL_LAYER: LayerOutput(logprobs)}).probabilities
