"""Against one real `levsgl launch` whose flags, keys and tokenizer all differ from the defaults."""

import hashlib
import json
import os
import shutil
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import orjson
import psutil
import pytest
import sglang as sgl
import transformers

import levsgl
from levsgl.cli.options import get_run_path
from levsgl.data.reader import RecordReader
from levsgl.evaluation import runs
from levsgl.models.identity import find_mismatch
from levsgl.protocol.request import parse_questions
from levsgl.workflows.batch import Batch
from tests.support.data import (
    COLOUR_QUESTION,
    NOUL,
    QUESTIONS,
    SMALL_MODEL,
    STATE,
    TICKET,
    assert_close,
    build_nouls,
    generate_colour_rows,
    generate_prose,
    write_json_lines,
)
from tests.support.models import save_tiny_model
from tests.support.servers import post_request, serve_app, start_sglang
from tests.support.sglang_proxy import SglangProxy

pytestmark = pytest.mark.sglang
API_KEY, SECOND_API_KEY = "first-levsgl-key", "second-levsgl-key"
AUTHORIZATION_HEADERS = {"Authorization": f"Bearer {API_KEY}"}
SERVED_MODEL_NAME = "support-triage"
MAX_QUEUED_REQUESTS = 8


def save_llama_tokenizer(model_directory):
    """Save a `LlamaTokenizer`, to which SGLang adds a BOS token and transformers does not."""
    source = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL)
    bpe_model = json.loads(source.backend_tokenizer.to_str())["model"]
    tokens = sorted(bpe_model["vocab"], key=bpe_model["vocab"].get)[:-256]
    tokens += [f"<0x{byte:02X}>" for byte in range(256)]
    vocabulary = {token.replace("Ġ", "▁"): index for index, token in enumerate(tokens)}
    merges = [tuple(part.replace("Ġ", "▁") for part in pair) for pair in bpe_model["merges"]]
    tokenizer = transformers.LlamaTokenizer(
        vocab=vocabulary,
        merges=[pair for pair in merges if "".join(pair) in vocabulary],
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        unk_token="<|endoftext|>",
        chat_template=source.chat_template,
    )
    tokenizer.save_pretrained(model_directory)
    return tokenizer


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = save_tiny_model("llama", tmp_path_factory.mktemp("settings") / "llama")
    save_llama_tokenizer(directory)
    return directory


@pytest.fixture(scope="module")
def embedded_decider(model_directory):
    with levsgl.load(model_directory, calibration=False, device="cpu") as decider:
        yield decider


@pytest.fixture(scope="module")
def server(model_directory, embedded_decider):
    question = parse_questions(NOUL)["q"]
    biased_token_id = embedded_decider.prompt_builder.render_question(question).label_token_ids[0]
    preferred_params = {
        "temperature": 0.25,
        "repetition_penalty": 1.5,
        "logit_bias": {biased_token_id: 5},
    }
    cpu_ids = sorted(os.sched_getaffinity(0))
    with start_sglang(
        model_directory,
        *("--dp-size", 2),
        *("--served-model-name", SERVED_MODEL_NAME),
        *("--max-queued-requests", MAX_QUEUED_REQUESTS),
        *("--preferred-sampling-params", json.dumps(preferred_params)),
        "--enable-session-radix-cache",
        launch=True,
        environment={
            "LEVSGL_API_KEY": f"{API_KEY}, {SECOND_API_KEY}",
            "SGLANG_CPU_OMP_THREADS_BIND": f"{cpu_ids[0]}|{cpu_ids[-1]}",
        },
    ) as process:
        yield process.wait_until_ready()


@pytest.fixture
def decider(server):
    with levsgl.connect(server.url, api_key=API_KEY, calibration=False) as decider:
        yield decider


@pytest.fixture(params=["http", "in_process"])
def send_request(request, server):
    """A function of a state and questions, on each transport."""

    def post_questions(state, questions):
        response = post_request(
            server.url, TICKET | {"state": state, "questions": questions}, API_KEY
        )
        assert response.status_code == 200, response.text
        return levsgl.Result.model_validate_json(response.text)

    is_http = request.param == "http"
    return request.getfixturevalue("decider").system_one if is_http else post_questions


