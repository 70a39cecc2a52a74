"""Splits a decoder layer before its MLP, without copying the layer's code.

A sublayer that returns zeros adds nothing to the residual stream. So the layer with a zero MLP,
followed by the layer with a zero token mixer, equals the whole layer.
"""

import copy

from torch import Tensor, nn

_MLP_NAMES = ("mlp", "feed_forward")
_MIXER_NAMES = ("self_attn", "linear_attn", "conv")


class _ZeroSublayer(nn.Module):
    def __init__(self, returns_attention_weights: bool) -> None:
        super().__init__()
        self._returns_attention_weights = returns_attention_weights

    def forward(self, hidden_states: Tensor, **_: object) -> Tensor | tuple[Tensor, None]:
        zeros = hidden_states.new_zeros(hidden_states.shape)
        return (zeros, None) if self._returns_attention_weights else zeros


def copy_module(module: nn.Module, **children: nn.Module) -> nn.Module:
    """Return a shallow copy of `module`, in which `children` replace those of the same name."""
    module_copy = copy.copy(module)
    module_copy._modules = module._modules | children
    return module_copy


def split_before_mlp(layer: nn.Module) -> tuple[nn.Module, nn.Module]:
    """Return `layer` without its MLP, and `layer` without its token mixer. Weights are shared."""

    def remove_sublayers(names: tuple[str, ...]) -> nn.Module:
        zeros = {n: _ZeroSublayer(n == "self_attn") for n in names if hasattr(layer, n)}
        return copy_module(layer, **zeros)

    return remove_sublayers(_MLP_NAMES), remove_sublayers(_MIXER_NAMES)
