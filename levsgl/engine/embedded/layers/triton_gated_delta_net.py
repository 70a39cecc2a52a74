"""The chunked delta rule as Triton kernels: `TorchScan`'s computation in four launches.

Two compute every chunk's convolution and terms in parallel, the third scans the sequential runs,
and the fourth scans the leaf runs in parallel. Chunks, runs and their counts are data in device
memory, so one CUDA graph serves every tree of a given token count.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from levsgl.engine.embedded.chunk_scan_metadata import ChunkScanMetadata
from levsgl.engine.embedded.config import EngineConfig
from levsgl.engine.embedded.layers.gated_delta_net import L2_NORM_EPSILON, TreeGatedDeltaNet
from levsgl.engine.embedded.layers.triton_common import (
    copy_to_buffer,
    get_block_size,
    get_dot_precision,
    get_stage_count,
)

# Narrow blocks of the value dimension give the sequential scan enough programs to fill a GPU.
_SEQUENTIAL_COLUMN_COUNT, _LEAF_COLUMN_COUNT = 32, 64
_CONVOLUTION_ROW_COUNT = 16


class TritonScan(NamedTuple):
    chunks: Tensor
    runs: Tensor
    scan_counts: Tensor
    """0, the sequential run count, the run count and the chunk count."""
    conv_outputs: Tensor
    """[chunks, query, key and value heads, chunk size, block size]."""
    chunk_terms: Tensor
    """[chunks, value heads, chunk size × (4 × block size + chunk size)]."""
    chunk_decays: Tensor
    temporary_states: Tensor

    @classmethod
    def allocate(cls, layer: TreeGatedDeltaNet, config: EngineConfig) -> "TritonScan":
        """Return buffers for layers shaped like `layer`, which hold an empty batch."""
        chunk_count, chunk_size = config.max_graph_chunk_count, config.recurrent_chunk_size
        pool, head_count = layer.input_pool, layer.value_head_count
        block_size = get_block_size(max(layer.key_dim, layer.value_dim))
        return cls(
            pool.new_zeros(chunk_count, chunk_size, 2 + layer.kernel_size, dtype=torch.int32),
            pool.new_zeros(chunk_count, 4, dtype=torch.int32),
            pool.new_zeros(4, dtype=torch.int32),
            pool.new_empty(
                chunk_count, 2 * layer.key_head_count + head_count, chunk_size, block_size
            ),
            pool.new_empty(chunk_count, head_count, chunk_size * (4 * block_size + chunk_size)),
            layer.state_pool.new_empty(chunk_count, head_count),
            layer.state_pool.new_empty(
                config.max_graph_temporary_states, *layer.state_pool.shape[1:]
            ),
        )

    def can_load(self, metadata: ChunkScanMetadata) -> bool:
        has_state_capacity = metadata.temporary_state_count <= len(self.temporary_states)
        return has_state_capacity and len(metadata.chunks) <= len(self.chunks)

    def load_batch(self, metadata: ChunkScanMetadata) -> None:
        scan_counts = (0, metadata.sequential_run_count, len(metadata.runs), len(metadata.chunks))
        copy_to_buffer(self.chunks, metadata.chunks)
        copy_to_buffer(self.runs, metadata.runs)
        copy_to_buffer(self.scan_counts, np.array(scan_counts))

    def scan_chunks(self, layer: TreeGatedDeltaNet, token_count: int) -> Tensor:
        weights = (layer.conv_weight, layer.decay_scale, layer.decay_bias)
        output: Tensor = _run_scan(
            layer.input_pool, layer.state_pool, *weights, *self, layer.key_head_count, token_count
        )
        return output


@torch.library.custom_op(
    "levsgl::tree_delta_rule",
    mutates_args=("state_pool", "conv_outputs", "chunk_terms", "chunk_decays", "temporary_states"),
)
def _run_scan(
    input_pool: Tensor,
    state_pool: Tensor,
    conv_weight: Tensor,
    decay_scale: Tensor,
    decay_bias: Tensor,
    chunks: Tensor,
    runs: Tensor,
    scan_counts: Tensor,
    conv_outputs: Tensor,
    chunk_terms: Tensor,
    chunk_decays: Tensor,
    temporary_states: Tensor,
    key_head_count: int,
    token_count: int,
) -> Tensor:
    state_pool_size, head_count, key_dim, value_dim = state_pool.shape
    output = input_pool.new_empty(token_count, head_count, value_dim)
    _, conv_head_count, chunk_size, block_size = conv_outputs.shape
    shape_constants = {
        "HEAD_COUNT": head_count,
        "KEY_DIM": key_dim,
        "VALUE_DIM": value_dim,
        "BLOCK_SIZE": block_size,
        "CHUNK_SIZE": chunk_size,
        "KERNEL_SIZE": len(conv_weight),
    }
    precision = get_dot_precision(input_pool.dtype)
    # Programs stride over the chunks and runs, so this only estimates their count.
    program_count = 2 + 3 * token_count // (2 * chunk_size)
    _convolve_kernel[(conv_head_count, chunk_size // _CONVOLUTION_ROW_COUNT, program_count)](
        input_pool,
        conv_weight,
        chunks,
        scan_counts,
        conv_outputs,
        KEY_HEAD_COUNT=key_head_count,
        ROW_COUNT=_CONVOLUTION_ROW_COUNT,
        EPSILON=L2_NORM_EPSILON,
        num_stages=1,
        **shape_constants,
    )
    _compute_terms_kernel[(head_count, program_count)](
        input_pool,
        decay_scale,
        decay_bias,
        chunks,
        scan_counts,
        conv_outputs,
        chunk_terms,
        chunk_decays,
        KEY_HEAD_COUNT=key_head_count,
        LEVEL_COUNT=chunk_size.bit_length() - 1,
        PRECISION=precision,
        num_stages=1,
        **shape_constants,
    )
    for phase, (max_column_count, run_program_count) in enumerate(
        ((_SEQUENTIAL_COLUMN_COUNT, 1), (_LEAF_COLUMN_COUNT, program_count))
    ):
        column_count = min(max_column_count, block_size)
        stage_bytes = (
            chunk_size * (3 * block_size + column_count + chunk_size) * chunk_terms.itemsize
        )
        _scan_runs_kernel[(-(-value_dim // column_count), head_count, run_program_count)](
            chunk_terms,
            chunk_decays,
            chunks,
            runs,
            scan_counts[phase:],
            state_pool,
            temporary_states,
            output,
            STATE_POOL_SIZE=state_pool_size,
            COLUMN_COUNT=column_count,
            PRECISION=precision,
            num_stages=1 if phase else get_stage_count(chunk_terms, 32_768, stage_bytes),
            **shape_constants,
        )
    return output


@_run_scan.register_fake
def _get_output_shape(input_pool: Tensor, state_pool: Tensor, *arguments: int) -> Tensor:
    return input_pool.new_empty(arguments[-1], state_pool.shape[1], state_pool.shape[3])


@triton.jit
def _convolve_kernel(
    input_pool: tl.tensor,
    conv_weight: tl.tensor,
    chunks: tl.tensor,
    scan_counts: tl.tensor,
    conv_outputs: tl.tensor,
    KEY_HEAD_COUNT: tl.constexpr,
    ROW_COUNT: tl.constexpr,
    EPSILON: tl.constexpr,
    HEAD_COUNT: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    KERNEL_SIZE: tl.constexpr,
) -> None:
    """Store SiLU of one head's causal convolution, normalized if it is a query or a key head."""
    CHANNEL_COUNT: tl.constexpr = 2 * KEY_HEAD_COUNT * KEY_DIM + HEAD_COUNT * VALUE_DIM
    head, dims = tl.program_id(0), tl.arange(0, BLOCK_SIZE)[None, :]
    rows = tl.program_id(1) * ROW_COUNT + tl.arange(0, ROW_COUNT)[:, None]
    is_value_head = head >= 2 * KEY_HEAD_COUNT
    channels = head * KEY_DIM + dims
    dim_mask = dims < KEY_DIM
    if KEY_DIM != VALUE_DIM:
        channels += tl.maximum(head - 2 * KEY_HEAD_COUNT, 0) * (VALUE_DIM - KEY_DIM)
        dim_mask = dims < tl.where(is_value_head, VALUE_DIM, KEY_DIM)
    for chunk in range(tl.program_id(2), tl.load(scan_counts + 3), tl.num_programs(2)):
        accumulator = tl.zeros((ROW_COUNT, BLOCK_SIZE), tl.float32)
        for tap in tl.static_range(KERNEL_SIZE):
            slots = tl.load(chunks + (chunk * CHUNK_SIZE + rows) * (2 + KERNEL_SIZE) + 2 + tap)
            offsets = slots.to(tl.int64) * (CHANNEL_COUNT + 2 * HEAD_COUNT) + channels
            inputs = tl.load(input_pool + offsets, (slots >= 0) & dim_mask, 0.0)
            accumulator += inputs * tl.load(
                conv_weight + tap * CHANNEL_COUNT + channels, dim_mask, 0.0
            )
        accumulator *= tl.sigmoid(accumulator)
        squared_norms = tl.sum(accumulator * accumulator, 1) + EPSILON
        squared_norms *= tl.where(head < KEY_HEAD_COUNT, KEY_DIM, 1)
        accumulator *= tl.where(is_value_head, 1.0, tl.rsqrt(squared_norms))[:, None]
        output_rows = (chunk * tl.num_programs(0) + head) * CHUNK_SIZE + rows
        tl.store(conv_outputs + output_rows * BLOCK_SIZE + dims, accumulator)


