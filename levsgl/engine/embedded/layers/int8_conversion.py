"""Converts the decoder of a transformers model to int8 matmuls, with float32 between them."""

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from levsgl.engine.embedded.layers.int8_linear import Int8Linear


class _BatchInvariantSilu(nn.Module):
    """torch's own SiLU rounds the elements at the end of each thread's range differently."""

    def forward(self, x: Tensor) -> Tensor:
        denominator = x.neg().exp_().add_(1)
        return torch.div(x, denominator, out=denominator)


class _Int8Experts(nn.Module):
    """Replaces a module that holds each projection of all its experts in one tensor."""

    def __init__(self, experts: nn.Module) -> None:
        super().__init__()
        self.gate_up_projs, self.down_projs = (
            nn.ModuleList(map(_wrap_weight, experts.get_parameter(name)))
            for name in ("gate_up_proj", "down_proj")
        )
        self.act_fn = experts.get_submodule("act_fn")

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        output = torch.zeros_like(hidden_states)
        for expert_index in top_k_index.unique().tolist():
            token_indices, ranks = torch.where(top_k_index == expert_index)
            gate, up = self.gate_up_projs[expert_index](hidden_states[token_indices]).chunk(2, -1)
            expert_output = self.down_projs[expert_index](self.act_fn(gate) * up)
            expert_output *= top_k_weights[token_indices, ranks, None]
            output.index_add_(0, token_indices, expert_output)
        return output


def _wrap_weight(weight: Tensor) -> Int8Linear:
    linear = nn.Linear(1, 1, bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    return Int8Linear([linear])


def convert_to_int8(decoder: nn.Module) -> None:
    """Replace the linear layers and experts under `decoder`, in place. No weight is read yet."""
    for name, module in list(decoder.named_modules()):
        if type(module) is nn.Linear:
            decoder.set_submodule(name, Int8Linear([module]))
        elif isinstance(getattr(module, "gate_up_proj", None), nn.Parameter):
            decoder.set_submodule(name, _Int8Experts(module))
        elif isinstance(module, SiLUActivation | nn.SiLU):
            decoder.set_submodule(name, _BatchInvariantSilu())
        elif isinstance(module, nn.Embedding):
            # It stays as stored, so that only the rows in use are read from its file.
            module.register_forward_hook(lambda _, __, x: x.float())
        else:
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.float()
