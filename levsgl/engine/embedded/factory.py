"""Builds the fastest engine that gives a model's own results on its device."""

import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from levsgl.engine.base import CacheScope, Engine, ScoringPrompt
from levsgl.engine.embedded.config import EngineConfig
from levsgl.engine.embedded.engine import TreeEngine
from levsgl.engine.embedded.fork_engine import ForkEngine
from levsgl.engine.embedded.fork_runner import ForkRunner
from levsgl.engine.embedded.forward_batch import ForwardBatch
from levsgl.engine.embedded.model_runner import ModelRunner
from levsgl.engine.embedded.openmp import release_openmp_threads
from levsgl.engine.embedded.parity_check import (
    MIN_PARITY_SLOT_COUNT,
    PARITY_PREFIX_LENGTH,
    ParityCheck,
)
from levsgl.engine.embedded.plain_engine import PlainEngine
from levsgl.engine.embedded.radix_cache import RadixCache
from levsgl.engine.embedded.scoring_request import ScoringRequest
from levsgl.engine.embedded.tree_model import TreeModel
from levsgl.errors import ModelError, get_first_line
from levsgl.models.registry import ModelFamily, find_model_family
from levsgl.models.weights import get_max_model_length

_GIB = 2**30
_MIN_SLOT_COUNT = 64
_MAX_DEFAULT_CACHE_BYTES = 4 * _GIB
# Its keys and values take half as much as in float32.
_MAX_DEFAULT_INT8_CACHE_BYTES = 2 * _GIB
_DEFAULT_RECURRENT_STATE_COUNT = 64
# Relative to the logits' norm. A fork runs the same kernels as the plain forward pass.
_MAX_FORK_FLOAT32_ERROR = 1e-3
# The test suite covers the tree on these. Any other device must pass the parity check at load.
_TESTED_DEVICE_TYPES = {"cpu"}

_log = logging.getLogger("levsgl.engine")


def check_cuda_graph_support(config: PreTrainedConfig, device: torch.device) -> None:
    """Raise `ModelError` unless the text model `config` can use CUDA graphs on `device`."""
    if device.type != "cuda":
        raise ModelError(f"cuda_graphs needs a CUDA device, not {device.type}")
    if not ((family := find_model_family(config)) and family.supports_cuda_graphs):
        raise ModelError(f"cuda_graphs cannot run this {config.model_type} model; leave it unset")


def build_engine(
    load_model: Callable[[], PreTrainedModel],
    exit_depth: int | None,
    cache_gib: float | None,
    cuda_graphs: bool,
) -> Engine:
    """Return an engine that owns the model from `load_model`.

    `exit_depth` is the expected layer count of low effort. With `cuda_graphs`, a failure of the
    parity check is an error.
    """
    model = load_model()
    numerics = f"{model.device.type}, {str(model.dtype).removeprefix('torch.')}"
    engine: Engine | None = None
    if family := find_model_family(model.config.get_text_config()):
        if runner := _build_runner(model, family, exit_depth, cache_gib, cuda_graphs):
            engine = TreeEngine(runner, runner.config, numerics)
        else:
            # The conversion rewrote its layers.
            del model
            model = load_model()
    engine = engine or _build_fork_engine(model, cache_gib, numerics)
    engine = engine or PlainEngine(model, get_max_model_length(model), numerics)
    release_openmp_threads()
    return engine


def _build_runner(
    model: PreTrainedModel,
    family: ModelFamily,
    exit_depth: int | None,
    cache_gib: float | None,
    cuda_graphs: bool,
) -> ModelRunner | None:
    """Convert `model`, and return the fastest runner that passes the parity check, if any."""
    parity_check = None if model.device.type in _TESTED_DEVICE_TYPES else ParityCheck(model)
    tree_model = TreeModel(model, family)
    config = build_config(tree_model, exit_depth, cache_gib)
    pool_config = replace(config, slot_count=max(config.slot_count, MIN_PARITY_SLOT_COUNT))
    tree_model.allocate_pools(pool_config)
    if parity_check is None:
        return ModelRunner(tree_model, config)

    def find_mismatch(runner: ModelRunner) -> str | None:
        cache = RadixCache(MIN_PARITY_SLOT_COUNT)
        return parity_check.find_mismatch(partial(score_prompts, runner, cache))

    if mismatch := find_mismatch(ModelRunner(tree_model, config)):
        if cuda_graphs:
            raise ModelError(f"cannot use cuda_graphs here: {mismatch}")
        _log.warning("levsgl: not using the radix tree on %s: %s", model.device, mismatch)
        return None
    if not cuda_graphs:
        return ModelRunner(tree_model, config)
    try:
        # Imports Triton, which only CUDA builds of torch install.
        from levsgl.engine.embedded.cuda_graph_runner import CudaGraphRunner, build_cuda_capture

        graph_runner = CudaGraphRunner(tree_model, pool_config, build_cuda_capture(model.device))
    except Exception as error:
        raise ModelError(f"cannot use cuda_graphs here: {get_first_line(error)}") from error
    if mismatch := find_mismatch(ModelRunner(tree_model, config, graph_runner)):
        raise ModelError(f"cannot use cuda_graphs here: {mismatch}")
    return ModelRunner(tree_model, config, graph_runner)


