"""The attention hook of `levsgl launch`. tests/engine/sglang runs it in a real server."""

import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from levsgl_server.sglang_plugin.cached_attention import run_extend_attention

CAUSAL_OPTIONS = {
    "scaling": 0.3,
    "causal": True,
    "is_cross_attn": False,
    "sliding_window_size": None,
}


@pytest.mark.parametrize("seed", range(5))
def test_extend_attention_matches_full_causal_attention(seed):
    generator = random.Random(seed)
    torch.manual_seed(seed)
    prefix_lengths = torch.tensor([generator.choice([0, 1, 70, 300]) for _ in range(3)])
    extend_lengths = torch.tensor([generator.choice([1, 12, 256, 600]) for _ in range(3)])
    pools, request_to_slots = torch.randn(2, 3000, 2, 8), torch.randperm(3000).view(3, -1)
    request_indices, queries, expected = torch.randperm(3), [], []
    for request_index, prefix_length, length in zip(
        request_indices, prefix_lengths, prefix_lengths + extend_lengths, strict=True
    ):
        full_query = torch.randn(4, length, 8)
        keys, values = pools[:, request_to_slots[request_index, :length]].transpose(1, 2)
        full_output = scaled_dot_product_attention(
            full_query, keys, values, is_causal=True, scale=0.3, enable_gqa=True
        )
        queries.append(full_query[:, prefix_length:].transpose(0, 1))
        expected.append(full_output[:, prefix_length:].transpose(0, 1))
    query = torch.cat(queries)
    output = torch.empty_like(query)
    batch = (
        query,
        output,
        *pools,
        request_to_slots,
        request_indices,
        prefix_lengths + extend_lengths,
        prefix_lengths,
        extend_lengths,
    )
    run_extend_attention(None, None, *batch, None, enable_gqa=True, **CAUSAL_OPTIONS)
    torch.testing.assert_close(output, torch.cat(expected))


@pytest.mark.parametrize(
    ("device", "encoder_lengths", "options"),
    [
        ("meta", None, {}),
        ("cpu", torch.tensor([3, 4]), {}),
        ("cpu", None, {"causal": False}),
        ("cpu", None, {"is_cross_attn": True}),
        ("cpu", None, {"sliding_window_size": 0}),
        ("cpu", None, {"from_a_later_release": 30.0}),
    ],
)
def test_extend_attention_delegates_unsupported_options_to_sglang(device, encoder_lengths, options):
    arguments = (
        (torch.empty(1, device=device), *range(8), encoder_lengths),
        CAUSAL_OPTIONS | options,
    )
    assert (
        run_extend_attention(
            lambda _, *args, **kwargs: (args, kwargs), None, *arguments[0], **arguments[1]
        )
        == arguments
    )
