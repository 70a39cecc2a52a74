"""Replays forward passes from CUDA graphs, which saves launching each kernel from Python.

A batch is padded to one of a few token counts. Its tokens, its tree and its recurrent chunks are
data in fixed buffers, so those few graphs serve all traffic, and all are captured at load.
"""

import gc
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from levsgl.engine.embedded.chunk_scan_metadata import ChunkScanMetadata
from levsgl.engine.embedded.config import EngineConfig
from levsgl.engine.embedded.forward_batch import ForwardBatch
from levsgl.engine.embedded.layers.context import ForwardContext
from levsgl.engine.embedded.layers.triton_attention import TILE_SIZE, TritonAttention
from levsgl.engine.embedded.layers.triton_common import copy_to_buffer
from levsgl.engine.embedded.layers.triton_gated_delta_net import TritonScan
from levsgl.engine.embedded.radix_cache import PAD_SLOT_ID, IndexArray
from levsgl.engine.embedded.tree_model import TreeModel

type ReplayFunction = Callable[[], None]
type CaptureFunction = Callable[[Callable[[], None]], ReplayFunction]
"""Takes a function, and returns one that repeats its kernels."""

# Padding is then under an eighth of a batch of 1,024 tokens or more.
_GRAPHS_PER_DOUBLING = 8
# Each kind of layer of each loaded model is one compilation, and torch's own limit is 8.
_RECOMPILE_LIMIT = 256
_CAPTURE_LOCK = threading.Lock()


class CudaGraphRunner:
    @torch.inference_mode()
    def __init__(
        self,
        model: TreeModel,
        config: EngineConfig,
        capture: CaptureFunction,
        *,
        compile_layers: bool = True,
    ) -> None:
        self._token_counts = get_graph_token_counts(config.max_batched_tokens)
        max_tokens, device = self._token_counts[-1], model.device
        self._padding = np.array([[0], [0], [model.scratch_slot]])
        self._inputs = torch.from_numpy(self._padding.repeat(max_tokens, 1)).to(device)
        self._attention = TritonAttention.allocate(max_tokens, config.slot_count, device)
        self._scan = TritonScan.allocate(model.delta_nets[0], config) if model.delta_nets else None
        self._convolution_slots = None
        if model.short_convolutions:
            shape = (max_tokens, model.short_convolutions[0].kernel_size)
            self._convolution_slots = torch.full(shape, PAD_SLOT_ID, device=device)
        layers_by_count = {
            count: [
                _CompiledLayer(x) if compile_layers else x for x in model.get_prefill_layers(count)
            ]
            for count in filter(None, (config.layer_count, config.exit_depth))
        }
        self.graphs: dict[tuple[int, int], ReplayFunction] = {}
        """By layer count and token count."""
        # Largest first, so that the others fit in the memory that it leaves in the shared pool.
        for token_count in reversed(self._token_counts):
            tokens, positions, slots = self._inputs[:, :token_count]
            context = ForwardContext(
                slots,
                self._attention,
                self._scan,
                None if self._convolution_slots is None else self._convolution_slots[:token_count],
            )
            for layer_count, layers in layers_by_count.items():
                run = partial(model.run_layers, layers, tokens, positions, context)
                with torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT):
                    self.graphs[layer_count, token_count] = capture(run)

    def can_replay(self, scan: ChunkScanMetadata | None, layer_count: int) -> bool:
        return (layer_count, self._token_counts[0]) in self.graphs and (
            self._scan is None or scan is None or self._scan.can_load(scan)
        )

    def replay(
        self,
        batch: ForwardBatch,
        scan: ChunkScanMetadata | None,
        convolution_slots: IndexArray | None,
        layer_count: int,
    ) -> None:
        """Queue the forward pass of `batch` on the current stream, without waiting for it."""
        token_count = self._token_counts[bisect_left(self._token_counts, batch.token_count)]
        inputs = self._padding.repeat(self._inputs.shape[1], 1)
        inputs[:, : batch.token_count] = batch.tokens, batch.positions, batch.slots
        copy_to_buffer(self._inputs, inputs)
        self._attention.load_batch(batch, token_count)
        if self._scan and scan:
            self._scan.load_batch(scan)
        if self._convolution_slots is not None and convolution_slots is not None:
            copy_to_buffer(self._convolution_slots, convolution_slots)
        self.graphs[layer_count, token_count]()


class _CompiledLayer(nn.Module):
    """A decoder layer, compiled once for every token count and for all layers of its kind."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self._run_layer = partial(torch.compile(_call_layer, fullgraph=True), layer)

    def forward(self, hidden_states: Tensor, *, tree: ForwardContext, **kwargs: object) -> object:
        for tensor in tree_leaves((hidden_states, kwargs)):
            if isinstance(tensor, Tensor):
                torch._dynamo.maybe_mark_dynamic(tensor, 1)
        for tensor in (tree.slots, tree.convolution_slots):
            if tensor is not None:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return self._run_layer(hidden_states, tree=tree, **kwargs)


def _call_layer(layer: nn.Module, hidden_states: Tensor, **kwargs: object) -> object:
    return layer.forward(hidden_states, **kwargs)


def get_graph_token_counts(max_batched_tokens: int) -> list[int]:
    """Return the token counts that have a graph, ascending. There are 32 up to 4,096."""
    token_counts = [TILE_SIZE]
    while token_counts[-1] < max_batched_tokens:
        power_of_two = 1 << (token_counts[-1].bit_length() - 1)
        token_counts.append(token_counts[-1] + max(TILE_SIZE, power_of_two // _GRAPHS_PER_DOUBLING))
    return token_counts


def build_cuda_capture(device: torch.device) -> CaptureFunction:
    """The graphs share one memory pool: they run one at a time, and leave no result in it."""
    # Its own stream, so that cuBLAS allocates that stream's workspace in the graphs' pool.
    capture_stream, memory_pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def capture_cuda_graph(run: Callable[[], None]) -> ReplayFunction:
        graph = torch.cuda.CUDAGraph()
        with _CAPTURE_LOCK, torch.cuda.device(device):
            # Compiling and autotuning cannot happen during a capture.
            run()
            torch.cuda.synchronize()
            # Not `torch.cuda.graph`, which empties the allocator's cache at each capture.
            with _disable_garbage_collector(), torch.cuda.stream(capture_stream):
                graph.capture_begin(memory_pool, capture_error_mode="thread_local")
                try:
                    run()
                except BaseException:
                    # Ending an invalid capture raises too, which would hide the cause.
                    with suppress(RuntimeError):
                        graph.capture_end()
                    raise
                graph.capture_end()
            # The first launch uploads the graph, which would delay a request.
            graph.replay()
            torch.cuda.synchronize()
        return graph.replay

    return capture_cuda_graph


@contextmanager
def _disable_garbage_collector() -> Iterator[None]:
    """Collecting another model's graph during a capture would invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
