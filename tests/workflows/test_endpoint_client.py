import json
import signal
import subprocess
import threading
import time
from contextlib import closing
from functools import partial
from itertools import count

import pytest

import levsgl
from levsgl.workflows.endpoint_client import EndpointClient
from tests.support.data import COLOUR_QUESTION, NOUL, write_json_lines
from tests.support.mock_endpoint import build_response, serve_endpoint
from tests.support.servers import VENV_BIN_DIRECTORY
from tests.workflows.test_batch import read_csv_rows, run_batch

SCORE = {"type": "score", "criteria": ["low", "high"]}
CHOICE_ANSWER = {
    "type": "choice",
    "choice": "red",
    "confidence": 0.5,
    "probabilities": {"red": 0.75, "blue": 0.25},
}
SCORE_ANSWER = {
    "type": "score",
    "score": 0.5,
    "confidence": 0,
    "legend": {"0": "low", "1": "high"},
    "probabilities": {"0": 0.5, "1": 0.5},
}


@pytest.fixture
def input_path(tmp_path):
    return write_json_lines(
        tmp_path / "in.jsonl", ({"text": f"row {i}", "q": True} for i in range(100))
    )


@pytest.fixture(params=["batch", "eval"])
def run_workflow(request, input_path, tmp_path):
    """A function that runs or resumes a workflow on a URL, with a new client."""

    def run(url):
        with closing(EndpointClient(url)) as client:
            if request.param == "batch":
                return run_batch(client, input_path, tmp_path / "out.csv", NOUL).row_count
            items = levsgl.read_tasks(input_path, questions=NOUL, column="text")
            return len(levsgl.evaluate(client, items, save=tmp_path / "run.jsonl").observations)

    return run


def request_answer(question, answer):
    response = (
        200,
        {},
        {"model": "first", "usage": {}, "answers": {"q": answer} if answer else {}},
    )
    with serve_endpoint(lambda _: response) as url, closing(EndpointClient(url)) as client:
        return client.system_one("long state " * 500, {"q": question}).answers["q"]


