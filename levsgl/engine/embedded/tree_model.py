"""A transformers model, converted in place to run its own forward pass over a packed tree."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from levsgl.engine.embedded.config import EngineConfig
from levsgl.engine.embedded.layers.attention import ATTENTION_IMPLEMENTATION
from levsgl.engine.embedded.layers.context import ForwardContext
from levsgl.engine.embedded.layers.deferred_mlp import copy_module, split_before_mlp
from levsgl.engine.embedded.layers.gated_delta_net import TreeGatedDeltaNet
from levsgl.engine.embedded.layers.int8_conversion import convert_to_int8
from levsgl.engine.embedded.layers.int8_linear import Int8Linear
from levsgl.engine.embedded.layers.linear import (
    concatenate_linears,
    merge_projections,
    replace_linears,
)
from levsgl.engine.embedded.layers.short_convolution import TreeShortConvolution
from levsgl.engine.embedded.layers.skipped_layer import SkippedLayer
from levsgl.engine.embedded.radix_cache import PAD_SLOT_ID
from levsgl.engine.embedded.recurrent_state_cache import ZERO_STATE_INDEX
from levsgl.models.longrope import get_longrope_threshold, select_longrope_factors
from levsgl.models.registry import ModelFamily
from levsgl.models.weights import get_max_model_length

_VOCABULARY_CHUNK_SIZE = 2048


class TreeModel:
    """A slot holds what later tokens need of a token, and its residual before the last MLP.

    So any cached position can be read at any time, and the last MLP runs only where it is read.
    The residual stream and the readout stay in float32 whatever the weights' dtype.
    """

    def __init__(self, model: PreTrainedModel, family: ModelFamily, is_int8: bool = False) -> None:
        self.is_int8 = is_int8
        self.device: torch.device = model.device
        self.dtype: torch.dtype = torch.float32 if is_int8 else model.dtype
        # float16 takes half the memory, and rounds far less than int8 does.
        self._kv_dtype = torch.float16 if is_int8 else self.dtype
        self.max_model_length = get_max_model_length(model)
        self._config = model.config.get_text_config()
        self._config._attn_implementation = ATTENTION_IMPLEMENTATION
        self._family = family
        self.can_resume = family.can_resume
        self._top_level_config = model.config
        self.longrope_threshold = get_longrope_threshold(self._config)
        self._decoder: nn.Module = model.get_decoder()
        self._lm_head: nn.Linear = model.get_output_embeddings()
        self.layers: list[nn.Module] = list(self._decoder.get_submodule("layers").children())
        self.delta_nets: list[TreeGatedDeltaNet] = []
        self.short_convolutions: list[TreeShortConvolution] = []
        self._kv_shapes: dict[nn.Module, tuple[int, ...]] = {}
        for layer in self.layers:
            self._convert_layer(layer)
        if is_int8:
            convert_to_int8(self._decoder)
        else:
            _keep_residual_in_float32(self._decoder, self.dtype)
            replace_linears(self._decoder, getattr(self._config, "hidden_act", None))
        self._split_layers = [split_before_mlp(x) for x in self.layers if family.can_defer_mlp]
        kv_size = sum(torch.Size(shape).numel() for shape in self._kv_shapes.values())
        self._mixers: list[TreeGatedDeltaNet | TreeShortConvolution] = [
            *self.delta_nets,
            *self.short_convolutions,
        ]
        self.slot_bytes: int = (
            kv_size * self._kv_dtype.itemsize
            + sum(mixer.pool_row_size for mixer in self._mixers) * self.dtype.itemsize
            + self._lm_head.in_features * torch.float32.itemsize
        )

    def _convert_layer(self, layer: nn.Module) -> None:
        merge = Int8Linear if self.is_int8 else concatenate_linears
        if delta_net := getattr(layer, "linear_attn", None):
            layer.linear_attn = TreeGatedDeltaNet(delta_net, merge)
            self.delta_nets.append(layer.linear_attn)
        elif convolution := getattr(layer, "conv", None):
            layer.conv = TreeShortConvolution(convolution)
            self.short_convolutions.append(layer.conv)
        else:
            attention = getattr(layer, "self_attn")  # noqa: B009
            key_head_count = self._config.num_attention_heads // attention.num_key_value_groups
            self._kv_shapes[attention] = (2, key_head_count, attention.head_dim)
        if self.is_int8 or self.device.type != "cpu":
            merge_projections(layer, merge)

    def allocate_pools(self, config: EngineConfig) -> None:
        # Beyond the cache: a slot for the padding tokens of a CUDA graph, then `PAD_SLOT_ID`.
        row_count = config.slot_count + 2
        self.scratch_slot = config.slot_count
        for attention, shape in self._kv_shapes.items():
            attention.kv_pool = self._allocate((row_count, *shape), self._kv_dtype)
        for mixer in self._mixers:
            mixer.input_pool = self._allocate((row_count, mixer.pool_row_size), self.dtype)
            mixer.input_pool[PAD_SLOT_ID] = 0
        for layer in self.delta_nets:
            shape = (config.state_pool_size, layer.value_head_count, layer.key_dim, layer.value_dim)
            layer.state_pool = self._allocate(shape, torch.float32)
            layer.state_pool[ZERO_STATE_INDEX] = 0
        self.hidden_pool = self._allocate((row_count, self._lm_head.in_features), torch.float32)

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self.device.type != "cpu":
            return torch.empty(shape, dtype=dtype, device=self.device)
        # NumPy asks for huge pages; with torch's small ones, first use costs a tenth of a prefill.
        host_buffer = np.empty(torch.Size(shape).numel() * dtype.itemsize, np.uint8)
        return torch.from_numpy(host_buffer).view(dtype).view(shape)

    def get_prefill_layers(self, layer_count: int) -> list[nn.Module]:
        """Return the first `layer_count` layers, less what `compute_final_hidden_states` runs."""
        if not self._split_layers:
            return self.layers[:layer_count]
        return [*self.layers[: layer_count - 1], self._split_layers[layer_count - 1][0]]

    def run_layers(
        self, layers: Sequence[nn.Module], tokens: Tensor, positions: Tensor, tree: ForwardContext
    ) -> None:
        """Fill `tree.slots` by running `tokens` through `layers`, from `get_prefill_layers`."""
        children = {"layers": nn.ModuleList(layers), self._family.final_norm_name: nn.Identity()}
        decoder = copy_module(self._decoder, **children)
        output = decoder(
            input_ids=tokens[None], position_ids=positions[None], use_cache=False, tree=tree
        )
        self.hidden_pool.index_copy_(0, tree.slots, output.last_hidden_state[0].float())

    def resume_from_exit(
        self, exit_depth: int, exit_slots: Tensor, tree: ForwardContext
    ) -> list[nn.Module]:
        """Copy the first `exit_depth` layers' data from `exit_slots`, and return placeholders."""
        for layer in self.layers[:exit_depth]:
            for module in layer.children():
                pool = getattr(module, "kv_pool", getattr(module, "input_pool", None))
                if pool is not None:
                    pool.index_copy_(0, tree.slots, pool.index_select(0, exit_slots))
                if isinstance(module, TreeGatedDeltaNet) and tree.scan:
                    # The recurrent states that this step caches must cover every layer.
                    tree.scan.scan_chunks(module, len(exit_slots))
        return [SkippedLayer(self._compute_layer_output(exit_slots, exit_depth))] * exit_depth

    @contextmanager
    def capture_layer_outputs(
        self, depths: Sequence[int], token_indices: Tensor
    ) -> Iterator[list[Tensor]]:
        """Yield a list that receives the residuals at `token_indices` after each of `depths`."""
        outputs: list[Tensor] = []
        with ExitStack() as stack:
            for depth in depths:
                stack.enter_context(
                    self.layers[depth - 1].register_forward_hook(
                        lambda _, __, output: outputs.append(output[0, token_indices].float())
                    )
                )
            yield outputs

    def select_longrope_factors(self, is_long: Tensor) -> AbstractContextManager[None]:
        """Return a context in which `run_layers` uses long factors where `is_long`, [tokens]."""
        assert self.longrope_threshold
        return select_longrope_factors(self._decoder, self.longrope_threshold, is_long)

    def compute_final_hidden_states(self, slots: Tensor, layer_count: int) -> Tensor:
        """Return the input of `lm_head` for the tokens in `slots`, after `layer_count` layers."""
        return self.apply_final_norm(self._compute_layer_output(slots, layer_count)[0])

    def apply_final_norm(self, hidden_states: Tensor) -> Tensor:
        output: Tensor = self._decoder.get_submodule(self._family.final_norm_name)(hidden_states)
        return output.float()

    def _compute_layer_output(self, slots: Tensor, layer_count: int) -> Tensor:
        hidden_states = self.hidden_pool[slots][None]
        if self._split_layers:
            run_mlp = self._split_layers[layer_count - 1][1]
            hidden_states = run_mlp(hidden_states, position_embeddings=None)
        return hidden_states

    def compute_logits(self, hidden_states: Tensor, token_ids: Tensor | None = None) -> Tensor:
        """Return float32 logits for `token_ids`, or with None for the whole vocabulary."""
        weight, bias = self._lm_head.weight, self._lm_head.bias
        if token_ids is None and weight.dtype != self.dtype:
            chunks = weight.split(_VOCABULARY_CHUNK_SIZE)
            logits = torch.cat([hidden_states @ chunk.float().T for chunk in chunks], 1)
            logits += 0 if bias is None else bias
        elif token_ids is None:
            logits = nn.functional.linear(hidden_states.to(weight.dtype), weight, bias).float()
        else:
            label_bias = None if bias is None else bias[token_ids].float()
            logits = nn.functional.linear(hidden_states, weight[token_ids].float(), label_bias)
        return self._family.transform_logits(logits, self._top_level_config)


def _keep_residual_in_float32(decoder: nn.Module, dtype: torch.dtype) -> None:
    """Start the residual stream in float32, which type promotion then preserves."""
    if dtype == torch.float32:
        return
    decoder.get_submodule("embed_tokens").register_forward_hook(lambda _, __, x: x.float())
    for module in decoder.modules():
        if isinstance(module, nn.LayerNorm):
            module.float()
        elif not isinstance(module, nn.Linear | nn.Embedding) and any(
            parameter.ndim > 1 for parameter in module.parameters(recurse=False)
        ):
            # Routers and experts multiply by their own matrices, without a linear layer.
            module.register_forward_pre_hook(partial(_cast_first_argument, dtype))


def _cast_first_argument(
    dtype: torch.dtype, module: nn.Module, args: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    return (args[0].to(dtype), *args[1:])