def score_prompts(
    runner: ModelRunner, cache: RadixCache, prompts: Sequence[ScoringPrompt]
) -> list[list[float]]:
    """Return the label logprobs of `prompts` from one forward pass at full depth."""
    request = ScoringRequest(prompts, CacheScope(), runner.model.longrope_threshold)
    last_nodes, layer_count = [], len(runner.model.layers)
    for prompt in prompts:
        root = cache.get_root(0, request.is_long_context(prompt))
        last_nodes.append(cache.insert(root, prompt.prefix + prompt.suffix, prompt.length)[0])
    runner.prefill(batch := ForwardBatch(last_nodes), layer_count)
    for node in batch.pending_nodes:
        node.is_prefill_pending = False
    slots = [node.slots.item(-1) for node in last_nodes]
    return [output.logprobs for output in runner.compute_outputs(prompts, slots, layer_count)]


def build_config(model: TreeModel, exit_depth: int | None, cache_gib: float | None) -> EngineConfig:
    default_bytes = 2 * model.max_model_length * model.slot_bytes
    if model.is_int8:
        default_bytes = min(default_bytes, _MAX_DEFAULT_INT8_CACHE_BYTES)
    cache_bytes = _get_cache_bytes(cache_gib, model.device, default_bytes)
    if (slot_count := int(cache_bytes // model.slot_bytes)) < _MIN_SLOT_COUNT:
        raise ModelError(
            f"a cache of {cache_bytes / _GIB:g} GiB holds under {_MIN_SLOT_COUNT} tokens; "
            "raise cache_gib"
        )
    return EngineConfig(
        max_model_length=model.max_model_length,
        slot_count=slot_count,
        layer_count=len(model.layers),
        exit_depth=exit_depth,
        max_batched_tokens=_get_max_batched_tokens(model.device),
        recurrent_chunk_size=32 if model.device.type == "cpu" else 64,
    )


def _build_fork_engine(
    model: PreTrainedModel, cache_gib: float | None, numerics: str
) -> ForkEngine | None:
    """Return an engine that forks the cache of `model`, if that passes the parity check."""
    max_model_length = get_max_model_length(model)
    create_engine = partial(ForkEngine, max_model_length=max_model_length, numerics=numerics)
    try:
        runner, parity_check = ForkRunner(model), ParityCheck(model, _MAX_FORK_FLOAT32_ERROR)
    except Exception as error:
        mismatch: str | None = f"it failed with {get_first_line(error)}"
    else:
        # The prefix's last token takes a step of its own, for which many layers have other code.
        with closing(
            create_engine(
                runner, max_batched_tokens=PARITY_PREFIX_LENGTH - 1, cache_bytes=sys.maxsize
            )
        ) as engine:
            mismatch = parity_check.find_mismatch(
                lambda prompts: engine.score(prompts, CacheScope()).result().logprobs
            )
    if mismatch:
        _log.warning("levsgl: not forking the cache of %s: %s", model.config.model_type, mismatch)
        return None
    # A recurrent model's state has the same size at any length.
    default_bytes = 2 * runner.estimate_state_bytes(max_model_length)
    default_bytes += _DEFAULT_RECURRENT_STATE_COUNT * runner.estimate_state_bytes(0)
    return create_engine(
        runner,
        max_batched_tokens=_get_max_batched_tokens(model.device),
        cache_bytes=int(_get_cache_bytes(cache_gib, model.device, default_bytes)),
    )


def _get_cache_bytes(cache_gib: float | None, device: torch.device, default_bytes: int) -> float:
    """Return the cache's size. Without `cache_gib`, `default_bytes` applies except on CUDA."""
    if cache_gib is not None:
        return cache_gib * _GIB
    if device.type == "cuda":
        # Weights that were merged or converted leave blocks behind, which would count as used.
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0] / 2
    return min(_MAX_DEFAULT_CACHE_BYTES, default_bytes)


def _get_max_batched_tokens(device: torch.device) -> int:
    return 768 if device.type == "cpu" else 4096