@contextmanager
def connect_through_proxy(proxy, **options):
    with (
        serve_app(proxy) as url,
        levsgl.connect(url, api_key=API_KEY, calibration=False, **options) as decider,
    ):
        proxy.generate_requests.clear()
        yield decider


def build_router_proxy(server):
    proxy = SglangProxy(server.url, is_router=True)
    proxy.setting_overrides["preferred_sampling_params"] = None
    return proxy


def test_connect_accepts_tokenizer_to_which_sglang_adds_bos(decider, server, model_directory):
    tokenizer = decider.prompt_builder.chat_template.tokenizer
    body = {"prompt": "Hello"}
    server_ids = post_request(server.url, body, API_KEY, "/tokenize").json()["tokens"]
    assert server_ids == [tokenizer.bos_token_id, *tokenizer("Hello")["input_ids"]]
    with pytest.raises(levsgl.ModelError, match="is not the one"):
        levsgl.connect(server.url, api_key=API_KEY, tokenizer=SMALL_MODEL)


def test_dp_ranks_compute_each_state_once(send_request):
    for seed in range(6):
        cold_usage, cached_usage = (
            send_request(generate_prose(300, seed), QUESTIONS).usage for _ in range(2)
        )
        assert (
            0.6 * cold_usage.input_tokens
            < cold_usage.x_computed_tokens
            <= 1.05 * cold_usage.input_tokens
        )
        assert cached_usage.x_computed_tokens <= len(QUESTIONS)


def test_dp_probe_detects_partial_reuse_and_branches_reuse_pinned_state(decider, server):
    assert decider.engine._has_partial_reuse == {"high": True}
    for seed in range(20, 26):
        with decider.pin(generate_prose(400, seed)) as pinned_state:
            assert pinned_state.system_one(NOUL).usage.x_computed_tokens < 100
        pin = post_request(
            server.url, {"state": generate_prose(400, seed)}, API_KEY, "/v1/states"
        ).json()
        body = {"model": "jev-latest", "x_state_id": pin["id"], "questions": NOUL}
        assert post_request(server.url, body, API_KEY).json()["usage"]["x_computed_tokens"] < 100


@pytest.mark.parametrize("layout", ["state_first", "questions_first"])
def test_routing_key_varies_with_state_after_long_system_prompt(server, decider, layout):
    prompt_format = decider.prompt_builder.format.model_copy(
        update={"layout": layout, "system": generate_prose(200)}
    )
    proxy = SglangProxy(server.url)
    with connect_through_proxy(proxy, prompt_format=prompt_format) as proxied_decider:
        routes = []
        for seed in range(12):
            proxied_decider.system_one(generate_prose(40, seed), QUESTIONS)
            [route] = {
                (headers["x-smg-routing-key"], headers["x-sgl-routing-key"], body["routed_dp_rank"])
                for headers, body in proxy.generate_requests
            }
            routes.append(route)
            proxy.generate_requests.clear()
    smg_keys, sgl_keys, dp_ranks = zip(*routes, strict=True)
    assert smg_keys == sgl_keys
    assert (len(set(smg_keys)), set(dp_ranks)) == (12, {0, 1})


def test_preferred_sampling_params_do_not_affect_probabilities(
    send_request, server, embedded_decider
):
    expected = embedded_decider.system_one(STATE, QUESTIONS | NOUL)
    assert_close(send_request(STATE, QUESTIONS | NOUL), expected)
    # The temperature applies only to a batch in which some request generates.
    generation = {"input_ids": [[5, 6]] * 2, "sampling_params": {"max_new_tokens": 1}}
    with ThreadPoolExecutor(2) as pool:
        generations = [
            pool.submit(
                post_request,
                server.url,
                generation | {"routed_dp_rank": i % 2},
                API_KEY,
                "/generate",
            )
            for i in range(60)
        ]
        while not generations[-1].done():
            assert_close(send_request(STATE, QUESTIONS | NOUL), expected)


