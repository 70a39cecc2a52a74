import math
from contextlib import closing

import pytest

import levsgl
from levsgl.calibration.calibrator import Calibrator
from levsgl.workflows.endpoint_client import EndpointClient
from levsgl_server.app import create_app
from levsgl_server.settings import ServerSettings
from tests.support.data import COLOUR_QUESTION, NOUL, QUESTIONS, write_json_lines
from tests.support.scripted import build_scripted_decider
from tests.support.servers import serve_app


@pytest.fixture
def items(tmp_path):
    questions = {"colour": COLOUR_QUESTION, "mood": QUESTIONS["mood"], **NOUL}
    rows = [
        {
            "id": f"item{i}",
            "state": f"state {i}",
            "questions": questions,
            "labels": {"colour": colour, "mood": 2, "q": i < 1},
        }
        for i, colour in enumerate(["red", "red", "red", "blue"])
    ]
    return levsgl.read_tasks(write_json_lines(tmp_path / "task.jsonl", rows))


def build_biased_decider(chat_template, preferred_option):
    return build_scripted_decider(
        chat_template, lambda _, option: 9 if option in (preferred_option, "yes") else 1
    )


def test_evaluate_matches_closed_form_metrics(chat_template, items):
    report = levsgl.evaluate(build_biased_decider(chat_template, "red"), items, probes=True)
    metrics = report.tasks["task/colour"]
    assert (metrics.accuracy, metrics.majority, metrics.ece) == pytest.approx((0.75, 0.75, 0.15))
    assert metrics.log_loss == pytest.approx(-(3 * math.log(0.9) + math.log(0.1)) / 4)
    assert metrics.brier == pytest.approx((3 * 0.02 + 1.62) / 4)
    assert metrics.intervals["accuracy"] == (0.25, 1.0)
    assert (metrics.mae, report.tasks["task/mood"].mae) == (None, pytest.approx(1))
    # This model ignores order, and says yes to a question and to its negation.
    assert (report.probes["order"].changed, report.probes["polarity"].changed) == (0, 1)
    assert report.to_pandas().loc["task/q", "accuracy"] == 0.25


def test_saved_run_resumes_and_supports_paired_comparison(chat_template, items, tmp_path):
    path, decider = tmp_path / "run.jsonl", build_biased_decider(chat_template, "red")
    levsgl.evaluate(decider, items[:3], save=path)
    path.write_bytes(path.read_bytes()[:-20])
    resumed_report = levsgl.evaluate(decider, items, save=path)
    assert [len(wave) for wave in decider.engine.batches] == [3, 3, 3, 1, 3]
    assert levsgl.evaluate(decider, items, save=path).macro == resumed_report.macro
    assert len(decider.engine.batches) == 5
    assert "state" not in path.read_text()
    comparison = levsgl.evaluate(build_biased_decider(chat_template, "blue"), items).compare(path)
    assert (comparison.gained, len(comparison.lost), comparison.accuracy) == (
        ["task/item3/colour"],
        3,
        pytest.approx(-2 / 12),
    )
    calibrator = Calibrator.model_validate({"general": {"choice": {"temperature": 2}}})
    profile = levsgl.Profile(identity=decider.identity, calibrations=[calibrator])
    assert levsgl.evaluate(decider.with_profile(profile), items, save=path).compare(
        path
    ).log_loss == pytest.approx(0)
    with pytest.raises(levsgl.DataError, match="orders 1, not 2"):
        levsgl.evaluate(decider, items, save=path, orders=2)
    with pytest.raises(levsgl.DataError, match="not a saved levsgl run"):
        levsgl.evaluate(decider, items, save=tmp_path / "task.jsonl")


@pytest.mark.parametrize("function", [levsgl.evaluate, levsgl.calibrate])
@pytest.mark.parametrize(
    "content", [b"text,colour\na,red\n", b'{"state": "a"}\n', b"[1]", b"7", b"\n\nnotes", b"\xff\0"]
)
def test_save_onto_foreign_file_raises_and_preserves_it(
    chat_template, items, tmp_path, function, content
):
    (tmp_path / "foreign").write_bytes(content)
    with pytest.raises(levsgl.DataError, match="not a saved levsgl run"):
        function(build_biased_decider(chat_template, "red"), items, save=tmp_path / "foreign")
    assert (tmp_path / "foreign").read_bytes() == content


def test_run_saved_by_calibrate_reports_no_latency(chat_template, colour_task_path, tmp_path):
    decider, items = (
        build_biased_decider(chat_template, "red"),
        levsgl.read_tasks(colour_task_path)[:20],
    )
    levsgl.calibrate(decider, items, save=tmp_path / "run.jsonl")
    assert (
        levsgl.evaluate(decider, items, save=tmp_path / "run.jsonl").format_rows()[0][-1]
        == "top half"
    )
    assert levsgl.evaluate(decider, items).format_rows()[0][-2:] == ["top half", "p50 ms"]


def test_evaluate_on_endpoint_matches_local_decider(tiny_decider, items):
    with serve_app(create_app(tiny_decider, ServerSettings(keys=("key",)))) as url:
        with closing(EndpointClient(f"{url}/v1/systemone", "key")) as endpoint:
            assert levsgl.evaluate(endpoint, items).macro == pytest.approx(
                levsgl.evaluate(tiny_decider, items).macro, abs=1e-4
            )
        with (
            closing(EndpointClient(url)) as endpoint,
            pytest.raises(levsgl.EngineError, match="401"),
        ):
            levsgl.evaluate(endpoint, items)
