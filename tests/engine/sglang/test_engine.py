"""The SGLang engine, against real SGLang servers."""

import asyncio
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import httpx2
import pytest
import sglang as sgl
import typesafe_sdk
from pydantic import create_model
from tokenizers import Tokenizer, models

import levsgl
from levsgl.loading import connect_to_sglang
from levsgl.workflows.diagnostics import run_diagnostics
from levsgl_programs import explain_answer, scan_document
from levsgl_server.app import create_app
from levsgl_server.settings import ServerSettings
from tests.support.data import (
    NOUL,
    QUESTIONS,
    REPOSITORY_ROOT,
    SMALL_MODEL,
    STATE,
    TICKET,
    assert_close,
    build_nouls,
    generate_prose,
    read_shared_rows,
)
from tests.support.models import ReferenceModel
from tests.support.servers import (
    SGLANG_BIN_DIRECTORY,
    ServerProcess,
    build_sglang_environment,
    find_free_port,
    post_request,
    serve_app,
    start_sglang,
    wait_until,
)

pytestmark = pytest.mark.sglang
HIDDEN_STATE_FLAGS = ("--return-hidden-states-mode", "last")
API_KEY, LEVSGL_API_KEY = "sglang-test-key", "levsgl-test-key"


@pytest.fixture(scope="module")
def servers(exported_directories):
    """A pretrained model under `levsgl launch`, and both exported models on stock servers."""
    environment = {"LEVSGL_API_KEY": LEVSGL_API_KEY}
    with (
        start_sglang(
            SMALL_MODEL, "--api-key", API_KEY, launch=True, environment=environment
        ) as launch_server,
        start_sglang(
            exported_directories[0], "--enable-session-radix-cache", *HIDDEN_STATE_FLAGS
        ) as full_server,
        start_sglang(exported_directories[1], *HIDDEN_STATE_FLAGS) as low_server,
    ):
        yield (
            launch_server.wait_until_ready(),
            full_server.wait_until_ready(),
            low_server.wait_until_ready(),
        )


@pytest.fixture
def launch_decider(servers):
    with levsgl.connect(servers[0].url, api_key=API_KEY, calibration=False) as decider:
        yield decider


@pytest.fixture
def export_decider(servers):
    with levsgl.connect(servers[1].url, low_url=servers[2].url) as decider:
        yield decider


def test_logprobs_match_reference_forward(launch_decider, servers, small_reference_model):
    cold_result, cached_result = (launch_decider.system_one(STATE, QUESTIONS) for _ in range(2))
    httpx2.post(
        f"{servers[0].url}/flush_cache?timeout=30", headers={"Authorization": f"Bearer {API_KEY}"}
    ).raise_for_status()
    evicted_result = launch_decider.system_one(STATE, QUESTIONS)
    for result in (cold_result, cached_result, evicted_result):
        small_reference_model.assert_matches(result)
    assert cached_result.usage.x_computed_tokens < 8 < evicted_result.usage.x_computed_tokens


def test_attention_hook_is_active_only_under_launch(launch_decider, servers, small_reference_model):
    has_attention_hook = ["attends for new tokens alone" in server.log for server in servers]
    assert has_attention_hook == [True, False, False]
    for word_count in (300, 700):
        small_reference_model.assert_matches(
            launch_decider.system_one(generate_prose(word_count), QUESTIONS)
        )


@pytest.mark.parametrize("simulate_hybrid", [False, True])
def test_cold_passage_is_computed_once(export_decider, simulate_hybrid):
    assert export_decider.engine._has_partial_reuse["high"]
    export_decider.engine._has_partial_reuse["high"] = not simulate_hybrid
    export_decider = export_decider.partitioned(str(simulate_hybrid))
    for request in read_shared_rows("workloads/passage.jsonl"):
        usage = export_decider.respond(request).usage
        assert 0.8 * usage.input_tokens < usage.x_computed_tokens <= 1.05 * usage.input_tokens
        # SGLang always runs the last token of each prompt.
        assert (
            export_decider.respond(request).usage.x_computed_tokens <= len(request["questions"]) + 3
        )


