"""Qwen3.5's gated delta-net layer over a tree.

Within a chunk the delta rule is a triangular system in which each token depends on earlier ones.
With ancestors in place of earlier tokens, one system solves many branches exactly. The pool keeps
each token's projected inputs, from which the state at any token can be replayed, so the cache can
be split anywhere, exactly as for attention.
"""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from levsgl.engine.embedded.chunk_scan_metadata import NO_INDEX, ChunkScanMetadata
from levsgl.engine.embedded.layers.context import ForwardContext
from levsgl.engine.embedded.layers.linear import MergeLinears

if TYPE_CHECKING:
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

L2_NORM_EPSILON = 1e-6
# A CPU is fastest on groups that stay in its caches, and an accelerator on few, large ones.
_CPU_CHUNK_GROUP_SIZE, _ACCELERATOR_CHUNK_GROUP_SIZE = 4, 32


class TreeGatedDeltaNet(nn.Module):
    input_pool: Tensor
    """[slots, pool_row_size]: each token's query, key and value before the convolution, then
    each value head's beta and decay before their activations."""
    state_pool: Tensor
    """[states, value heads, key_dim, value_dim], in float32."""

    def __init__(self, layer: "Qwen3_5GatedDeltaNet", merge: MergeLinears) -> None:
        super().__init__()
        self.key_head_count, self.value_head_count = layer.num_k_heads, layer.num_v_heads
        self.key_dim, self.value_dim = layer.head_k_dim, layer.head_v_dim
        self.kernel_size: int = layer.conv_kernel_size
        self.pool_row_size: int = layer.conv_dim + 2 * layer.num_v_heads
        self.in_proj = merge((layer.in_proj_qkv, layer.in_proj_b, layer.in_proj_a, layer.in_proj_z))
        self.norm, self.out_proj = layer.norm, layer.out_proj
        self.conv_weight = layer.conv1d.weight.detach()[:, 0].T.float().contiguous()
        self.decay_scale = -layer.A_log.detach().float().exp()
        self.decay_bias = layer.dt_bias.detach().float()

    def forward(self, hidden_states: Tensor, *, tree: ForwardContext, **_: object) -> Tensor:
        """Takes and returns [1, tokens, hidden size]."""
        assert tree.scan is not None
        projections = self.in_proj(hidden_states[0])
        self.input_pool.index_copy_(0, tree.slots, projections[:, : self.pool_row_size])
        gates = projections[:, self.pool_row_size :].unflatten(-1, (-1, self.value_dim))
        scan_output = tree.scan.scan_chunks(self, projections.shape[0])
        output: Tensor = self.out_proj(self.norm(scan_output, gates).flatten(1))
        return output[None]


class _ChunkTerms(NamedTuple):
    """What chunks do to any initial state. Each is [chunks, value heads, ...], or one chunk's."""

    decayed_queries_and_keys: Tensor
    """The queries, then the keys, times the decay from the initial state to their token."""
    values: Tensor
    solver: Tensor
    """Maps the initial state's error on each value to each token's update."""
    attention: Tensor
    update_keys: Tensor
    """The keys, transposed, times the decay from their token to the last one."""
    decay: Tensor


class TorchScan:
    """The chunked delta rule on torch's operators, for any device."""

    def __init__(self, metadata: ChunkScanMetadata, device: torch.device) -> None:
        self._runs: list[list[int]] = metadata.runs.tolist()
        chunks = torch.from_numpy(metadata.chunks).to(device)
        self._batch_indices = chunks[..., 1]
        self._convolution_slots = chunks[..., 2:].permute(2, 0, 1)
        row_indices = torch.arange(chunks.shape[1], device=device)
        row_distances = row_indices[:, None] - row_indices
        self._is_ancestor = (row_distances >= 0) & (
            row_distances < chunks[:, None, None, None, :, 0]
        )
        self._group_size = _CPU_CHUNK_GROUP_SIZE if chunks.is_cpu else _ACCELERATOR_CHUNK_GROUP_SIZE

    def scan_chunks(self, layer: TreeGatedDeltaNet, token_count: int) -> Tensor:
        # The last row, `NO_INDEX`, takes the output of padding and of replayed tokens.
        output = layer.input_pool.new_empty(token_count + 1, *layer.state_pool.shape[1::2])
        states = dict(enumerate(layer.state_pool))
        for first_chunk, chunk_count, initial_index, final_index in self._runs:
            state, stop = states[initial_index], first_chunk + chunk_count
            for chunk in range(first_chunk, stop):
                if chunk % self._group_size == 0:
                    group = slice(chunk, chunk + self._group_size)
                    inputs = _compute_inputs(layer, self._convolution_slots[:, group])
                    group_terms = _compute_terms(*inputs, self._is_ancestor[group])
                terms = _ChunkTerms(*(term[chunk % self._group_size] for term in group_terms))
                state_output, predicted_values = (terms.decayed_queries_and_keys @ state).chunk(
                    2, dim=1
                )
                updates = terms.solver @ (terms.values - predicted_values)
                chunk_output = state_output.baddbmm(terms.attention, updates).transpose(0, 1)
                output[self._batch_indices[chunk]] = chunk_output.to(output.dtype)
                if final_index != NO_INDEX or chunk + 1 < stop:
                    state = (state * terms.decay).baddbmm_(terms.update_keys, updates)
            if final_index >= len(layer.state_pool):
                states[final_index] = state
            elif final_index != NO_INDEX:
                states[final_index].copy_(state)
        return output[:-1]


