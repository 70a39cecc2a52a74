import pytest
import torch

from levsgl.training.losses import ExitLogprobs, compute_decision_loss, compute_supervised_loss


def test_losses_match_documented_formulas(batches):
    [example] = [example for example in batches.get_batch(0) if example.name == "mood"]
    low_logprobs, high_logprobs = (
        torch.tensor([p]).log().requires_grad_() for p in ([0.2, 0.3, 0.5], [0.1, 0.1, 0.8])
    )
    target = torch.tensor([0.25, 0, 0.75])
    loss = compute_supervised_loss(ExitLogprobs(low_logprobs, high_logprobs), [example])
    expected = (
        -0.5 * (target * (low_logprobs + high_logprobs)).sum()
        + 0.1 * (high_logprobs.exp() * (high_logprobs - low_logprobs)).sum()
    )
    assert loss.item() == pytest.approx(expected.item())
    loss.backward()
    assert high_logprobs.grad[0].tolist() == pytest.approx((-0.5 * target).tolist())
    identical_exits = ExitLogprobs(low_logprobs, low_logprobs)
    cost = 0.25 * (0.3 + 0.5) + 0.75 * (0.2 * 10 + 0.3)
    assert compute_decision_loss(
        identical_exits, identical_exits, [example], {"mood": {"2": {"0": 10}}}
    ).item() == pytest.approx(cost - (target * low_logprobs).sum().item())