def test_scoring_params_override_temperature_in_a_batch_that_generates(server):
    proxy = SglangProxy(server.url)
    with connect_through_proxy(proxy) as decider:
        decider.system_one(STATE, NOUL)
    [(_, body)] = proxy.generate_requests

    def fetch_logprobs(sampling_params):
        response = post_request(
            server.url, body | {"sampling_params": sampling_params}, API_KEY, "/generate"
        )
        return [
            entry[0] for entry in response.json()[0]["meta_info"]["output_token_ids_logprobs"][0]
        ]

    expected = pytest.approx(fetch_logprobs(body["sampling_params"]), abs=1e-3)
    assert fetch_logprobs(body["sampling_params"] | {"max_new_tokens": 1}) == expected
    assert fetch_logprobs({"max_new_tokens": 1, "logit_bias": None}) != expected


def test_connect_rejects_preferred_logit_bias_behind_router(server):
    with (
        serve_app(SglangProxy(server.url, is_router=True)) as url,
        pytest.raises(levsgl.EngineError, match="sets logit_bias"),
    ):
        levsgl.connect(url, api_key=API_KEY)


def test_concurrent_waves_larger_than_queue_limit_succeed(send_request, embedded_decider):
    questions = build_nouls(5 * MAX_QUEUED_REQUESTS)
    states = [generate_prose(20, seed) for seed in range(6)]
    with ThreadPoolExecutor(len(states)) as pool:
        results = list(pool.map(lambda state: send_request(state, questions), states))
    for state, result in zip(states, results, strict=True):
        assert_close(result, embedded_decider.system_one(state, questions))


def test_generation_wave_larger_than_queue_limit_succeeds(decider):
    @sgl.function
    def generate_replies(s):
        s += sgl.user(generate_prose(100))
        forks = s.fork(4 * MAX_QUEUED_REQUESTS)
        for fork in forks:
            fork += sgl.assistant(sgl.gen("reply", max_tokens=1))
        return [fork.get_meta_info("reply")["completion_tokens"] for fork in forks]

    assert decider.run(generate_replies).value == [1] * 4 * MAX_QUEUED_REQUESTS


def test_unreported_queue_limit_splits_the_batch(server, embedded_decider):
    proxy, questions = SglangProxy(server.url), build_nouls(60)
    proxy.setting_overrides["max_queued_requests"] = None
    with connect_through_proxy(proxy) as decider:
        result = decider.system_one(STATE, questions)
    assert sum(len(body["input_ids"]) for _, body in proxy.generate_requests) > len(questions)
    assert_close(result, embedded_decider.system_one(STATE, questions))


def test_in_process_abort_returns_503(server):
    def send_large_batches():
        body = {"input_ids": [[5, 6]] * 400, "sampling_params": {"max_new_tokens": 64}}
        while not failures:
            post_request(server.url, body, API_KEY, "/generate")

    # Another client's batches fill both queues, until one of our requests meets a full one.
    failures = []
    with ThreadPoolExecutor(2) as pool:
        load_futures = [pool.submit(send_large_batches) for _ in range(2)]
        try:
            responses = (
                post_request(server.url, TICKET | {"questions": NOUL}, API_KEY) for _ in range(200)
            )
            failure = next((r for r in responses if r.status_code != 200), None)
        finally:
            failures.append(True)
    assert [future.result() for future in load_futures] == [None, None]
    assert (failure.status_code, failure.headers["retry-after"]) == (503, "1")
    assert "queue is full" in failure.json()["detail"]["message"]


def test_labels_are_sent_per_row_directly_and_flat_behind_router(server):
    questions = NOUL | {"colour": COLOUR_QUESTION}
    direct_proxy, router_proxy = SglangProxy(server.url), build_router_proxy(server)
    for proxy in (direct_proxy, router_proxy):
        with connect_through_proxy(proxy) as decider:
            # Too little is shared for a warm-up off the CPU, so both rows go in one call.
            proxy.setting_overrides["device"] = "cuda"
            decider.system_one("-", NOUL)
            decider.system_one("-", questions)
    first_token_ids, second_token_ids = direct_proxy.generate_requests[-1][1]["token_ids_logprob"]
    assert (
        len(first_token_ids),
        len(second_token_ids),
        len({*first_token_ids, *second_token_ids}),
    ) == (3, 3, 5)
    assert set(router_proxy.generate_requests[-1][1]["token_ids_logprob"]) == {
        *first_token_ids,
        *second_token_ids,
    }