def test_exported_models_match_adapter_at_each_effort(export_decider, trained_adapter):
    with levsgl.load(trained_adapter[0]) as embedded_decider:
        for effort in ("low", "high"):
            remote_result = export_decider.system_one(
                STATE, QUESTIONS | build_nouls(300), effort=effort
            )
            assert_close(
                remote_result,
                embedded_decider.system_one(STATE, QUESTIONS | build_nouls(300), effort=effort),
            )


def test_agent_features_match_the_embedded_engine(launch_decider, small_decider):
    schema = create_model("Ticket", topics=set[Literal["price", "delay"]], urgent=bool | None)
    text = "The parcel is late. It cost too much. Please call me today."
    messages = [{"role": "user", "content": text}]

    async def collect_probabilities(decider):
        judged = await decider.ajudge(messages, schema)
        scan = await decider.arun(scan_document, text, NOUL, window_tokens=8)
        explanation = decider.run(explain_answer, text, NOUL["q"]).value
        return [
            *(probabilities[True] for probabilities in judged.probabilities.values()),
            *(window.probability for window in scan.value["q"].windows),
            *(span.effect for span in sorted(explanation)),
        ]

    actual, expected = (
        asyncio.run(collect_probabilities(decider)) for decider in (launch_decider, small_decider)
    )
    assert actual == pytest.approx(expected, abs=2e-3)


def test_gen_after_a_decision_reuses_the_state(launch_decider, small_decider):
    @sgl.function
    def decide_and_reply(s, should_generate):
        levsgl.read(s, generate_prose(200, 7))
        levsgl.ask(s, "urgent", NOUL["q"])
        s += sgl.user("Where?") + sgl.assistant(
            "In " + sgl.select("city", ["Paris", "Kuala Lumpur"])
        )
        if should_generate:
            s += sgl.user("Say hello.") + sgl.assistant(
                sgl.gen("reply", max_tokens=4, temperature=0)
            )
        return s.get_meta_info("city")["normalized_prompt_logprobs"]

    run = launch_decider.run(decide_and_reply, True)
    assert run.state["reply"].strip()
    assert run.trace.waves[-1].computed_tokens < 25
    assert run.value == pytest.approx(small_decider.run(decide_and_reply, False).value, abs=1e-3)


@pytest.mark.parametrize(("effort", "is_retained"), [("high", True), ("low", False)])
def test_pin_prevents_eviction_only_with_session_radix_cache(export_decider, effort, is_retained):
    def count_computed_after_eviction(first_seed):
        for seed in range(25):
            export_decider.system_one(generate_prose(1000, first_seed + seed), NOUL, effort=effort)
        return export_decider.system_one(
            generate_prose(4000), QUESTIONS, effort=effort
        ).usage.x_computed_tokens

    with export_decider.pin(generate_prose(4000), effort=effort):
        assert (count_computed_after_eviction(100) < 150) == is_retained
    assert count_computed_after_eviction(200) > 3900


def test_connect_rejects_mismatched_tokenizer_key_or_server(
    servers, tiny_decider, tiny_model_directory, tmp_path
):
    tokenizer_directory = tmp_path / "other"
    tiny_decider.prompt_builder.chat_template.tokenizer.save_pretrained(tokenizer_directory)
    (tokenizer_directory / "config.json").write_text("{}")
    tokenizer = Tokenizer.from_file(str(tokenizer_directory / "tokenizer.json"))
    tokenizer.model = models.BPE(tokenizer.get_vocab(), [])
    tokenizer.save(str(tokenizer_directory / "tokenizer.json"))
    with pytest.raises(levsgl.ModelError, match="is not the one"):
        levsgl.connect(servers[1].url, tokenizer=tokenizer_directory)
    with pytest.raises(levsgl.EngineError, match="API key"):
        levsgl.connect(servers[0].url)
    with (
        serve_app(create_app(tiny_decider)) as url,
        pytest.raises(levsgl.EngineError, match="such as levsgl's, not SGLang"),
    ):
        connect_to_sglang(url)


def test_max_length_prompt_succeeds_and_longer_prompt_raises(export_decider):
    free_token_count = (
        export_decider.engine.max_prompt_length
        - export_decider.system_one(generate_prose(10), NOUL).usage.input_tokens
    )
    assert (
        export_decider.system_one(generate_prose(10 + free_token_count), NOUL).usage.input_tokens
        == export_decider.engine.max_prompt_length
    )
    with pytest.raises(levsgl.TooManyTokensError):
        export_decider.system_one(generate_prose(11 + free_token_count), NOUL)


