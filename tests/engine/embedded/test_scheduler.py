"""The scheduler on a real radix cache, with no model."""

import subprocess
import sys

import pytest

from levsgl.engine.base import CacheScope, ScoringPrompt
from levsgl.engine.embedded.config import EngineConfig
from levsgl.engine.embedded.fair_share import FairShare
from levsgl.engine.embedded.radix_cache import RadixCache
from levsgl.engine.embedded.scheduler import Scheduler
from levsgl.engine.embedded.scoring_request import ScoringRequest
from levsgl.protocol.layer_output import LayerOutput
from tests.support.trees import LABEL_TOKEN_IDS, generate_branches, generate_tokens

SLOT_COUNT, MAX_BATCHED_TOKENS = 1000, 100


@pytest.fixture
def cache():
    return RadixCache(SLOT_COUNT)


@pytest.fixture
def scheduler(cache):
    config = EngineConfig(
        max_model_length=SLOT_COUNT,
        slot_count=SLOT_COUNT,
        layer_count=4,
        max_batched_tokens=MAX_BATCHED_TOKENS,
        recurrent_chunk_size=32,
    )
    return Scheduler(config, cache)


def build_request(token_count, seed, effort="high"):
    """Return a request of one prompt, which shares no token with that of another `seed`."""
    prompt = ScoringPrompt((seed, *generate_tokens(token_count - 1)), (), LABEL_TOKEN_IDS)
    return ScoringRequest([prompt], CacheScope("", effort, 2 if effort == "low" else None))


def run_step(scheduler, requests):
    """Schedule one step, remove the requests that it completes from `requests`, and return it."""
    step = scheduler.schedule(requests)
    for request in scheduler.postprocess(step, [LayerOutput([0.0])] * len(step.readouts)):
        scheduler.release_last_node(request)
        requests.remove(request)
    return step


def run_to_completion(scheduler, requests):
    """Return the token count of each step."""
    requests, token_counts = list(requests), []
    while requests:
        assert len(token_counts) < 100, "the scheduler makes no progress"
        batch = run_step(scheduler, requests).forward_batch
        token_counts.append(batch.token_count if batch else 0)
    return token_counts


def test_importing_the_scheduler_does_not_import_torch():
    statement = "import sys, levsgl.engine.embedded.scheduler; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", statement], text=True, timeout=120)
    assert {"torch", "transformers"}.isdisjoint(output.split())


def test_shared_prefix_is_scheduled_once_in_full_steps(scheduler):
    prompts = generate_branches(generate_tokens(250), [10] * 8)
    requests = [ScoringRequest(batch, CacheScope()) for batch in (prompts[:4], prompts[4:])]
    assert run_to_completion(scheduler, requests) == [100, 100, 100, 30]


def test_short_request_completes_before_an_older_long_one(scheduler):
    long_request = build_request(600, 1)
    requests = [long_request, build_request(20, 2)]
    run_step(scheduler, requests)
    assert requests == [long_request]
    assert long_request.output.computed_token_counts == [80]


def test_oldest_request_is_allocated_a_quarter_of_a_saturated_token_budget(scheduler):
    long_request = build_request(600, 0)
    run_step(scheduler, [long_request, *(build_request(20, seed + 1) for seed in range(10))])
    assert long_request.output.computed_token_counts == [MAX_BATCHED_TOKENS // 4]


def test_steps_alternate_between_efforts(scheduler):
    requests = [build_request(300, 1), build_request(300, 2, "low")]
    assert [run_step(scheduler, requests).layer_count for _ in range(4)] == [4, 2, 4, 2]


def test_waiting_request_does_not_prevent_eviction_for_a_running_one(scheduler, cache):
    # With a pin, admission looks up the cached prefix of the waiting request at every step.
    pinned_node, _ = cache.insert(cache.get_root(CacheScope()), (5, 6, 7), 3)
    cache.add_pin(pinned_node)
    run_to_completion(scheduler, [build_request(600, 1)])
    running_request = build_request(600, 2)
    token_counts = run_to_completion(scheduler, [running_request, build_request(600, 1)])
    assert token_counts[:6] == [MAX_BATCHED_TOKENS] * 6
    assert running_request.output.computed_token_counts == [600]


def test_abort_frees_the_slots_of_the_step_and_fails_its_requests(scheduler, cache):
    request = build_request(50, 1)
    scheduler.abort(scheduler.schedule([request]), RuntimeError("out of memory"))
    assert cache.free_slot_count == SLOT_COUNT
    assert str(request.future.exception()) == "the model failed: out of memory"


def build_partition_request(token_count, seed, cache_salt):
    request = build_request(token_count, seed)
    request.scope = CacheScope(cache_salt)
    return request


def test_short_request_is_admitted_ahead_of_a_second_long_one(scheduler):
    requests = [build_request(500, 1), build_request(500, 2), short_request := build_request(10, 3)]
    run_step(scheduler, requests)
    assert short_request not in requests


def test_other_partitions_take_short_steps_while_one_sends_short_requests(scheduler):
    requests = [build_partition_request(900, seed, "flood") for seed in range(1, 9)]
    assert run_step(scheduler, requests).forward_batch.token_count == MAX_BATCHED_TOKENS
    token_counts = []
    for seed in range(10, 14):
        requests.append(short_request := build_partition_request(10, seed, "short"))
        token_counts.append(run_step(scheduler, requests).forward_batch.token_count)
        assert short_request not in requests
    token_counts.append(run_step(scheduler, requests).forward_batch.token_count)
    assert token_counts == [10, 20, 10, 20, 10]


def test_partition_with_a_long_context_takes_shorter_steps():
    fair_share, demands = FairShare(), {"short": 48, "long": 20_000}
    lengths = {"short": 48, "long": 8000}
    assert fair_share.allocate_budgets(demands, lengths, 768) == {"short": 96}
    assert fair_share.allocate_budgets(demands, lengths, 768) == {"short": 96, "long": 12}
