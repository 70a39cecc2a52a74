import numpy as np
import pytest

from levsgl import plots
from levsgl.evaluation.report import Report
from tests.support.observations import build_observations

# Three of four answers at 0.9 are correct, and the only answer at 0.7 is not.
LOGPROBS = np.log([[0.9, 0.1]] * 4 + [[0.7, 0.3]])
REPORT = Report("model", build_observations(LOGPROBS, [0, 0, 0, 1, 1], "task"))


def test_reliability_plots_accuracy_against_probability_and_sizes_by_count():
    [points] = plots.reliability(REPORT).axes[0].collections
    assert np.asarray(points.get_offsets()) == pytest.approx(np.array([[0.7, 0], [0.9, 0.75]]))
    assert points.get_sizes()[0] < points.get_sizes()[1]


def test_risk_coverage_ends_at_the_overall_error():
    [line] = plots.risk_coverage(REPORT).axes[0].lines
    assert line.get_xydata()[-2:] == pytest.approx(np.array([[0.8, 0.25], [1, 0.4]]))
