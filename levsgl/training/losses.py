"""The label logprobs of both exits from one forward pass, and the losses on them."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from levsgl.models.longrope import get_longrope_threshold, select_longrope_factors
from levsgl.models.registry import find_model_family
from levsgl.training.examples import TrainingExample

type CostMatrices = Mapping[str, Mapping[str, Mapping[str, float]]]
"""By question name, true option and chosen option. An unlisted error costs 1."""

_PADDING_LOGIT = -1e4
_ANCHOR_WEIGHT = 0.1


class ExitLogprobs(NamedTuple):
    """Label logprobs, [examples, options], after the exit layer and after the last layer."""

    low_logprobs: Tensor
    high_logprobs: Tensor


def compute_exit_logprobs(
    model: PreTrainedModel, batch: Sequence[TrainingExample], exit_depth: int
) -> ExitLogprobs:
    """Return the label logprobs of `batch` after `exit_depth` layers of `model`, and after all.

    As in the engine, both go through the final norm, the LM head and the family's logit transform.
    """
    config = model.config.get_text_config()
    family = find_model_family(config)
    assert family is not None
    decoder, lm_head = model.get_decoder(), model.get_output_embeddings()
    device = lm_head.weight.device
    # Padding on the right needs no mask: no real token attends to it.
    input_ids = _pad_rows(
        [example.prompt.prefix + example.prompt.suffix for example in batch], 0, device
    )
    label_token_ids = _pad_rows([example.prompt.label_token_ids for example in batch], -1, device)
    last_tokens = (list(range(len(batch))), [example.prompt.length - 1 for example in batch])
    with ExitStack() as stack:
        if threshold := get_longrope_threshold(config):
            is_long = torch.tensor(
                [[example.prompt.length > threshold] for example in batch], device=device
            )
            stack.enter_context(select_longrope_factors(decoder, threshold, is_long))
        output = decoder(input_ids=input_ids, use_cache=False, output_hidden_states=True)

    def compute_logprobs(hidden_states: Tensor) -> Tensor:
        logits = (lm_head.weight[label_token_ids].float() * hidden_states.float()[:, None]).sum(-1)
        if lm_head.bias is not None:
            logits = logits + lm_head.bias[label_token_ids].float()
        logits = family.transform_logits(logits, model.config)
        return logits.masked_fill(label_token_ids < 0, _PADDING_LOGIT).log_softmax(-1)

    final_norm = decoder.get_submodule(family.final_norm_name)
    return ExitLogprobs(
        compute_logprobs(final_norm(output.hidden_states[exit_depth][last_tokens])),
        compute_logprobs(output.last_hidden_state[last_tokens]),
    )


def compute_cross_entropy(logprobs: Tensor, batch: Sequence[TrainingExample]) -> Tensor:
    return (
        -(_pad_rows([example.target for example in batch], 0.0, logprobs.device) * logprobs)
        .sum(-1)
        .mean()
    )


def compute_supervised_loss(exits: ExitLogprobs, batch: Sequence[TrainingExample]) -> Tensor:
    label_loss = 0.5 * compute_cross_entropy(
        exits.low_logprobs, batch
    ) + 0.5 * compute_cross_entropy(exits.high_logprobs, batch)
    return label_loss + 0.1 * _compute_kl_divergence(
        exits.high_logprobs.detach(), exits.low_logprobs
    )


def compute_decision_loss(
    exits: ExitLogprobs,
    anchor_exits: ExitLogprobs,
    batch: Sequence[TrainingExample],
    costs: CostMatrices,
) -> Tensor:
    """Return the expected cost plus the cross-entropy plus the KL divergence to `anchor_exits`."""
    expected_costs = _pad_rows(
        [_compute_expected_costs(example, costs) for example in batch],
        0.0,
        exits.high_logprobs.device,
    )
    losses = [
        (logprobs.exp() * expected_costs).sum(-1).mean()
        + compute_cross_entropy(logprobs, batch)
        + _ANCHOR_WEIGHT * _compute_kl_divergence(logprobs, anchor_logprobs)
        for logprobs, anchor_logprobs in zip(exits, anchor_exits, strict=True)
    ]
    return torch.stack(losses).mean()


def get_cost(costs: CostMatrices, name: str, true_label: str, predicted_label: str) -> float:
    return (
        costs.get(name, {})
        .get(true_label, {})
        .get(predicted_label, float(predicted_label != true_label))
    )


def _compute_expected_costs(example: TrainingExample, costs: CostMatrices) -> list[float]:
    """Return the cost of predicting each option, averaged over `example.target`."""
    target_probabilities = list(zip(example.options, example.target, strict=True))
    return [
        sum(
            p * get_cost(costs, example.name, true_label, predicted_label)
            for true_label, p in target_probabilities
        )
        for predicted_label in example.options
    ]


def _compute_kl_divergence(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    return (logprobs.exp() * (logprobs - other_logprobs)).sum(-1).mean()


def _pad_rows(
    rows: Sequence[Sequence[float]], padding_value: float, device: torch.device
) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], True, padding_value).to(device)
