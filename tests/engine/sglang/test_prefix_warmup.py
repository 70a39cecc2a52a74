import random

import pytest

from levsgl.engine.sglang.prefix_warmup import plan_warm_ups
from tests.engine.embedded.test_radix_cache import get_prefixes, sample_tokens


@pytest.mark.parametrize("seed", range(20))
def test_plan_warm_ups_computes_each_token_once(seed):
    generator, state = random.Random(seed), (9,) * 50
    prompts = [(state, suffix) for suffix in sorted({sample_tokens(generator) for _ in range(12)})]
    cached_prefixes, computed_count = set(), 0
    for batch in [
        *([warm_up.prompt for warm_up in warm_ups] for warm_ups in plan_warm_ups(prompts, 1)),
        prompts,
    ]:
        uncached_prefixes = [
            get_prefixes(prefix + suffix) - cached_prefixes for prefix, suffix in batch
        ]
        computed_count += sum(map(len, uncached_prefixes))
        cached_prefixes = cached_prefixes.union(*uncached_prefixes)
    assert computed_count == len(cached_prefixes)
    assert plan_warm_ups(prompts, 10_000) == []
    assert plan_warm_ups(prompts[:1], 1) == []
