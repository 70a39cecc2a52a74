import pytest

import levsgl
from levsgl_server.app import create_app
from tests.support.data import COLOUR_QUESTION, NOUL, generate_colour_rows, write_json_lines
from tests.support.servers import post_request, serve_app


def test_certified_profile_returns_guarantees_in_python_and_over_http(trained_adapter, tmp_path):
    adapter_directory, profile_path = trained_adapter[0], tmp_path / "profile.json"
    items = levsgl.read_tasks(
        write_json_lines(tmp_path / "new.jsonl", generate_colour_rows(200, seed=1))
    )
    with levsgl.load(adapter_directory) as decider:
        calibration_result = levsgl.calibrate(decider, items, certify=0.5)
    calibration_result.profile.save(profile_path)
    assert "under 20% error, answers" in calibration_result.notes()[0]
    state, question = items[0].state, COLOUR_QUESTION | {"x_max_error": 0.2, "x_coverage": 0.9}
    with levsgl.load(adapter_directory, calibration=profile_path) as decider:
        result = decider.system_one(state, {"renamed": question})
        answer = result.answers["renamed"]
        assert (result.x_calibrated, answer.x_abstain) == (True, False)
        assert answer.x_set[0] == answer.choice
        with serve_app(create_app(decider)) as url:
            body = {"model": "jev-latest", "state": state, "questions": {"q": question}}
            http_answer = post_request(url, body).json()["answers"]["q"]
        assert (http_answer["x_abstain"], http_answer["x_set"]) == (False, answer.x_set)
        assert decider.system_one(state, {"q": COLOUR_QUESTION}, effort="low").x_calibrated is True
        assert decider.system_one(state, NOUL).x_calibrated is False
        for question_overrides in (
            {"instructions": "Which color?"},
            {"criteria": {"red": None, "cyan": None}},
        ):
            with pytest.raises(levsgl.RequestError, match="never certified"):
                decider.system_one(state, {"q": question | question_overrides})
        with pytest.raises(levsgl.RequestError, match="cannot certify"):
            decider.system_one(state, {"q": question | {"x_max_error": 0.001}})
        with pytest.raises(levsgl.CalibrationError, match="--orders 2"):
            decider.system_one(state, {"q": COLOUR_QUESTION}, orders=2)