def test_every_listed_model_name_is_accepted(server, decider, model_directory):
    model_list = httpx2.get(f"{server.url}/v1/models", headers=AUTHORIZATION_HEADERS).json()
    names = {model["name"] for model in model_list["models"]} | {
        m["id"] for m in model_list["data"]
    }
    assert SERVED_MODEL_NAME in names
    for name in (*names, str(model_directory), model_directory.name):
        assert post_request(server.url, TICKET | {"model": name}, API_KEY).status_code == 200
        assert decider.system_one(STATE, NOUL, model=name).model == model_directory.name
    assert post_request(server.url, TICKET | {"model": "other"}, API_KEY).status_code == 400


def test_environment_keys_authenticate_both_sets_of_routes(server):
    generation = {"text": "Hi", "sampling_params": {"max_new_tokens": 1}}
    keys = (None, "wrong", API_KEY, SECOND_API_KEY)
    assert [post_request(server.url, TICKET, key).status_code for key in keys] == [
        403,
        401,
        200,
        200,
    ]
    for path in ("/generate", "/flush_cache?timeout=30"):
        statuses = [post_request(server.url, generation, key, path).status_code for key in keys]
        assert statuses == [401, 401, 200, 200]
    assert httpx2.get(f"{server.url}/v1/models").status_code == 401
    assert httpx2.get(f"{server.url}/health", timeout=60).status_code == 200


def test_environment_keys_are_absent_from_arguments_logs_and_server_info(server):
    server_info = httpx2.get(f"{server.url}/server_info", headers=AUTHORIZATION_HEADERS).text
    arguments = " ".join(psutil.Process(server.process.pid).cmdline())
    assert "launch_server" in arguments and "model_path" in server_info
    for text in (arguments, server.log, server_info):
        assert API_KEY not in text and SECOND_API_KEY not in text


@pytest.mark.parametrize(
    "setting_override",
    [{"dtype": "bfloat16"}, {"quantization": "fp8"}, {"kv_cache_dtype": "fp8_e4m3"}],
)
def test_identity_depends_on_numerics_and_not_on_url(server, decider, setting_override):
    assert decider.engine.numerics == (
        "SGLang (dtype=float32, quantization=none, kv_cache_dtype=auto)"
    )
    proxy = SglangProxy(server.url)
    with connect_through_proxy(proxy) as proxied_decider:
        assert proxied_decider.identity.model_dump() == decider.identity.model_dump()
        proxy.setting_overrides |= setting_override
        for _ in range(2):
            with pytest.raises(levsgl.EngineError, match="now serves numerics"):
                proxied_decider.system_one(STATE, NOUL)
    with connect_through_proxy(proxy) as restarted_decider:
        assert "the engine SGLang" in find_mismatch(decider.identity, restarted_decider.identity)


def test_restart_with_fewer_dp_ranks_recovers_on_retry(server):
    proxy = SglangProxy(server.url)
    with connect_through_proxy(proxy) as decider:
        proxy.setting_overrides["dp_size"] = 1
        with pytest.raises(levsgl.EngineUnavailableError, match="restarted"):
            decider.system_one(STATE, NOUL)
        decider.system_one(STATE, NOUL)
    assert "routed_dp_rank" not in proxy.generate_requests[-1][1]


def build_legacy_identity(decider, url):
    """Return the fields that levsgl 0.1 stored for `decider`, had it been connected to `url`."""
    fields = decider.identity.model_dump(include={"model", "revision", "format"})
    return fields | {"engine": f"SGLang at {url}"}