@triton.jit
def _compute_terms_kernel(
    input_pool: tl.tensor,
    decay_scale: tl.tensor,
    decay_bias: tl.tensor,
    chunks: tl.tensor,
    scan_counts: tl.tensor,
    conv_outputs: tl.tensor,
    chunk_terms: tl.tensor,
    chunk_decays: tl.tensor,
    KEY_HEAD_COUNT: tl.constexpr,
    LEVEL_COUNT: tl.constexpr,
    PRECISION: tl.constexpr,
    HEAD_COUNT: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    KERNEL_SIZE: tl.constexpr,
) -> None:
    """Store one value head's solved keys, solved values, decayed queries, update keys and
    attention. From the initial state S, a chunk's updates are solved values - solved keys @ S."""
    CHANNEL_COUNT: tl.constexpr = 2 * KEY_HEAD_COUNT * KEY_DIM + HEAD_COUNT * VALUE_DIM
    MATRIX_SIZE: tl.constexpr = CHUNK_SIZE * BLOCK_SIZE
    dtype = chunk_terms.dtype.element_ty
    head = tl.program_id(0)
    key_head = head // (HEAD_COUNT // KEY_HEAD_COUNT)
    indices = tl.arange(0, CHUNK_SIZE)
    rows, columns = indices[:, None], indices[None, :]
    offsets = rows * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :]
    for chunk in range(tl.program_id(1), tl.load(scan_counts + 3), tl.num_programs(1)):
        chunk_rows = chunks + (chunk * CHUNK_SIZE + indices) * (2 + KERNEL_SIZE)
        inputs = conv_outputs + chunk * (2 * KEY_HEAD_COUNT + HEAD_COUNT) * MATRIX_SIZE
        outputs = chunk_terms + (chunk * HEAD_COUNT + head) * (
            4 * MATRIX_SIZE + CHUNK_SIZE * CHUNK_SIZE
        )
        slots = tl.load(chunk_rows + 1 + KERNEL_SIZE).to(tl.int64)
        gates = input_pool + slots * (CHANNEL_COUNT + 2 * HEAD_COUNT) + CHANNEL_COUNT + head
        beta = tl.sigmoid(tl.load(gates, slots >= 0, 0.0).to(tl.float32))
        decay_input = tl.load(gates + HEAD_COUNT, slots >= 0, 0.0) + tl.load(decay_bias + head)
        softplus = tl.maximum(decay_input, 0.0) + tl.log(1 + tl.exp(-tl.abs(decay_input)))
        log_decay = tl.load(decay_scale + head) * softplus
        is_ancestor = (rows >= columns) & (rows - columns < tl.load(chunk_rows)[None, :])
        cumulative_log_decay = tl.sum(tl.where(is_ancestor, log_decay[None, :], 0.0), 1)
        final_log_decay = tl.sum(tl.where(indices == CHUNK_SIZE - 1, cumulative_log_decay, 0.0), 0)
        tl.store(chunk_decays + chunk * HEAD_COUNT + head, tl.exp(final_log_decay))
        decay = tl.exp(cumulative_log_decay)
        pairwise_log_decay = cumulative_log_decay[:, None] - cumulative_log_decay[None, :]
        pairwise_decay = tl.exp(tl.where(is_ancestor, pairwise_log_decay, float("-inf")))

        queries = tl.load(inputs + key_head * MATRIX_SIZE + offsets)
        tl.store(outputs + 2 * MATRIX_SIZE + offsets, queries * decay[:, None])
        keys = tl.load(inputs + (KEY_HEAD_COUNT + key_head) * MATRIX_SIZE + offsets)
        decay_to_end = tl.exp(tl.minimum(final_log_decay - cumulative_log_decay, 0.0))
        tl.store(outputs + 3 * MATRIX_SIZE + offsets, keys * decay_to_end[:, None])
        attention = tl.dot(queries, tl.trans(keys), input_precision=PRECISION) * pairwise_decay
        tl.store(outputs + 4 * MATRIX_SIZE + rows * CHUNK_SIZE + columns, attention)

        # Invert I + system by block forward substitution, doubling the block size at each level.
        # A power series takes as many matmuls, but overflows where keys repeat.
        system_matrix = tl.dot(keys, tl.trans(keys), input_precision=PRECISION)
        system_matrix *= pairwise_decay * beta[:, None]
        inverse_matrix = tl.where(
            rows == columns, 1.0, tl.where(rows ^ columns == 1, -system_matrix, 0.0)
        )
        for level in range(1, LEVEL_COUNT):
            off_diagonal = tl.where((rows ^ columns) >> level == 1, system_matrix, 0.0)
            partial_product = tl.dot(inverse_matrix, off_diagonal, input_precision=PRECISION)
            inverse_matrix -= tl.dot(partial_product, inverse_matrix, input_precision=PRECISION)
        solver = inverse_matrix * beta[None, :]
        key_solver = (solver * decay[None, :]).to(dtype)
        tl.store(outputs + offsets, tl.dot(key_solver, keys, input_precision=PRECISION))
        values = tl.load(inputs + (2 * KEY_HEAD_COUNT + head) * MATRIX_SIZE + offsets)
        solved_values = tl.dot(solver.to(dtype), values, input_precision=PRECISION)
        tl.store(outputs + MATRIX_SIZE + offsets, solved_values)


