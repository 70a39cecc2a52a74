"""Third-party clients and conformance suites, against `levsgl serve` in a subprocess."""

import asyncio
import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import httpx2
import psutil
import pydantic
import pytest
import typesafe_sdk

import levsgl
from benchmarks.load import run_load
from levsgl_server.app import create_app
from levsgl_server.request_limits import zstd
from tests.support.data import QUESTIONS, STATE, TICKET, build_nouls, generate_prose
from tests.support.servers import (
    VENV_BIN_DIRECTORY,
    post_request,
    serve_app,
    start_levsgl,
    wait_until,
)

API_KEY = "a-test-key"
# jevcompat expects 422 for an unknown question type, but the hosted API's recorded status is 400.
EXPECTED_JEVCOMPAT_FAILURES = {("errors.validation-shape", "invalid:type-boolean")}


@pytest.fixture(scope="module")
def server(tiny_model_directory):
    flags = ("--model", tiny_model_directory(), "--cache-gib", "0.01")
    with start_levsgl(*flags, environment={"LEVSGL_API_KEY": API_KEY}) as server:
        yield server.wait_until_ready()


def test_typesafe_sdk_sync_async_and_zstd_requests_succeed(server):
    async def send_async_request():
        async with typesafe_sdk.AsyncTypeSafeClient(base_url=server.url, api_key=API_KEY) as client:
            return await client.system_one(STATE, QUESTIONS, timeout=60)

    with typesafe_sdk.TypeSafeClient(base_url=server.url, api_key=API_KEY, timeout=60) as client:
        result = client.system_one(STATE, QUESTIONS)
        compressed_result = client.system_one(
            generate_prose(500), QUESTIONS, response_model=levsgl.Result
        )
        assert "jev-latest" in [model.name for model in client.models.list().models]
    assert result.request_id.startswith("req_")
    assert asyncio.run(send_async_request()).choices["team"].choice == result.choices["team"].choice
    assert compressed_result.raw_http_response.request.headers["content-encoding"] == "zstd"
    assert compressed_result.usage.x_computed_tokens > 500
    assert "tokens a second" in server.log
    assert API_KEY not in server.log and "March" not in server.log


def test_pydantic_ai_agent_returns_output_model(server):
    from pydantic_ai import Agent
    from pydantic_ai.models.typesafe import TypeSafeModel
    from pydantic_ai.providers.typesafe import TypeSafeProvider

    class Ticket(pydantic.BaseModel):
        """Triage a support ticket."""

        refund: bool = pydantic.Field(description="Is a refund requested?")
        page: Literal["https://a.example/x", "https://a.example/y"] = pydantic.Field(
            description="Which page?"
        )

    model = TypeSafeModel(
        "jev-latest", provider=TypeSafeProvider(base_url=server.url, api_key=API_KEY)
    )
    assert isinstance(asyncio.run(Agent(model, output_type=Ticket).run(STATE)).output, Ticket)


def test_langchain_classifier_returns_listed_choice(server):
    from langchain_typesafe import Choice, TypeSafeClassifier

    classifier = TypeSafeClassifier(base_url=server.url, api_key=API_KEY)
    response = classifier.invoke(
        {"state": STATE, "questions": {"team": Choice(**QUESTIONS["team"])}}
    )
    assert response.choices["team"].choice in QUESTIONS["team"]["criteria"]


def run_jevcompat(url, path, *flags):
    completed_process = subprocess.run(
        [VENV_BIN_DIRECTORY / "jevcompat", "test", url, "--json", path, *flags],
        capture_output=True,
        text=True,
    )
    assert completed_process.returncode == 0, completed_process.stdout
    results = json.loads(path.read_text())["results"]
    return {(result["id"], failure["case"]) for result in results for failure in result["findings"]}


def test_jevcompat_with_key_reports_only_expected_failures(server, tmp_path):
    assert (
        run_jevcompat(server.url, tmp_path / "report.json", "--key", API_KEY)
        == EXPECTED_JEVCOMPAT_FAILURES
    )


def test_jevcompat_without_key_reports_only_expected_failures(tiny_decider, tmp_path):
    with serve_app(create_app(tiny_decider)) as url:
        assert run_jevcompat(url, tmp_path / "report.json") == EXPECTED_JEVCOMPAT_FAILURES


def test_schemathesis_finds_no_server_error(server, tmp_path):
    command = [
        VENV_BIN_DIRECTORY / "schemathesis",
        "run",
        f"{server.url}/openapi.json",
        "--seed",
        "1",
        "--max-examples",
        "40",
        "--checks",
        "not_a_server_error",
        "--phases",
        "coverage,fuzzing",
        "--header",
        f"Authorization: Bearer {API_KEY}",
    ]
    completed_process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert completed_process.returncode == 0, completed_process.stdout


def test_server_under_load_answers_correctly_with_bounded_memory(server):
    load_report = run_load(
        server.url, API_KEY, server.process.pid, client_count=64, request_count=2000
    )
    assert load_report.mismatch_count == 0
    assert load_report.statuses.keys() <= {200, 400, 422, "cancelled"}
    assert load_report.statuses[200] == 1800
    assert (
        load_report.memory_mib[-1] < load_report.memory_mib[len(load_report.memory_mib) // 2] + 48
    )


def test_decompression_bomb_returns_413_with_bounded_memory(server):
    compressor, process = zstd.ZstdCompressor(), psutil.Process(server.process.pid)
    compressed_body = (
        b"".join(compressor.compress(bytes(2**24)) for _ in range(64)) + compressor.flush()
    )
    initial_rss = peak_rss = process.memory_info().rss
    with ThreadPoolExecutor(1) as pool:
        response = pool.submit(
            post_request, server.url, compressed_body, API_KEY, headers={"Content-Encoding": "zstd"}
        )
        while not response.done():
            peak_rss = max(peak_rss, process.memory_info().rss)
    assert response.result().status_code == 413
    assert peak_rss - initial_rss < 200 * 2**20


def test_sigterm_completes_requests_in_flight(server):
    def is_request_in_flight():
        metrics = httpx2.get(
            f"{server.url}/metrics", headers={"Authorization": f"Bearer {API_KEY}"}
        )
        return "levsgl_requests_in_flight 1.0" in metrics.text

    with ThreadPoolExecutor(1) as pool:
        response = pool.submit(
            post_request,
            server.url,
            TICKET | {"state": generate_prose(7000, 5), "questions": build_nouls(2000)},
            API_KEY,
        )
        wait_until(is_request_in_flight)
        server.process.send_signal(signal.SIGTERM)
    assert len(response.result().json()["answers"]) == 2000
    assert server.process.wait(60) in (0, -signal.SIGTERM)
