"""The tree engine under concurrent requests, cancellation, failures and pins."""

import asyncio
import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import levsgl
from tests.support.data import (
    NOUL,
    QUESTIONS,
    STATE,
    build_nouls,
    generate_prose,
    read_shared_rows,
)
from tests.support.models import ReferenceModel
from tests.support.servers import wait_until
from tests.support.stepping import StepController, load_with_slot_count, override_engine_config


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5"])
def test_concurrent_requests_with_eviction_match_a_plain_forward(
    tiny_model_directory, architecture
):
    generator = random.Random(0)
    requests = [
        (
            generate_prose(generator.choice([5, 40, 200, 380]), generator.randrange(3)),
            dict(generator.sample(list((QUESTIONS | build_nouls(6)).items()), 3)),
        )
        for _ in range(24)
    ]
    with (
        load_with_slot_count(tiny_model_directory(architecture), 600) as decider,
        ThreadPoolExecutor(12) as pool,
    ):
        override_engine_config(decider, max_batched_tokens=128)
        results = list(pool.map(lambda request: decider.system_one(*request), requests))
    reference = ReferenceModel(tiny_model_directory(architecture))
    for result in results:
        reference.assert_matches(result)


@pytest.mark.skipif(
    sys.platform != "linux" or torch.get_num_threads() < 2, reason="needs OpenMP worker threads"
)
def test_load_terminates_openmp_workers_of_calling_thread(tiny_model_directory):
    def get_thread_ids():
        return {thread.id for thread in psutil.Process().threads()}

    def load_after_parallel_operation():
        initial_thread_ids = get_thread_ids()
        torch.ones(1_000_000).exp()
        worker_ids = get_thread_ids() - initial_thread_ids
        assert len(worker_ids) > 0
        with levsgl.load(model_directory, calibration=False):
            wait_until(lambda: worker_ids.isdisjoint(get_thread_ids()), 10)

    model_directory = tiny_model_directory()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(load_after_parallel_operation).result()


def test_repeated_passage_request_computes_no_tokens(tiny_decider):
    for request in read_shared_rows("workloads/passage.jsonl"):
        usage = tiny_decider.respond(request).usage
        assert 0.8 * usage.input_tokens < usage.x_computed_tokens <= usage.input_tokens
        assert tiny_decider.respond(request).usage.x_computed_tokens == 0


def test_every_shared_token_is_computed_exactly_once(tiny_decider):
    controller = StepController(tiny_decider)
    result = tiny_decider.system_one(generate_prose(900), QUESTIONS | build_nouls(300), orders=2)
    suffix_paths = {
        (branch.prefix, branch.suffix[: i + 1])
        for branch in result.trace.branches
        for i in range(len(branch.suffix))
    }
    distinct_token_count = len(result.trace.branches[0].prefix) + len(suffix_paths)
    assert (
        result.usage.x_computed_tokens == sum(controller.step_token_counts) == distinct_token_count
    )
    assert (
        max(controller.step_token_counts) <= tiny_decider.engine.scheduler.config.max_batched_tokens
    )


def test_request_larger_than_the_cache_computes_its_state_once(tiny_model_directory):
    with load_with_slot_count(tiny_model_directory(), 700) as decider:
        usage = decider.system_one(generate_prose(500), build_nouls(400)).usage
    assert 3000 < usage.x_computed_tokens <= usage.input_tokens


def test_concurrent_requests_share_a_forward_pass(tiny_decider):
    controller = StepController(tiny_decider)
    controller.block_steps()
    with ThreadPoolExecutor(9) as pool:
        pool.submit(tiny_decider.system_one, "first", NOUL)
        controller.step_started.acquire()
        futures = [
            pool.submit(tiny_decider.system_one, generate_prose(20, seed), NOUL)
            for seed in range(8)
        ]
        wait_until(lambda: controller.queued_action_count == 8)
        controller.unblock_steps()
    assert len(controller.step_token_counts) == 2
    assert controller.step_token_counts[1] == sum(
        future.result().usage.x_computed_tokens for future in futures
    )