def _compute_inputs(
    layer: TreeGatedDeltaNet, convolution_slots: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the queries then the keys, the values, beta and the log decay, in float32.

    `convolution_slots` is [kernel size, chunks, chunk size]. Each result is
    [chunks, key heads, value heads per key head, tokens, features].
    """
    _, chunk_count, chunk_size = convolution_slots.shape
    channel_count, head_count = layer.conv_weight.shape[1], layer.value_head_count
    convolution_output = layer.conv_weight.new_zeros(chunk_count, chunk_size, channel_count)
    # The last slot is the token's own, so the loop ends with its `beta` and `decay`.
    for slots, weight in zip(convolution_slots, layer.conv_weight, strict=True):
        channels, beta, decay = layer.input_pool[slots].split(
            [channel_count, *[head_count] * 2], -1
        )
        convolution_output.addcmul_(channels, weight)
    value_size = head_count * layer.value_dim
    queries_and_keys, values = silu(convolution_output).split(
        [channel_count - value_size, value_size], -1
    )
    queries_and_keys = queries_and_keys.unflatten(-1, (2, -1, 1, layer.key_dim))
    queries_and_keys = queries_and_keys.permute(0, 3, 4, 2, 1, 5).flatten(3, 4)
    inverse_norms = (
        queries_and_keys.norm(dim=-1, keepdim=True).square_().add_(L2_NORM_EPSILON).rsqrt_()
    )
    inverse_norms[..., :chunk_size, :].mul_(layer.key_dim**-0.5)
    log_decay = layer.decay_scale * softplus(decay.float() + layer.decay_bias)
    shape = (chunk_count, chunk_size, layer.key_head_count, head_count // layer.key_head_count, -1)
    values, beta, log_decay = (
        tensor.view(shape).movedim(1, 3) for tensor in (values, beta.float().sigmoid(), log_decay)
    )
    return queries_and_keys.mul_(inverse_norms), values, beta, log_decay


def _compute_terms(
    queries_and_keys: Tensor, values: Tensor, beta: Tensor, log_decay: Tensor, is_ancestor: Tensor
) -> _ChunkTerms:
    """`is_ancestor` is [chunks, 1, 1, token, token]: the column is the row or its ancestor."""
    pair_shape = (2, is_ancestor.shape[-1])
    transposed_keys = queries_and_keys.unflatten(3, pair_shape)[:, :, :, 1].mT
    cumulative_log_decay = (is_ancestor * log_decay.mT).sum(-1, keepdim=True)
    pairwise_decay = cumulative_log_decay - cumulative_log_decay.mT
    pairwise_decay = pairwise_decay.masked_fill_(~is_ancestor, -torch.inf).exp_()
    dot_products = (queries_and_keys @ transposed_keys).unflatten(3, pair_shape)
    attention, key_products = (dot_products * pairwise_decay.unsqueeze(3)).unbind(3)
    solver = torch.linalg.solve_triangular(
        key_products * beta, beta[..., 0].diag_embed(), upper=False, unitriangular=True
    )
    decay = cumulative_log_decay.exp()
    terms = (
        (queries_and_keys.unflatten(3, pair_shape) * decay.unsqueeze(3)).flatten(3, 4),
        values,
        solver,
        attention,
        transposed_keys * pairwise_decay[..., -1:, :],
        decay[..., -1:, :],
    )
    return _ChunkTerms(*(term.flatten(1, 2) for term in terms))
