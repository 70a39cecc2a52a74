import numpy as np
import pytest
from sklearn.linear_model import RidgeCV

from levsgl.calibration.ridge import fit_ridge


@pytest.mark.parametrize("row_count", [20, 50, 300])
@pytest.mark.parametrize("seed", range(3))
def test_fit_equals_that_of_scikit_learn(row_count, seed):
    generator, penalties = np.random.default_rng(seed), np.geomspace(0.5, 500, 7)
    features = generator.normal(size=(row_count, 50))
    features[1] = features[0]
    features -= features.mean(axis=0)
    targets = np.eye(3)[features[:, :3].argmax(axis=1)]
    expected = RidgeCV(penalties, scoring="neg_mean_squared_error", store_cv_results=True)
    expected.fit(features, targets)
    fit = fit_ridge(features, targets, penalties)
    assert fit.weights == pytest.approx(expected.coef_)
    assert fit.intercept == pytest.approx(expected.intercept_)
    index = np.searchsorted(penalties, expected.alpha_)
    assert fit.held_out_predictions == pytest.approx(expected.cv_results_[..., index])
