"""Runs forward batches on a model, and reads label logprobs from its cached hidden states."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from levsgl.engine.base import CacheScope, ScoringPrompt
from levsgl.engine.embedded.chunk_scan_metadata import ChunkScanMetadata, build_chunk_scan_metadata
from levsgl.engine.embedded.config import EngineConfig
from levsgl.engine.embedded.forward_batch import (
    ForwardBatch,
    build_convolution_slots,
    build_long_context_mask,
)
from levsgl.engine.embedded.layers.attention import TorchAttention
from levsgl.engine.embedded.layers.context import ForwardContext
from levsgl.engine.embedded.layers.gated_delta_net import TorchScan
from levsgl.engine.embedded.layers.path_attention import PathAttention
from levsgl.engine.embedded.radix_cache import IndexArray, RadixTreeNode
from levsgl.engine.embedded.recurrent_state_cache import RecurrentStateCache
from levsgl.engine.embedded.tree_model import TreeModel
from levsgl.errors import EngineError
from levsgl.protocol.layer_output import LayerOutput
from levsgl.utils.numeric import log_softmax

if TYPE_CHECKING:
    from levsgl.engine.embedded.cuda_graph_runner import CudaGraphRunner

_DEFAULT_SCOPE = CacheScope()


class ModelRunner:
    def __init__(
        self, model: TreeModel, config: EngineConfig, graph_runner: "CudaGraphRunner | None" = None
    ) -> None:
        self.model, self.config, self.graph_runner = model, config, graph_runner
        self.state_cache = RecurrentStateCache(config)
        # Replaying every layer from a graph is faster than launching half of them from Python.
        self.can_resume = model.can_resume and not graph_runner

    @torch.inference_mode()
    def prefill(
        self,
        batch: ForwardBatch,
        layer_count: int,
        scope: CacheScope = _DEFAULT_SCOPE,
        exit_slots: IndexArray | None = None,
    ) -> None:
        """Fill the slots of `batch`, running the first `layer_count` decoder layers.

        `exit_slots` hold the same tokens up to `scope.exit_depth`, whose layers are then skipped.
        """
        scan, convolution_slots = None, None
        if layers := self.model.delta_nets:
            kernel_size = layers[0].kernel_size
            scan = build_chunk_scan_metadata(batch, self.state_cache, self.config, kernel_size)
        if convolutions := self.model.short_convolutions:
            kernel_size = convolutions[0].kernel_size
            convolution_slots = build_convolution_slots(batch.pending_nodes, kernel_size)
        graph_runner = None if scope.captured_depths else self.graph_runner
        if graph_runner and graph_runner.can_replay(scan, layer_count):
            graph_runner.replay(batch, scan, convolution_slots, layer_count)
        else:
            self._run_eagerly(batch, scan, convolution_slots, layer_count, scope, exit_slots)
        if scan:
            self.state_cache.commit_states(scan.resumed_nodes, scan.new_states)

    def _run_eagerly(
        self,
        batch: ForwardBatch,
        scan: ChunkScanMetadata | None,
        convolution_slots: IndexArray | None,
        layer_count: int,
        scope: CacheScope,
        exit_slots: IndexArray | None,
    ) -> None:
        model, to_device = self.model, self._copy_to_device
        context = ForwardContext(
            to_device(batch.slots),
            PathAttention(batch)
            if model.is_int8
            else TorchAttention(batch, model.dtype, model.device),
            TorchScan(scan, model.device) if scan else None,
            None if convolution_slots is None else to_device(convolution_slots),
        )
        layers = model.get_prefill_layers(layer_count)
        if exit_slots is not None and scope.exit_depth:
            layers[: scope.exit_depth] = model.resume_from_exit(
                scope.exit_depth, to_device(exit_slots), context
            )
        with ExitStack() as stack:
            if scope.captured_depths:
                last_indices = np.cumsum([len(node.tokens) for node in batch.pending_nodes]) - 1
                captured_states = stack.enter_context(
                    model.capture_layer_outputs(scope.captured_depths, to_device(last_indices))
                )
            if model.longrope_threshold:
                is_long = to_device(build_long_context_mask(batch.pending_nodes))
                stack.enter_context(model.select_longrope_factors(is_long.bool()))
            model.run_layers(layers, to_device(batch.tokens), to_device(batch.positions), context)
        if scope.captured_depths:
            node_states = torch.stack(captured_states, 1)
            for node, states in zip(batch.pending_nodes, node_states, strict=True):
                node.captured_states = states.clone()  # A view would outlive the other nodes.

    @torch.inference_mode()
    def compute_captured_outputs(
        self, prompt: ScoringPrompt, node: RadixTreeNode
    ) -> list[LayerOutput]:
        """Return the output of `prompt`, which ends with `node`, at each captured depth."""
        if node.captured_states is None:
            raise EngineError("cannot read earlier layers of a prompt that another one continues")
        hidden_states = self.model.apply_final_norm(node.captured_states)
        return self._compute_group_outputs([prompt] * len(hidden_states), hidden_states)

    @torch.inference_mode()
    def compute_outputs(
        self, prompts: Sequence[ScoringPrompt], slots: Sequence[int], layer_count: int
    ) -> list[LayerOutput]:
        """Return the output of each of `prompts`, whose last tokens are in `slots`."""
        outputs, group_size = [], self.config.max_readout_batch_size
        for start in range(0, len(prompts), group_size):
            group = slice(start, start + group_size)
            group_slots = self._copy_to_device(slots[group])
            hidden_states = self.model.compute_final_hidden_states(group_slots, layer_count)
            outputs += self._compute_group_outputs(prompts[group], hidden_states)
        return outputs

    def _compute_group_outputs(
        self, prompts: Sequence[ScoringPrompt], hidden_states: Tensor
    ) -> list[LayerOutput]:
        logprobs = self._compute_group_logprobs(prompts, hidden_states)
        if not any(prompt.return_hidden_state for prompt in prompts):
            return [LayerOutput(row) for row in logprobs]
        vectors = hidden_states.half().cpu().numpy()
        return [
            LayerOutput(row, vector.copy() if prompt.return_hidden_state else None)
            for prompt, row, vector in zip(prompts, logprobs, vectors, strict=True)
        ]

    def _compute_group_logprobs(
        self, prompts: Sequence[ScoringPrompt], hidden_states: Tensor
    ) -> list[list[float]]:
        token_ids = list({token_id for prompt in prompts for token_id in prompt.label_token_ids})
        columns = {token_id: column for column, token_id in enumerate(token_ids)}
        logits = self.model.compute_logits(hidden_states, self._copy_to_device(token_ids))
        log_normalizers = {}
        if indices := [i for i, prompt in enumerate(prompts) if prompt.normalize_over_vocabulary]:
            log_sums = self.model.compute_logits(hidden_states[indices]).logsumexp(-1)
            log_normalizers = dict(zip(indices, log_sums.tolist(), strict=True))
        logprobs = []
        for index, (prompt, row) in enumerate(zip(prompts, logits.tolist(), strict=True)):
            label_logits = [row[columns[token_id]] for token_id in prompt.label_token_ids]
            if prompt.normalize_over_vocabulary:
                logprobs.append([logit - log_normalizers[index] for logit in label_logits])
            else:
                logprobs.append(log_softmax(label_logits))
        return logprobs

    def _copy_to_device(self, indices: IndexArray | Sequence[int]) -> Tensor:
        # CUDA stages the copy before returning, so the readout is queued while a graph still runs.
        device = self.model.device
        return torch.as_tensor(indices).to(device, non_blocking=device.type == "cuda")
