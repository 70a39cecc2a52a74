"""Linear layers on oneDNN's int8 matmul, with one scale for each token and each output channel.

Plain int8 ruins the probabilities, because a few input channels hold most of the magnitude. Two
transforms of the input even them out, and the weights absorb their inverses: a scale for each
input channel, as in SmoothQuant, and then a rotation, as in QuaRot. The rotation is an FFT, which
takes a fifth of the time of a Hadamard matmul.

Each token's output is bit-identical in any batch. A difference of one ulp could round to another
integer, and would grow to the whole quantization error within a few layers.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from levsgl.utils.memory import page_out_memory

_MAX_MAGNITUDE = 127
# oneDNN is fastest on unsigned activations.
_ZERO_POINT = 128
_MAX_FFT_SIZE = 8192
# Added to each channel's mean square, relative to their mean: a sample can miss a channel.
_SMOOTHING_REGULARIZATION = 0.3
# Rows of a weight in float32 at one time. Larger temporary tensors are page-faulted in each time.
_ROW_CHUNK_SIZE = 256
_BATCH_SIZE_HINT = 256
_TINY = torch.finfo(torch.float32).tiny


class QuantizedWeight(NamedTuple):
    values: Tensor
    """[outputs, inputs], in int8."""
    output_scales: Tensor
    input_scales: Tensor
    """What each input channel is multiplied by, before the rotation."""
    row_sums: Tensor
    """The sum of each row of `values`, which cancels the activations' zero point."""


class Int8Linear(nn.Module):
    """The outputs of `linears`, side by side.

    Unless `set_weight` came first, the first call runs in float32 and quantizes the weights for
    its input. So one forward pass converts a model, a layer at a time.
    """

    def __init__(self, linears: Sequence[nn.Linear]) -> None:
        super().__init__()
        self._float_weights = [linear.weight.detach() for linear in linears]
        self.output_size = sum(map(len, self._float_weights))
        biases = [linear.bias.detach().float() for linear in linears if linear.bias is not None]
        self._bias = torch.cat(biases) if biases else None
        self.on_quantized: Callable[[QuantizedWeight], None] = lambda _: None

    @property
    def is_quantized(self) -> bool:
        return not self._float_weights

    def set_weight(self, weight: QuantizedWeight) -> None:
        shape = [_BATCH_SIZE_HINT, len(weight.input_scales)]
        self._packed_weight = torch.ops.onednn.qlinear_prepack(weight.values, shape)
        # Copies, because a view would keep the whole mapped file of `weight` in memory.
        self._input_scales = weight.input_scales.clone()
        self._output_scales = weight.output_scales.clone()
        self._weight_zero_points = torch.zeros(len(weight.values), dtype=torch.int64)
        self._zero_point_bias = -_ZERO_POINT * weight.row_sums * weight.output_scales
        self._float_weights = []

    def quantize(self, sample_inputs: Tensor | None) -> None:
        """Quantize for inputs like `sample_inputs`, [tokens, inputs], or with None for any."""
        weight = _quantize_weight(self._split_float_weights(), sample_inputs)
        for float_weight in self._float_weights:
            page_out_memory(float_weight.data_ptr(), float_weight.nbytes)
        self.set_weight(weight)
        self.on_quantized(weight)

    def _split_float_weights(self) -> list[Tensor]:
        return [chunk for weight in self._float_weights for chunk in weight.split(_ROW_CHUNK_SIZE)]

    def forward(self, x: Tensor) -> Tensor:
        inputs = x.flatten(0, -2).float()
        if self.is_quantized:
            outputs = self._multiply_in_int8(inputs)
        else:
            outputs = torch.cat([inputs @ w.float().T for w in self._split_float_weights()], 1)
            self.quantize(inputs)
        if self._bias is not None:
            outputs += self._bias
        return outputs.view(*x.shape[:-1], -1)

    def _multiply_in_int8(self, inputs: Tensor) -> Tensor:
        rotated_inputs = _rotate_rows(inputs * self._input_scales)
        token_scales = _compute_row_scales(rotated_inputs)
        # The half makes truncation round. Through int32, since torch vectorizes those two casts.
        integers = rotated_inputs.mul_(token_scales.reciprocal()).add_(_ZERO_POINT + 0.5).int()
        outputs: Tensor = torch.ops.onednn.qlinear_pointwise(
            integers.to(torch.uint8),
            x_scale=1.0,
            x_zero_point=0,
            qw=self._packed_weight,
            w_scale=self._output_scales,
            w_zero_point=self._weight_zero_points,
            bias=self._zero_point_bias,
            output_scale=1.0,
            output_zero_point=0,
            output_dtype=torch.float32,
            post_op_name="none",
            post_op_args=[],
            post_op_algorithm="",
        )
        return outputs.mul_(token_scales)


def _quantize_weight(chunks: Sequence[Tensor], sample_inputs: Tensor | None) -> QuantizedWeight:
    """Return the weight whose rows are those of `chunks`, quantized."""
    input_size = chunks[0].shape[1]
    # Random signs keep the FFT from concentrating an input's mean in one channel.
    signs = torch.randint(2, (input_size,), generator=torch.Generator().manual_seed(0)) * 2.0 - 1
    input_scales = signs
    if sample_inputs is not None:
        # By direction alone, since each token has its own scale.
        input_power = nn.functional.normalize(sample_inputs).square().mean(0)
        weight_power = torch.stack([chunk.float().square().sum(0) for chunk in chunks]).sum(0)
        input_scales = signs * (_regularize(weight_power) / _regularize(input_power)) ** 0.25
    values = torch.empty(sum(map(len, chunks)), input_size, dtype=torch.int8)
    output_scales, row_sums, start = [], [], 0
    for chunk in chunks:
        rows = _rotate_rows(chunk.float() / input_scales)
        # Without VNNI, the products of adjacent weights are summed in int16. It cannot saturate
        # if their own sum fits in int8, so every CPU computes the same integers.
        pair_sums = rows[:, :-1:2] + rows[:, 1::2]
        scales = torch.maximum(_compute_row_scales(rows), _compute_row_scales(pair_sums))
        output_scales.append(scales)
        values[start : (start := start + len(rows))] = rows.div_(scales).round_().int()
        row_sums.append(rows.sum(1))
    return QuantizedWeight(
        values, torch.cat(output_scales)[:, 0], input_scales, torch.cat(row_sums)
    )


def _regularize(power: Tensor) -> Tensor:
    return power / power.mean().clamp(min=_TINY) + _SMOOTHING_REGULARIZATION


def _rotate_rows(rows: Tensor) -> Tensor:
    """Return `rows` times an orthogonal matrix: a unitary FFT of each block, read as complex."""
    row_size = rows.shape[1]
    # Powers of two, whose FFT is the same for any number of rows.
    block_size = min(row_size & -row_size, _MAX_FFT_SIZE)
    if block_size == 1:
        return rows
    blocks = torch.view_as_complex(rows.reshape(len(rows), -1, block_size // 2, 2))
    return torch.view_as_real(torch.fft.fft(blocks, norm="ortho")).flatten(1)


def _compute_row_scales(rows: Tensor) -> Tensor:
    # Several times as fast as `aminmax`, and with no temporary tensor as for `abs`.
    magnitudes = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True))
    return (magnitudes / _MAX_MAGNITUDE).clamp_(min=_TINY)