def test_cancelled_request_stops_and_preserves_cached_tokens(tiny_decider):
    controller = StepController(tiny_decider)
    controller.block_steps()

    async def cancel_during_first_step():
        task = asyncio.ensure_future(tiny_decider.asystem_one(generate_prose(3000), NOUL))
        await asyncio.to_thread(controller.step_started.acquire)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cancel_during_first_step())
    wait_until(lambda: not controller.active_requests)
    controller.unblock_steps()
    assert tiny_decider.cache().tokens == tiny_decider.engine.scheduler.config.max_batched_tokens
    usage = tiny_decider.system_one(generate_prose(3000), NOUL).usage
    assert (
        usage.x_computed_tokens
        == usage.input_tokens - tiny_decider.engine.scheduler.config.max_batched_tokens
    )


def test_timeout_raises_and_the_next_request_is_correct(tiny_decider, tiny_model_directory):
    controller = StepController(tiny_decider)
    controller.block_steps()
    with pytest.raises(levsgl.DeadlineError):
        tiny_decider.system_one(STATE, NOUL, timeout=0.05)
    controller.unblock_steps()
    ReferenceModel(tiny_model_directory()).assert_matches(tiny_decider.system_one(STATE, NOUL))


def test_failed_step_removes_uncomputed_nodes_from_the_cache(
    tiny_decider, tiny_model_directory, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(tiny_decider.engine.runner, "prefill", lambda *_: 1 / 0)
        with pytest.raises(levsgl.EngineError, match="division by zero"):
            tiny_decider.system_one(STATE, QUESTIONS)
    ReferenceModel(tiny_model_directory()).assert_matches(tiny_decider.system_one(STATE, QUESTIONS))


def test_non_finite_logprob_raises_engine_error(tiny_decider):
    tiny_decider.engine.runner.model._lm_head.weight.data.fill_(torch.nan)
    with pytest.raises(levsgl.EngineError, match="non-finite"):
        tiny_decider.system_one(STATE, NOUL)


def test_pinned_state_is_evicted_only_after_release(tiny_model_directory):
    document = generate_prose(4000)
    with load_with_slot_count(tiny_model_directory(), 6000) as decider:

        def force_cache_eviction():
            for seed in range(18):
                decider.system_one(generate_prose(1000, seed + 1), NOUL)

        with decider.pin(document) as pinned_state:
            force_cache_eviction()
            usage = pinned_state.system_one(QUESTIONS).usage
            assert usage.x_computed_tokens <= usage.input_tokens - pinned_state.tokens
            assert (
                sum(len(node.tokens) for node in decider.cache().nodes if node.is_pinned)
                == pinned_state.tokens
            )
            with pytest.raises(levsgl.QuotaError):
                decider.pin(generate_prose(1000, 99))
            with pytest.raises(levsgl.TooManyTokensError, match="release a pin"):
                decider.system_one(generate_prose(3000, 99), NOUL)
        with pytest.raises(levsgl.StateNotFoundError):
            pinned_state.system_one(NOUL)
        force_cache_eviction()
        assert decider.system_one(document, QUESTIONS).usage.x_computed_tokens > 4000


def test_partitions_share_no_cached_tokens(tiny_decider):
    usages = [tiny_decider.partitioned(name).system_one(STATE, NOUL).usage for name in "aba"]
    input_tokens = usages[0].input_tokens
    assert [usage.x_computed_tokens for usage in usages] == [input_tokens, input_tokens, 0]


def test_load_with_invalid_model_directory_reports_cause(tiny_model_directory, tmp_path):
    model_directory = shutil.copytree(tiny_model_directory(), tmp_path / "no-template")
    (model_directory / "chat_template.jinja").unlink()
    with pytest.raises(levsgl.ModelError, match="no chat template"):
        levsgl.load(model_directory)
    with pytest.raises(levsgl.ModelError, match="no directory"):
        levsgl.load(tmp_path / "missing")
    with pytest.raises(levsgl.ModelError, match="not a model"):
        levsgl.load(tmp_path)


def test_closed_decider_raises_stopped_error(tiny_decider):
    tiny_decider.close()
    with pytest.raises(levsgl.StoppedError):
        tiny_decider.system_one(STATE, NOUL)
    with pytest.raises(levsgl.StoppedError):
        asyncio.run(tiny_decider.asystem_one(STATE, NOUL))
