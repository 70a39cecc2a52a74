"""The int8 linear layer and path attention, against float32."""

import pytest
import torch
from torch import nn

from levsgl.engine.embedded.forward_batch import ForwardBatch
from levsgl.engine.embedded.layers.attention import TorchAttention
from levsgl.engine.embedded.layers.int8_linear import Int8Linear
from levsgl.engine.embedded.layers.path_attention import PathAttention
from levsgl.engine.embedded.radix_cache import RadixCache
from levsgl.models.device import has_onednn_operators
from tests.support.models import REQUIRES_INVARIANT_KERNELS
from tests.support.trees import generate_prompt_batches

pytestmark = pytest.mark.skipif(not has_onednn_operators(), reason="needs oneDNN on x86")


def build_layer(input_size, outlier_scale=1.0):
    """Return a quantized layer, the layers that it merges, and fresh inputs."""
    torch.manual_seed(0)
    linears = [nn.Linear(input_size, size).requires_grad_(False) for size in (300, 40)]
    inputs = torch.randn(100, input_size)
    inputs[:, 3] *= outlier_scale
    for linear in linears:
        linear.weight[:, 3] /= outlier_scale
    layer = Int8Linear(linears)
    sample_outputs = layer(inputs[:50])
    torch.testing.assert_close(sample_outputs, torch.cat([x(inputs[:50]) for x in linears], 1))
    return layer, linears, inputs[50:]


@pytest.mark.parametrize(
    ("input_size", "outlier_scale", "max_error"),
    [(2048, 1, 0.016), (2048, 200, 0.035), (2752, 1, 0.016), (32, 1, 0.012), (33, 1, 0.012)],
)
def test_int8_linear_is_close_to_float32(input_size, outlier_scale, max_error):
    layer, linears, inputs = build_layer(input_size, outlier_scale)
    expected = torch.cat([linear(inputs) for linear in linears], 1)
    assert 0 < (layer(inputs) - expected).norm() / expected.norm() < max_error


@REQUIRES_INVARIANT_KERNELS
def test_int8_linear_output_is_bit_identical_in_any_batch():
    layer, linears, inputs = build_layer(2048)
    inputs[0], inputs[1] = 0, inputs[1] * 1e6
    outputs = layer(inputs)
    assert torch.equal(outputs[0], torch.cat([linear.bias for linear in linears]))
    for row_count in (1, 2, 3, 17):
        assert torch.equal(layer(inputs[5 : 5 + row_count]), outputs[5 : 5 + row_count])


@pytest.mark.parametrize("sliding_window", [None, 16, 100])
@pytest.mark.parametrize("head_count", [2, 6])
def test_path_attention_matches_masked_attention_on_random_trees(sliding_window, head_count):
    torch.manual_seed(0)
    cache, kv_pool = RadixCache(4000), torch.randn(4000, 2, 2, 8)
    for prompts in generate_prompt_batches(0, 8):
        root = cache.get_root(0, False)
        batch = ForwardBatch([cache.insert(root, p.suffix, p.length)[0] for p in prompts])
        arguments = (torch.randn(batch.token_count, head_count, 8), kv_pool, 0.3, sliding_window)
        expected = TorchAttention(batch, torch.float32, torch.device("cpu"))
        torch.testing.assert_close(
            PathAttention(batch).compute_attention(*arguments),
            expected.compute_attention(*arguments),
        )
        for node in batch.pending_nodes:
            node.is_prefill_pending = False
