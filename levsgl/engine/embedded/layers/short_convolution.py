"""LFM2's gated short convolution over a tree."""

from typing import TYPE_CHECKING

from torch import Tensor, nn

from levsgl.engine.embedded.layers.context import ForwardContext

if TYPE_CHECKING:
    from transformers.models.lfm2.modeling_lfm2 import Lfm2ShortConv


class TreeShortConvolution(nn.Module):
    input_pool: Tensor
    """[slots, channels]: each token's input to the convolution."""

    def __init__(self, layer: "Lfm2ShortConv") -> None:
        super().__init__()
        self.in_proj, self.out_proj = layer.in_proj, layer.out_proj
        self.conv_weight = layer.conv.weight.detach()[:, 0].T.float().contiguous()
        self.conv_bias = 0.0 if layer.conv.bias is None else layer.conv.bias.detach()
        self.kernel_size, self.pool_row_size = self.conv_weight.shape

    def forward(self, hidden_states: Tensor, *, tree: ForwardContext, **_: object) -> Tensor:
        """Takes and returns [1, tokens, hidden size]."""
        input_gate, output_gate, values = self.in_proj(hidden_states[0]).chunk(3, dim=-1)
        self.input_pool.index_copy_(0, tree.slots, input_gate * values)
        convolution_output = (self.input_pool[tree.convolution_slots] * self.conv_weight).sum(1)
        output: Tensor = self.out_proj(output_gate * (convolution_output + self.conv_bias))
        return output[None]
