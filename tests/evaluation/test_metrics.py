import numpy as np
import pytest

from levsgl.evaluation.metrics import compute_ece, compute_mean_interval, compute_metrics
from tests.support.observations import simulate_observations


@pytest.mark.parametrize("sample_size", [1, 2, 101])
def test_intervals_equal_percentiles_of_seeded_resamples(sample_size):
    observations, generator = simulate_observations(sample_size, 0, 2.0), np.random.default_rng(0)
    resamples = [
        [observations[i] for i in generator.integers(sample_size, size=sample_size)]
        for _ in range(1000)
    ]
    accuracies = [np.mean([o.is_correct for o in resample]) for resample in resamples]
    eces = [compute_ece(resample) for resample in resamples]
    intervals = compute_metrics(observations).intervals
    assert intervals["accuracy"] == pytest.approx(np.quantile(accuracies, (0.025, 0.975)))
    assert intervals["ece"] == pytest.approx(np.quantile(eces, (0.025, 0.975)))


@pytest.mark.filterwarnings("error")
def test_mean_interval_of_constant_values_has_zero_width():
    assert compute_mean_interval(np.ones(50)) == (1.0, 1.0)