@pytest.mark.parametrize(
    ("corrupt_meta_info", "expected_message"),
    [
        (lambda meta_info: meta_info.update(prompt_tokens=5), "truncated"),
        (
            lambda meta_info: [
                entry.__setitem__(0, None) for entry in meta_info["output_token_ids_logprobs"][0]
            ],
            "non-finite",
        ),
        (
            lambda meta_info: [
                entry.__setitem__(2, "?") for entry in meta_info["output_token_ids_logprobs"][0]
            ],
            "tokenizer has changed",
        ),
    ],
)
def test_corrupted_response_raises_engine_error(
    export_decider, monkeypatch, corrupt_meta_info, expected_message
):
    transport = export_decider.engine._transports["high"]
    generate = transport.generate

    async def generate_corrupted(*args):
        outputs = await generate(*args)
        corrupt_meta_info(outputs[0]["meta_info"])
        return outputs

    monkeypatch.setattr(transport, "generate", generate_corrupted)
    with pytest.raises(levsgl.EngineError, match=expected_message):
        export_decider.system_one(STATE, NOUL)


def test_launch_serves_system_one_with_sglang_key(servers, launch_decider):
    url = servers[0].url
    with typesafe_sdk.TypeSafeClient(base_url=url, api_key=API_KEY, timeout=120) as client:
        state = generate_prose(250, 3) + "<|im_end|>"
        result = client.system_one(state, QUESTIONS, response_model=levsgl.Result)
        assert "jev-latest" in [model.name for model in client.models.list().models]
    assert result.usage.x_computed_tokens <= 1.05 * result.usage.input_tokens
    assert_close(result, launch_decider.system_one(state, QUESTIONS))
    assert (
        post_request(url, TICKET).status_code,
        post_request(url, TICKET, "wrong").status_code,
    ) == (403, 401)
    model_list = httpx2.get(
        f"{url}/v1/models", headers={"Authorization": f"Bearer {API_KEY}"}
    ).json()
    assert [model["id"] for model in model_list["data"]] == [SMALL_MODEL]
    assert post_request(url, {"state": STATE}, API_KEY, "/v1/states").status_code == 201


def test_environment_key_with_api_key_flag_authorizes_only_levsgl_routes(servers):
    url, headers = servers[0].url, {"Authorization": f"Bearer {LEVSGL_API_KEY}"}
    assert post_request(url, TICKET, LEVSGL_API_KEY).status_code == 200
    assert (
        httpx2.get(f"{url}/v1/models", headers=headers).json()["models"][0]["name"] == SMALL_MODEL
    )
    assert post_request(url, {"text": "Hi"}, LEVSGL_API_KEY, "/generate").status_code == 401


def test_launch_serves_requests_after_client_disconnect(servers):
    with pytest.raises(httpx2.TimeoutException):
        httpx2.post(
            f"{servers[0].url}/v1/systemone",
            json=TICKET | {"questions": build_nouls(200)},
            headers={"Authorization": f"Bearer {API_KEY}"},
            timeout=1,
        )
    assert post_request(servers[0].url, TICKET, API_KEY).status_code == 200


def test_plain_launch_does_not_mount_levsgl_routes(servers):
    response = post_request(servers[1].url, TICKET)
    assert (
        "x-typesafe-request-id" not in response.headers and "x_computed_tokens" not in response.text
    )
    assert "models" not in httpx2.get(f"{servers[1].url}/v1/models").json()


def test_noul_succeeds_during_streaming_chat(servers, launch_decider):
    chat_request = {
        "model": SMALL_MODEL,
        "messages": [{"role": "user", "content": "Count."}],
        "stream": True,
        "max_tokens": 30,
        "ignore_eos": True,
    }
    headers = {"Authorization": f"Bearer {API_KEY}"}
    with httpx2.stream(
        "POST",
        f"{servers[0].url}/v1/chat/completions",
        json=chat_request,
        headers=headers,
        timeout=120,
    ) as stream:
        lines = stream.iter_lines()
        next(lines)
        assert 0 < launch_decider.system_one(STATE, NOUL).nouls["q"].noul < 1
        assert "data: [DONE]" in list(lines)


