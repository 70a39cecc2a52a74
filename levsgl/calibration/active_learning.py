"""Selects the states whose labels would improve a fit most: uncertain ones, far from each other."""

__lazy_modules__ = ["sklearn.cluster", "sklearn.decomposition", "sklearn.preprocessing"]

import warnings
from collections.abc import Sequence

import numpy as np
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize, scale

from levsgl.calibration.arrays import Array
from levsgl.calibration.observation import Observation

_CANDIDATES_PER_SELECTION = 3
_COMPONENT_COUNT = 32


def select_states(
    states: Sequence[Sequence[Observation]], count: int, is_fitted: bool, seed: int = 0
) -> list[int]:
    """Return the indices of `count` of `states`, each of which has one observation per question.

    Unless `is_fitted`, the probabilities say little about the errors, so only diversity counts.
    """
    uncertainties = np.array([max(map(_compute_uncertainty, rows)) for rows in states])
    candidates = np.argsort(-uncertainties, kind="stable")
    if not 0 < count < len(states) or any(o.hidden_state is None for x in states for o in x):
        return candidates[:count].tolist()
    if is_fitted:
        candidates = candidates[: _CANDIDATES_PER_SELECTION * count]
    features = _build_features(states, seed)[candidates]
    weights = uncertainties[candidates] + 1e-6 if is_fitted else None
    with warnings.catch_warnings(action="ignore"):  # Equal vectors leave clusters empty.
        distances = KMeans(count, random_state=seed).fit_transform(features, sample_weight=weights)
    indices = []
    for cluster_distances in distances.T:
        indices.append(index := int(cluster_distances.argmin()))
        distances[index] = np.inf
    return [int(candidates[index]) for index in indices]


def _compute_uncertainty(observation: Observation) -> float:
    """Return 1 minus the margin between the two most probable options."""
    first, second, *_ = sorted([*observation.probabilities, 0.0], reverse=True)
    return 1 - first + second


def _build_features(states: Sequence[Sequence[Observation]], seed: int) -> Array:
    blocks = []
    for observations in zip(*states, strict=True):
        vectors = scale(np.array([o.hidden_state for o in observations], np.float64))
        pca = PCA(min(_COMPONENT_COUNT, *vectors.shape), random_state=seed)
        blocks.append(normalize(pca.fit_transform(vectors)))
    return np.hstack(blocks)
