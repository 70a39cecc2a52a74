import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

import levsgl
from levsgl_server.app import create_app
from tests.support.data import (
    COLOUR_QUESTION,
    NOUL,
    QUESTIONS,
    STATE,
    TICKET,
    assert_close,
    build_nouls,
    generate_colour_rows,
    generate_prose,
    read_shared_rows,
)
from tests.support.http import build_request_body, parse_error, parse_result
from tests.support.models import ReferenceModel
from tests.support.servers import post_request, serve_app, wait_until
from tests.support.stepping import StepController


def get_json_shape(value):
    if isinstance(value, dict):
        return {
            key: get_json_shape(item) for key, item in value.items() if not key.startswith("x_")
        }
    return float if isinstance(value, int | float) else type(value)


def test_recorded_requests_return_recorded_status_and_shape(authenticated_url):
    for recorded_exchange in read_shared_rows("wire/recorded.jsonl"):
        body, expected = recorded_exchange["request"], recorded_exchange["response"]
        if body is None:
            model_list = httpx2.get(
                f"{authenticated_url}/v1/models", headers={"Authorization": "Bearer one"}
            ).json()
            assert get_json_shape(model_list["models"][0]) == get_json_shape(expected["models"][0])
            continue
        if "assets" in body:
            continue
        if "max-tokens" in recorded_exchange["source"]:
            body["state"][0]["body"] = "决" * 34_000
        response = post_request(
            authenticated_url,
            body,
            {401: "wrong", 403: None}.get(recorded_exchange["status"], "one"),
        )
        assert response.status_code == recorded_exchange["status"], recorded_exchange["source"]
        if recorded_exchange["status"] == 200:
            assert get_json_shape(response.json()) == get_json_shape(expected), recorded_exchange[
                "source"
            ]
        elif recorded_exchange["status"] == 422:
            actual_problem, expected_problem = response.json()["detail"][0], expected["detail"][0]
            assert (actual_problem["type"], actual_problem["loc"]) == (
                expected_problem["type"],
                expected_problem["loc"],
            )
        else:
            assert response.json()["detail"]["error_type"] == expected["detail"]["error_type"]


def test_http_result_matches_python_result_and_updates_metrics(url, tiny_decider):
    response = post_request(url, TICKET | {"unknown": 1}, key="ignored without keys")
    assert_close(parse_result(response), tiny_decider.system_one(STATE, QUESTIONS))
    assert re.fullmatch(r"engine;dur=[\d.]+, total;dur=[\d.]+", response.headers["server-timing"])
    metrics = httpx2.get(f"{url}/metrics").text
    assert 'levsgl_requests_total{status="200"} 1.0' in metrics
    assert "levsgl_decisions_total 3.0" in metrics
    assert httpx2.get(f"{url}/docs").status_code == httpx2.get(f"{url}/health").status_code == 200


@pytest.mark.parametrize(
    ("body", "headers", "expected"),
    [
        (b"{", {}, (422, "json_invalid")),
        (b"[]", {}, (422, "model_type")),
        (b"[" * 5000, {}, (422, "json_invalid")),
        (b"x" * (32 * 2**20 + 1), {}, (413, "request_too_large")),
        (TICKET, {"Content-Encoding": "br"}, (415, "api_usage_error")),
        (b"--x--", {"Content-Type": "multipart/form-data; boundary=x"}, (400, "api_usage_error")),
        (build_request_body(assets={"<image 1>": {"type": "image"}}), {}, (400, "api_usage_error")),
        (build_request_body(questions={"q": {"type": "box"}}), {}, (400, "api_usage_error")),
        (build_request_body(json.loads("[" * 64 + "]" * 64)), {}, (422, "value_error")),
        (build_request_body(generate_prose(9000)), {}, (400, "max_tokens_exceeded")),
        (build_request_body(x_effort="low"), {}, (400, "api_usage_error")),
        (
            build_request_body(questions={"q": NOUL["q"] | {"x_max_error": 0.05}}),
            {},
            (400, "api_usage_error"),
        ),
        (TICKET, {"Host": "rebound.example"}, (403, "permission_error")),
        (TICKET, {"Origin": "https://page.example"}, (403, "permission_error")),
        (TICKET, {"Origin": "null"}, (403, "permission_error")),
    ],
    ids=lambda _: "",
)
def test_invalid_request_returns_status_and_error_type(url, body, headers, expected):
    assert parse_error(post_request(url, body, headers=headers)) == expected


