"""Training's two exits against the engine's low and high effort."""

from contextlib import closing

import pytest
import torch

from levsgl.engine.base import CacheScope
from levsgl.engine.embedded.factory import build_engine
from levsgl.training.examples import TrainingExample
from levsgl.training.losses import compute_exit_logprobs
from tests.support.models import ARCHITECTURES, LONGROPE_THRESHOLD, build_tiny_model
from tests.support.trees import generate_branches, generate_tokens


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_exits_equal_the_engines_low_and_high_effort(architecture):
    model, exit_depth = build_tiny_model(architecture), 2
    for name, weight in model.named_parameters():
        # All norms start with equal weights, which would hide the use of a wrong one.
        if "norm" in name:
            weight.data.add_(0.1 * torch.randn_like(weight))
    prompts = generate_branches(generate_tokens(LONGROPE_THRESHOLD - 10), [4, 30, 10])
    prompts[0] = prompts[0]._replace(label_token_ids=prompts[0].label_token_ids[:3])
    with torch.no_grad():
        exits = compute_exit_logprobs(
            model, [TrainingExample(p, [], "question", []) for p in prompts], exit_depth
        )
    with closing(build_engine(lambda: model, exit_depth, 0.01, False)) as engine:
        for effort, exit_logprobs in zip(("low", "high"), exits, strict=True):
            output = engine.score(prompts, CacheScope("", effort, exit_depth)).result()
            for logprobs, expected in zip(exit_logprobs.tolist(), output.logprobs, strict=True):
                assert logprobs[: len(expected)] == pytest.approx(expected, abs=1e-3)