@triton.jit
def _scan_runs_kernel(
    chunk_terms: tl.tensor,
    chunk_decays: tl.tensor,
    chunks: tl.tensor,
    runs: tl.tensor,
    run_bounds: tl.tensor,
    state_pool: tl.tensor,
    temporary_states: tl.tensor,
    output: tl.tensor,
    STATE_POOL_SIZE: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
    PRECISION: tl.constexpr,
    HEAD_COUNT: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    KERNEL_SIZE: tl.constexpr,
) -> None:
    """Scan the runs between `run_bounds`, for `COLUMN_COUNT` columns of one value head's state."""
    MATRIX_SIZE: tl.constexpr = CHUNK_SIZE * BLOCK_SIZE
    STATE_SIZE: tl.constexpr = HEAD_COUNT * KEY_DIM * VALUE_DIM
    dtype = chunk_terms.dtype.element_ty
    head = tl.program_id(1)
    rows, key_dims = tl.arange(0, CHUNK_SIZE)[:, None], tl.arange(0, BLOCK_SIZE)
    columns = tl.program_id(0) * COLUMN_COUNT + tl.arange(0, COLUMN_COUNT)[None, :]
    state_offsets = (head * KEY_DIM + key_dims[:, None]) * VALUE_DIM + columns
    state_mask = (key_dims[:, None] < KEY_DIM) & (columns < VALUE_DIM)
    offsets = rows * BLOCK_SIZE + key_dims[None, :]
    attention_offsets = rows * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)[None, :]
    first_run = tl.load(run_bounds) + tl.program_id(2)
    for run in range(first_run, tl.load(run_bounds + 1), tl.num_programs(2)):
        first_chunk, chunk_count = tl.load(runs + 4 * run), tl.load(runs + 4 * run + 1)
        initial_index, final_index = tl.load(runs + 4 * run + 2), tl.load(runs + 4 * run + 3)
        initial_state = _get_state_pointer(
            state_pool, temporary_states, initial_index, STATE_POOL_SIZE, STATE_SIZE
        )
        state = tl.load(initial_state + state_offsets, state_mask, 0.0)
        for chunk in range(first_chunk, first_chunk + chunk_count):
            inputs = chunk_terms + (chunk * HEAD_COUNT + head) * (
                4 * MATRIX_SIZE + CHUNK_SIZE * CHUNK_SIZE
            )
            rounded_state = state.to(dtype)
            predicted_values = tl.dot(
                tl.load(inputs + offsets), rounded_state, input_precision=PRECISION
            )
            solved_values = tl.load(inputs + MATRIX_SIZE + rows * BLOCK_SIZE + columns)
            updates = (solved_values - predicted_values).to(dtype)
            queries = tl.load(inputs + 2 * MATRIX_SIZE + offsets)
            result = tl.dot(queries, rounded_state, input_precision=PRECISION)
            attention = tl.load(inputs + 4 * MATRIX_SIZE + attention_offsets)
            result = tl.dot(attention, updates, result, input_precision=PRECISION)
            tokens = tl.load(chunks + (chunk * CHUNK_SIZE + rows) * (2 + KERNEL_SIZE) + 1)
            output_offsets = (tokens * HEAD_COUNT + head) * VALUE_DIM + columns
            tl.store(output + output_offsets, result, (tokens >= 0) & (columns < VALUE_DIM))
            update_keys = tl.trans(tl.load(inputs + 3 * MATRIX_SIZE + offsets))
            state *= tl.load(chunk_decays + chunk * HEAD_COUNT + head)
            state = tl.dot(update_keys, updates, state, input_precision=PRECISION)
        if final_index >= 0:
            final_state = _get_state_pointer(
                state_pool, temporary_states, final_index, STATE_POOL_SIZE, STATE_SIZE
            )
            tl.store(final_state + state_offsets, state, state_mask)
        # The next run may load that state on other threads.
        tl.debug_barrier()


@triton.jit
def _get_state_pointer(
    state_pool: tl.tensor,
    temporary_states: tl.tensor,
    index: tl.tensor,
    STATE_POOL_SIZE: tl.constexpr,
    STATE_SIZE: tl.constexpr,
) -> tl.tensor:
    if index < STATE_POOL_SIZE:
        pointer = state_pool + index * STATE_SIZE
    else:
        pointer = temporary_states + (index - STATE_POOL_SIZE) * STATE_SIZE
    return pointer