@pytest.mark.parametrize("is_cached", [False, True])
def test_saved_run_with_url_identity_resumes_and_is_migrated(server, decider, tmp_path, is_cached):
    items = levsgl.read_tasks(write_json_lines(tmp_path / "tasks.jsonl", generate_colour_rows(4)))
    legacy_source = build_legacy_identity(decider, server.url) | {"effort": "high", "orders": 1}
    legacy_hash = hashlib.sha256(orjson.dumps(legacy_source)).hexdigest()[:16]
    legacy_path = runs.LEGACY_CACHE_DIRECTORY / f"run-{legacy_hash}.jsonl"
    levsgl.evaluate(decider, items[:3], save=legacy_path)
    _, *lines = legacy_path.read_text().splitlines()
    header = json.dumps({"levsgl_run": 1, "source": legacy_source})
    legacy_path.write_text("\n".join([header, *lines]))
    _, legacy_answers = runs.read_run(legacy_path)
    arguments = Namespace(save=None if is_cached else legacy_path, effort="high", orders=1)
    path = get_run_path(arguments, decider)
    levsgl.evaluate(decider, items, save=path)
    source, answers = runs.read_run(path)
    assert source.identity.model_dump() == decider.identity.model_dump()
    assert len(answers) == 4
    assert {key: answers[key] for key in legacy_answers} == legacy_answers


def test_resume_record_with_url_identity_resumes_and_is_migrated(server, decider, tmp_path):
    input_path = write_json_lines(
        tmp_path / "in.jsonl", ({"text": generate_prose(8, i)} for i in range(4))
    )
    record_path = tmp_path / "out.csv.resume"

    def run_batch(stored_url=None):
        if stored_url:
            record = json.loads(record_path.read_text())
            record["job"]["model"] = build_legacy_identity(decider, stored_url)
            record_path.write_text(json.dumps(record))
        table = RecordReader(input_path, "text")
        return Batch(table, parse_questions(NOUL), tmp_path / "out.csv", "text").run(decider)

    run_batch()
    assert run_batch(server.url).resumed_row_count == 4
    assert json.loads(record_path.read_text())["job"]["model"] == decider.identity.model_dump()
    with pytest.raises(levsgl.DataError, match="the model changed"):
        run_batch(f"{server.url}/other")


def calibrate_on_colours(decider, directory, **options):
    items = levsgl.read_tasks(write_json_lines(directory / "tasks.jsonl", generate_colour_rows(30)))
    return levsgl.calibrate(decider, items, **options).profile


def test_certified_profile_from_embedded_engine_applies_on_server(
    server, embedded_decider, model_directory, tmp_path
):
    profile = calibrate_on_colours(embedded_decider, tmp_path, certify=0.5)
    expected = embedded_decider.with_profile(profile).system_one(STATE, {"q": COLOUR_QUESTION})
    for tokenizer in (None, shutil.copytree(model_directory, tmp_path / "llama")):
        with levsgl.connect(
            server.url, api_key=API_KEY, tokenizer=tokenizer, calibration=profile
        ) as decider:
            assert decider.identity.is_verified == (tokenizer is None)
            assert_close(decider.system_one(STATE, {"q": COLOUR_QUESTION}), expected)


def test_other_weights_with_the_servers_basename_fail_the_probe(server, model_directory, tmp_path):
    directory = shutil.copytree(model_directory, tmp_path / "llama")
    transformers.set_seed(1)
    config = transformers.AutoConfig.from_pretrained(directory)
    transformers.LlamaForCausalLM(config).save_pretrained(directory)
    with levsgl.load(directory, calibration=False, device="cpu") as local_decider:
        profile = calibrate_on_colours(local_decider, tmp_path)
    with pytest.raises(levsgl.CalibrationError, match="answer the probe prompts differently"):
        levsgl.connect(server.url, api_key=API_KEY, tokenizer=directory, calibration=profile)


def test_profile_from_unverified_server_applies_to_the_same_weights(
    server, model_directory, tmp_path
):
    tokenizer = shutil.copytree(model_directory, tmp_path / "tokenizer-only")
    with levsgl.connect(
        server.url, api_key=API_KEY, tokenizer=tokenizer, calibration=False
    ) as decider:
        profile = calibrate_on_colours(decider, tmp_path)
    assert (profile.identity.revision, profile.identity.is_verified) == (None, False)
    moved_directory = shutil.copytree(model_directory, tmp_path / "moved")
    with levsgl.load(moved_directory, calibration=profile, device="cpu") as decider:
        assert decider.system_one(STATE, {"q": COLOUR_QUESTION}).x_calibrated