def test_unknown_route_returns_protocol_error_body(url):
    assert parse_error(httpx2.get(f"{url}/nowhere")) == (404, "not_found_error")
    assert parse_error(httpx2.get(f"{url}/v1/systemone"))[0] == 405


def test_identical_questions_return_equal_answers(url):
    answers = parse_result(
        post_request(
            url,
            build_request_body(
                questions={"a": QUESTIONS["team"], **build_nouls(5), "b": QUESTIONS["team"]}
            ),
        )
    ).probabilities
    assert answers["a"] == pytest.approx(answers["b"], abs=1e-6)


def test_answers_are_equal_when_cold_cached_or_concurrent(url):
    cold_result, cached_result = (parse_result(post_request(url, TICKET)) for _ in range(2))
    with ThreadPoolExecutor(8) as pool:
        concurrent_responses = list(
            pool.map(
                lambda i: post_request(
                    url, build_request_body(generate_prose(50, i)) if i else TICKET
                ),
                range(8),
            )
        )
    assert_close(cold_result, cached_result)
    assert_close(cold_result, parse_result(concurrent_responses[0]))


def test_three_hundred_nouls_are_answered_in_order(url):
    assert list(
        parse_result(post_request(url, build_request_body(questions=build_nouls(300)))).answers
    ) == list(build_nouls(300))


def test_criteria_accept_objects_and_reject_null_levels(url):
    choice = {"type": "choice", "criteria": {"a": {"what": "x"}, "b": None}, "x_note": 1}
    assert post_request(url, build_request_body(questions={"q": choice})).status_code == 200
    assert (
        post_request(
            url, build_request_body(questions={"q": {"type": "score", "criteria": [None, "high"]}})
        ).status_code
        == 422
    )


def test_too_many_options_return_422_before_tokenization(url, tiny_decider, monkeypatch):
    monkeypatch.setattr(
        tiny_decider.prompt_builder.chat_template.prompt_tokenizer, "encode_all", None
    )
    choice = {"type": "choice", "criteria": dict.fromkeys(map(str, range(100_000)))}
    assert parse_error(post_request(url, build_request_body(questions={"q": choice}))) == (
        422,
        "value_error",
    )


def test_long_option_is_scored_on_one_token(url, tiny_model_directory, tiny_decider):
    criteria = {"red": None, "blue " + generate_prose(300): "very " * 300}
    body = build_request_body(questions={"q": {"type": "choice", "criteria": criteria}})
    [branch] = tiny_decider.respond(body).trace.branches
    assert branch.codes == [" Red", " Blue"]
    ReferenceModel(tiny_model_directory()).assert_matches(tiny_decider.respond(body))
    assert list(parse_result(post_request(url, body)).probabilities["q"].values()) == pytest.approx(
        branch.raw
    )


def test_reversed_options_preserve_trained_model_choice(trained_adapter):
    questions = {
        "forward": COLOUR_QUESTION,
        "reversed": COLOUR_QUESTION | {"criteria": {"blue": None, "red": None}},
    }
    with levsgl.load(trained_adapter[0]) as decider, serve_app(create_app(decider)) as url:
        for row in generate_colour_rows(6, seed=4):
            result = parse_result(post_request(url, build_request_body(row["state"], questions)))
            assert [answer.choice for answer in result.choices.values()] == [
                row["labels"]["colour"]
            ] * 2


def test_concurrent_requests_are_batched_without_blocking_event_loop(url, tiny_decider):
    step_controller = StepController(tiny_decider)
    step_controller.block_steps()
    with ThreadPoolExecutor(9) as pool:
        pool.submit(post_request, url, TICKET)
        step_controller.step_started.acquire()
        responses = [
            pool.submit(post_request, url, build_request_body(generate_prose(20, i)))
            for i in range(8)
        ]
        wait_until(lambda: step_controller.queued_action_count == 8)
        assert httpx2.get(f"{url}/v1/models").status_code == 200
        step_controller.unblock_steps()
    assert [response.result().status_code for response in responses] == [200] * 8
    assert len(step_controller.step_token_counts) == 2


def test_health_returns_503_after_engine_closes(url, tiny_decider):
    tiny_decider.close()
    assert (
        parse_error(httpx2.get(f"{url}/health"))
        == parse_error(post_request(url, TICKET))
        == (503, "engine_unavailable")
    )
