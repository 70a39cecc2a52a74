"""Random token trees that no prompt format would give, checked against a plain forward pass."""

import random

import pytest

from levsgl.engine.base import CacheScope, ScoringPrompt

LABEL_TOKEN_IDS = tuple(range(100, 110))


def generate_tokens(token_count, seed=0):
    return tuple(random.Random(seed).choices(range(200, 900), k=token_count))


def generate_branches(prefix, suffix_lengths):
    """Return one prompt on `prefix` for each of `suffix_lengths`. No two suffixes start alike."""
    return [
        ScoringPrompt(
            prefix, (1000 + index, *generate_tokens(length, index))[:length], LABEL_TOKEN_IDS
        )
        for index, length in enumerate(suffix_lengths)
    ]


def generate_prompt_batches(seed, batch_count, max_batch_size=10):
    """Each prompt forks from an earlier one at any token, often within a convolution's span."""
    generator, sequences = random.Random(seed), [()]
    for _ in range(batch_count):
        batch = []
        for _ in range(generator.randint(1, max_batch_size)):
            parent = generator.choice(sequences[-15:])[:150]
            shared_length = max(0, len(parent) - generator.choice([0, 1, 2, 5, 30, 150]))
            suffix = generator.choices(range(200, 900), k=generator.choice([1, 2, 7, 32, 33, 70]))
            sequences.append((*parent[:shared_length], *suffix))
            batch.append(ScoringPrompt((), sequences[-1], LABEL_TOKEN_IDS))
        yield batch


def assert_engine_matches(engine, reference, prompts):
    """Score `prompts` on `engine`, compare with `reference`, and return the `ScoringOutput`."""
    output = engine.score(prompts, CacheScope()).result()
    for prompt, logprobs in zip(prompts, output.logprobs, strict=True):
        expected = reference.compute_logprobs(prompt.prefix + prompt.suffix)[-1, LABEL_TOKEN_IDS]
        assert logprobs == pytest.approx(expected.log_softmax(-1).tolist(), abs=1e-3)
    return output
