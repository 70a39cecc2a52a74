import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from fastapi import FastAPI, Response

from levsgl_server.app import create_app
from levsgl_server.request_limits import zstd
from levsgl_server.settings import ServerSettings
from tests.support.data import (
    NOUL,
    QUESTIONS,
    TICKET,
    generate_prose,
)
from tests.support.http import build_request_body, parse_error, parse_result
from tests.support.servers import post_request, serve_app, wait_until
from tests.support.stepping import StepController


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [("gzip", gzip.compress), ("X-GZIP", gzip.compress), ("zstd", zstd.compress)],
)
def test_compressed_body_is_decoded_within_size_limit(url, encoding, compress):
    headers, compressed_body = {"Content-Encoding": encoding}, compress(json.dumps(TICKET).encode())
    assert list(parse_result(post_request(url, compressed_body, headers=headers)).answers) == list(
        QUESTIONS
    )
    assert parse_error(post_request(url, compressed_body[:-9], headers=headers)) == (
        400,
        "api_usage_error",
    )
    assert parse_error(post_request(url, compress(bytes(33 * 2**20)), headers=headers)) == (
        413,
        "request_too_large",
    )


def test_overload_returns_529_and_disconnect_frees_slot(tiny_decider):
    step_controller = StepController(tiny_decider)
    step_controller.block_steps()
    body = json.dumps(build_request_body(generate_prose(3000))).encode()
    with serve_app(create_app(tiny_decider, ServerSettings(max_requests=1))) as url:
        with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as client:
            client.sendall(
                b"POST /v1/systemone HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b"
                % (len(body), body)
            )
            step_controller.step_started.acquire()
            overload_response = post_request(url, TICKET)
            assert (parse_error(overload_response), overload_response.headers["retry-after"]) == (
                (529, "overloaded_error"),
                "1",
            )
        wait_until(lambda: not step_controller.active_requests)
        step_controller.unblock_steps()
        usage = parse_result(post_request(url, body)).usage
    assert (
        usage.x_computed_tokens
        == usage.input_tokens - tiny_decider.engine.scheduler.config.max_batched_tokens
    )


def connect(url):
    return socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), timeout=60)


@pytest.mark.parametrize(
    "body",
    [
        {"state": "x", "questions": NOUL},
        build_request_body(model="typesafe/jev-1.13"),
        json.dumps(build_request_body("half an emoji \ud83d")).encode(),
    ],
)
def test_requests_that_other_servers_accept_are_answered(url, body):
    assert list(parse_result(post_request(url, body)).answers) == ["q"]


def build_choices(question_count, name_length=1):
    criteria = dict.fromkeys(f"{i}{'x' * name_length}" for i in range(255))
    return {str(i): {"type": "choice", "criteria": criteria} for i in range(question_count)}


@pytest.mark.parametrize(
    ("body", "status", "text"),
    [
        (build_request_body(images=["picture.png"]), 400, "images"),
        (build_request_body({"photo": "data:image/png;base64,AAAA"}), 400, "images"),
        (build_request_body([{"content": [{"type": "image_url"}]}]), 400, "images"),
        (b'{"state": "x", "questions": {"q": {"criteria": {"a": 1, "a": 2}}}}', 422, "key 'a'"),
        (build_request_body(x_efort="low"), 422, "x_effort"),
        (build_request_body(questions={"q" * 50_000: NOUL["q"]}), 422, "50,000 characters"),
        (
            build_request_body(questions={"q": dict.fromkeys(map(str, range(99)))}),
            422,
            "field names",
        ),
        (build_request_body([[{}] * 1000] * 1000), 422, "JSON values"),
        (build_request_body(questions=build_choices(300)), 400, "76,500 options"),
        (build_request_body(questions=build_choices(20, 1000)), 400, "characters"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_request_is_refused_before_it_is_tokenized(
    url, tiny_decider, monkeypatch, body, status, text
):
    monkeypatch.setattr(
        tiny_decider.prompt_builder.chat_template.prompt_tokenizer, "encode_all", None
    )
    response = post_request(url, body)
    assert response.status_code == status and text in response.text and len(response.text) < 500


def test_one_key_can_fill_neither_the_slots_nor_the_bodies_of_another(tiny_decider):
    header = (
        b"POST /v1/systemone HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer one\r\nContent-Length: "
    )
    body = json.dumps(TICKET).encode()
    settings, controller = (
        ServerSettings(keys=("one", "two"), max_requests=2),
        StepController(tiny_decider),
    )
    with serve_app(create_app(tiny_decider, settings)) as url, ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(connect(url)).sendall(header + b"99\r\n\r\n{")
        assert post_request(url, build_request_body("a"), "one").status_code == 200
        controller.block_steps()
        for _ in range(2):
            stack.enter_context(connect(url)).sendall(header + b"%d\r\n\r\n%b" % (len(body), body))
        wait_until(lambda: len(controller.active_requests) + controller.queued_action_count == 2)
        assert post_request(url, TICKET, "one").status_code == 529
        other_response = stack.enter_context(ThreadPoolExecutor()).submit(
            post_request, url, TICKET, "two"
        )
        wait_until(lambda: len(controller.active_requests) + controller.queued_action_count == 3)
        controller.unblock_steps()
        assert other_response.result().status_code == 200


def test_partial_header_and_unread_response_are_disconnected(monkeypatch):
    for name in ("HEADER_TIMEOUT_SECONDS", "WRITE_TIMEOUT_SECONDS"):
        monkeypatch.setattr(f"levsgl_server.connections.{name}", 0.3)
    app = FastAPI()
    app.get("/")(lambda: Response(bytes(30 * 2**20)))
    with ExitStack() as stack:
        with serve_app(app) as url:
            with connect(url) as client, suppress(ConnectionResetError):
                client.sendall(b"GET / HTTP/1.1\r\nHo")
                assert client.recv(1) == b""
            stack.enter_context(client := connect(url)).sendall(
                b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"
            )
            assert client.recv(4) == b"HTTP"
        with suppress(ConnectionResetError):
            assert sum(map(len, iter(lambda: client.recv(2**20), b""))) < 30 * 2**20
