"""Linear layers for inference: they accept the float32 residual stream, and use the fastest matmul.

On x86 CPUs that is oneDNN with prepacked weights: torch's default float32 matmul goes through MKL,
which can be less than half as fast, and its bfloat16 one reorders the weights on every call. On a
GPU, projections of one input are merged, since one large matmul has a higher occupancy.
"""

import os
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from levsgl.models.device import has_native_cpu_bfloat16, has_onednn_operators

type MergeLinears = Callable[[Sequence[nn.Linear]], nn.Module]
"""Returns one layer whose output is the outputs of the given ones side by side."""

# oneDNN keeps a kernel for each batch length that it meets. At the default of 1,024 they grow to
# most of a gigabyte; one takes half a millisecond to rebuild.
for _environment_variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_environment_variable, "128")

_MERGED_PROJECTIONS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))
_ONEDNN_BATCH_SIZE_HINT = 256


class _CastingLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x.to(self.weight.dtype), self.weight, self.bias)


class _OneDnnLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(
            linear.weight.detach(), _ONEDNN_BATCH_SIZE_HINT
        )
        self._bias = None if linear.bias is None else linear.bias.detach()

    def forward(self, x: Tensor, activation: str = "none") -> Tensor:
        output: Tensor = torch.ops.mkldnn._linear_pointwise(
            x.to(self._weight.dtype), self._weight, self._bias, activation, [], ""
        )
        return output


class _OneDnnGatedMlp(nn.Module):
    """A SiLU-gated MLP, with the activation fused into its matmul."""

    def __init__(self, gate: _OneDnnLinear, up: _OneDnnLinear, down: _OneDnnLinear) -> None:
        super().__init__()
        self.gate, self.up, self.down = gate, up, down

    def forward(self, x: Tensor) -> Tensor:
        return self.down.forward(self.gate(x, "swish").mul_(self.up(x)))


class _ColumnSlice(nn.Module):
    def __init__(self, start_column: int, column_count: int) -> None:
        super().__init__()
        self._start_column, self._column_count = start_column, column_count

    def forward(self, merged_output: Tensor) -> Tensor:
        return merged_output.narrow(-1, self._start_column, self._column_count)


class _MergedProjections(nn.Module):
    """Gives `module` the merged output as its input, from which each projection takes a slice."""

    def __init__(self, module: nn.Module, names: Sequence[str], merge: MergeLinears) -> None:
        super().__init__()
        projections = [getattr(module, name) for name in names]
        self.module, self.merged_proj = module, merge(projections)
        start_column = 0
        for name, projection in zip(names, projections, strict=True):
            setattr(module, name, _ColumnSlice(start_column, projection.out_features))
            start_column += projection.out_features

    def forward(self, hidden_states: Tensor, *args: object, **kwargs: object) -> object:
        return self.module(self.merged_proj(hidden_states), *args, **kwargs)


def concatenate_linears(linears: Sequence[nn.Linear]) -> nn.Linear:
    """Return one layer whose output is the outputs of `linears` side by side."""
    output_size = sum(linear.out_features for linear in linears)
    merged_linear = nn.Linear(linears[0].in_features, output_size, bias=False, device="meta")
    for name in ("weight", "bias") if linears[0].bias is not None else ("weight",):
        tensors = [getattr(linear, name).detach() for linear in linears]
        setattr(merged_linear, name, nn.Parameter(torch.cat(tensors), requires_grad=False))
    return merged_linear


def merge_projections(layer: nn.Module, merge: MergeLinears) -> None:
    """Merge QKV and gate/up in the decoder layer `layer`, in place."""
    for name, module in layer.named_children():
        for names in _MERGED_PROJECTIONS:
            if all(
                type(getattr(module, projection_name, None)) is nn.Linear
                for projection_name in names
            ):
                setattr(layer, name, _MergedProjections(module, names, merge))


def replace_linears(model: nn.Module, hidden_activation: str | None) -> None:
    """Replace every `nn.Linear` under `model`, in place."""
    linear_class = _OneDnnLinear if _is_onednn_faster(next(model.parameters())) else _CastingLinear
    # By name, so that no list keeps the original weights alive.
    for name in [name for name, module in model.named_modules() if type(module) is nn.Linear]:
        model.set_submodule(name, linear_class(model.get_submodule(name)))  # type: ignore[arg-type]
    if hidden_activation == "silu":
        for name, module in list(model.named_modules()):
            gate, up, down = (getattr(module, f"{x}_proj", None) for x in ("gate", "up", "down"))
            if type(gate) is type(up) is type(down) is _OneDnnLinear:
                model.set_submodule(name, _OneDnnGatedMlp(gate, up, down))


def _is_onednn_faster(weight: Tensor) -> bool:
    return (
        weight.device.type == "cpu"
        and has_onednn_operators()
        and (
            weight.dtype == torch.float32
            or (weight.dtype == torch.bfloat16 and has_native_cpu_bfloat16())
        )
    )