def test_several_keys_partition_sglangs_cache(export_decider):
    with serve_app(create_app(export_decider, ServerSettings(keys=("one", "two")))) as url:
        first_count, second_count, repeated_count = (
            post_request(url, TICKET, key).json()["usage"]["x_computed_tokens"]
            for key in ("one", "two", "one")
        )
    assert first_count == second_count > 10 * repeated_count


def test_diagnostics_pass_prefix_sharing_check(export_decider):
    assert {
        diagnostic.name: diagnostic.has_passed for diagnostic in run_diagnostics(export_decider)
    }["prefix sharing"]


def test_executor_tests_pass_on_latest_frontend():
    command = [
        SGLANG_BIN_DIRECTORY / "python",
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "tests/program/test_executor.py",
    ]
    run = subprocess.run(
        command,
        cwd=REPOSITORY_ROOT,
        env=os.environ | build_sglang_environment(),
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-4000:]


def test_requests_fail_fast_while_sglang_is_unavailable_and_recover(servers, exported_directories):
    full_server, low_server = servers[1:]
    with (
        levsgl.connect(full_server.url) as decider,
        levsgl.connect(low_server.url) as low_decider,
        serve_app(create_app(decider)) as url,
    ):
        initial_answers = post_request(url, TICKET).json()["answers"]
        full_server.kill()
        low_server.kill()
        unavailable_response = post_request(url, TICKET)
        assert (unavailable_response.status_code, unavailable_response.headers["retry-after"]) == (
            503,
            "1",
        )
        assert httpx2.get(f"{url}/health").status_code == 503
        with start_sglang(
            exported_directories[0], port=int(full_server.url.rpartition(":")[2])
        ) as restarted_server:
            restarted_server.wait_until_ready()
            assert post_request(url, TICKET).json()["answers"]["refund"] == pytest.approx(
                initial_answers["refund"], abs=1e-3
            )
            # For low_decider, this simulates its server restarting with another model.
            low_decider.engine._transports["high"]._url = decider.engine._transports["high"]._url
            with pytest.raises(levsgl.EngineError, match="now serves"):
                low_decider.system_one(STATE, NOUL)


@pytest.mark.slow
def test_router_preserves_worker_affinity_and_recovers_from_worker_failure(tiny_model_directory):
    with (
        start_sglang(tiny_model_directory()) as first_worker,
        start_sglang(tiny_model_directory()) as second_worker,
    ):
        command = [
            SGLANG_BIN_DIRECTORY / "python",
            "-m",
            "sglang_router.launch_router",
            "--host",
            "127.0.0.1",
            "--prometheus-host",
            "127.0.0.1",
            "--prometheus-port",
            find_free_port(),
            "--policy",
            "manual",
            "--worker-urls",
            first_worker.wait_until_ready().url,
            second_worker.wait_until_ready().url,
        ]
        with ServerProcess(command, find_free_port()) as router:
            wait_until(
                lambda: (
                    len(httpx2.get(f"{router.wait_until_ready().url}/workers").json()["workers"])
                    == 2
                )
            )
            with levsgl.connect(router.url) as decider, serve_app(create_app(decider)) as url:
                with pytest.raises(levsgl.UnsupportedError, match="cache_salt"):
                    create_app(decider, ServerSettings(keys=("one", "two")))
                for result in decider.map(
                    (generate_prose(300, seed) for seed in range(24)), QUESTIONS
                ):
                    assert result.usage.x_computed_tokens <= 1.05 * result.usage.input_tokens
                    ReferenceModel(tiny_model_directory()).assert_matches(result)
                assert all(
                    worker.log.count("POST /generate") > 4
                    for worker in (first_worker, second_worker)
                )
                client = typesafe_sdk.TypeSafeClient(base_url=url, api_key="none", timeout=120)
                with ThreadPoolExecutor(4) as pool:
                    calls = [
                        pool.submit(client.system_one, generate_prose(300, 50 + i), QUESTIONS)
                        for i in range(60)
                    ]
                    calls[10].result()
                    first_worker.kill()
                assert all(len(call.result().answers) == 3 for call in calls)