@pytest.mark.parametrize(
    ("question", "answer", "message"),
    [
        (NOUL["q"], {"type": "noul", "noul": 7.5}, "noul is 7.5"),
        (NOUL["q"], {"type": "noul", "noul": -0.1}, "noul is -0.1"),
        (NOUL["q"], CHOICE_ANSWER, "type is choice, not noul"),
        (NOUL["q"], None, "missing"),
        (COLOUR_QUESTION, CHOICE_ANSWER | {"probabilities": {"green": 1}}, "'green' is not one"),
        (COLOUR_QUESTION, CHOICE_ANSWER | {"choice": "green"}, "'green' is not one"),
        (COLOUR_QUESTION, CHOICE_ANSWER | {"probabilities": {"red": 2, "blue": -1}}, "'red' is 2"),
        (COLOUR_QUESTION, CHOICE_ANSWER | {"probabilities": {"red": 0.4}}, "sum to 0.4"),
        (COLOUR_QUESTION, CHOICE_ANSWER | {"confidence": 50}, "confidence is 50"),
        (SCORE, SCORE_ANSWER | {"probabilities": {"1": 0.5, "2": 0.5}}, "2 is not one"),
        (SCORE, SCORE_ANSWER | {"score": 2}, "score is 2"),
        (COLOUR_QUESTION | {"x_max_error": 0.1}, CHOICE_ANSWER, "ignored x_max_error"),
        (COLOUR_QUESTION | {"x_coverage": 0.9}, CHOICE_ANSWER, "ignored x_coverage"),
        (
            COLOUR_QUESTION | {"x_coverage": 0.9, "x_per_option": True},
            CHOICE_ANSWER | {"x_set": ["red"]},
            "no x_per_option",
        ),
        (
            COLOUR_QUESTION | {"x_coverage": 0.9},
            CHOICE_ANSWER | {"x_set": ["green"]},
            "'green' in x_set",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_answer_raises_engine_error(question, answer, message):
    with pytest.raises(levsgl.EngineError, match=message):
        request_answer(question, answer)


def test_uncompressed_request_returns_rounded_answer_with_guarantees():
    answer = request_answer(
        SCORE | {"x_max_error": 0.1, "x_coverage": 0.9},
        SCORE_ANSWER | {"probabilities": {"0": 0.5, "1": 0.49}, "x_abstain": False, "x_set": [0]},
    )
    assert (answer.x_abstain, answer.x_set) == (False, [0])


@pytest.mark.parametrize("change", [{"model": "second"}, {"probability": 0.25}], ids=str)
def test_model_changed_midway_stops_run_and_prevents_resume(run_workflow, change):
    request_indices = count()

    def respond(body):
        return build_response(body, **(change if next(request_indices) > 50 else {}))

    with serve_endpoint(respond) as url:
        with pytest.raises(levsgl.EngineError, match="changed during the run"):
            run_workflow(url)
        with pytest.raises(levsgl.DataError, match=r"not serving second|probe prompts"):
            run_workflow(url)


def test_finished_run_is_reused_only_under_the_same_model_name(run_workflow):
    states, model_names = [], ["first"]

    def respond(body):
        states.append(body["state"])
        return build_response(body, model_names[-1])

    with serve_endpoint(respond) as url:
        assert [run_workflow(url), run_workflow(url), states.count("row 7")] == [100, 100, 1]
        model_names.append("second")
        with pytest.raises(levsgl.DataError, match="serving first, not serving second"):
            run_workflow(url)


def test_status_413_fails_only_its_row(input_path, tmp_path):
    def respond(body):
        return (413, {}, {"detail": "large"}) if body["state"] == "row 3" else build_response(body)

    with serve_endpoint(respond) as url, closing(EndpointClient(url)) as client:
        results = [run_batch(client, input_path, tmp_path / "out.csv", NOUL) for _ in range(2)]
    assert [(result.row_count, result.failed_row_count) for result in results] == [(100, 1)] * 2
    assert "413 large" in read_csv_rows(tmp_path / "out.csv")[3]["error"]


@pytest.mark.parametrize("status", [429, 529])
def test_batch_under_rate_limit_finishes_with_few_rejections(input_path, tmp_path, status):
    lock, accepted_times, rejected_states = threading.Lock(), [], []

    def respond(body):
        with lock:
            now = time.monotonic()
            if len(accepted_times) >= 10 and now - accepted_times[-10] < 0.1:
                rejected_states.append(body["state"])
                return status, {"retry-after": "0.1"}, {}
            accepted_times.append(now)
        return build_response(body)

    with serve_endpoint(respond) as url, closing(EndpointClient(url)) as client:
        result = run_batch(client, input_path, tmp_path / "out.csv", NOUL)
    assert (result.row_count, result.failed_row_count) == (100, 0)
    assert len(rejected_states) < 100


def test_rejected_request_is_not_repeated_before_retry_after():
    request_times = []

    def respond(body):
        request_times.append(time.monotonic())
        return (429, {"retry-after": "0.1"}, {}) if len(request_times) < 5 else build_response(body)

    with serve_endpoint(respond) as url, closing(EndpointClient(url)) as client:
        assert client.system_one("state", NOUL).nouls["q"].noul == 0.75
    assert request_times[-1] - request_times[0] >= 0.4


def test_retry_after_beyond_timeout_raises():
    with (
        serve_endpoint(lambda _: (429, {"retry-after": "86400"}, {})) as url,
        closing(EndpointClient(url)) as client,
        pytest.raises(levsgl.EngineUnavailableError, match="no request within 600 s"),
    ):
        client.system_one("state", NOUL)


def test_interrupt_ends_batch_while_server_is_stalled(input_path, tmp_path):
    is_stalled, is_released = threading.Event(), threading.Event()

    def respond(body):
        if body["state"].startswith("row"):
            is_stalled.set()
            is_released.wait()
        return build_response(body)

    (tmp_path / "q.json").write_text(json.dumps(NOUL))
    command = [
        VENV_BIN_DIRECTORY / "levsgl",
        "batch",
        input_path,
        "--column=text",
        "--questions=q.json",
    ]
    with (
        serve_endpoint(respond) as url,
        subprocess.Popen(
            [*command, "--out=out.csv", "--endpoint", url],
            cwd=tmp_path,
            # A background job inherits an ignored SIGINT.
            preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
        ) as process,
    ):
        try:
            assert is_stalled.wait(120)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            is_released.set()
            process.kill()
