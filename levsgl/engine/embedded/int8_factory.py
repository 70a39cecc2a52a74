"""Builds a radix-tree engine in int8, and measures how far that moves the probabilities."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from levsgl.engine.base import ScoringPrompt
from levsgl.engine.embedded.engine import TreeEngine
from levsgl.engine.embedded.factory import build_config, score_prompts
from levsgl.engine.embedded.int8_cache import Int8Accuracy, Int8Cache
from levsgl.engine.embedded.layers.int8_linear import Int8Linear
from levsgl.engine.embedded.model_runner import ModelRunner
from levsgl.engine.embedded.openmp import release_openmp_threads
from levsgl.engine.embedded.radix_cache import RadixCache
from levsgl.engine.embedded.tree_model import TreeModel
from levsgl.errors import ModelError
from levsgl.models.device import MIN_CPU_LOW_PRECISION_HIDDEN_SIZE, has_onednn_operators
from levsgl.models.registry import find_model_family
from levsgl.utils.hashing import hash_json
from levsgl.utils.memory import MAX_RETAINED_BLOCK_BYTES, retain_freed_memory

# Part of the cache key and of the numerics. Increase it when the quantized weights change.
_RECIPE_VERSION = 1
_MAX_MEAN_DRIFT, _MAX_BATCH_VARIATION = 0.02, 0.03
_ISOLATED_PROMPT_COUNT = 4
_MAX_BATCHED_TOKENS = 1024

_log = logging.getLogger("levsgl.engine")


def should_try_int8(dtype: str | None, config: PreTrainedConfig, device: torch.device) -> bool:
    """Whether `dtype` is int8, or is None where int8 is faster. Raise if it cannot be used."""
    unsupported_reason = None
    if device.type != "cpu":
        unsupported_reason = f"needs the device 'cpu', not {device.type!r}"
    elif not has_onednn_operators():
        unsupported_reason = "needs an x86 CPU and a build of torch with oneDNN"
    elif not find_model_family(config):
        unsupported_reason = (
            f"needs a model that runs on the radix tree, and this {config.model_type} does not"
        )
    if dtype == "int8" and unsupported_reason:
        raise ModelError(f"dtype 'int8' {unsupported_reason}")
    return dtype == "int8" or (
        not (dtype or unsupported_reason)
        and config.hidden_size >= MIN_CPU_LOW_PRECISION_HIDDEN_SIZE
    )


def build_int8_engine(
    load_model: Callable[[], PreTrainedModel],
    weights_key: str,
    sample_prompts: Sequence[ScoringPrompt],
    exit_depth: int | None,
    cache_gib: float | None,
    *,
    is_required: bool,
) -> TreeEngine | None:
    """Return an int8 engine, or None if it is inaccurate for this model and not `is_required`.

    `load_model` returns a model of a registered family, which `weights_key` identifies. It is
    quantized for `sample_prompts`, and checked on them.
    """
    cache = Int8Cache(hash_json([_RECIPE_VERSION, weights_key, sample_prompts]))
    accuracy = cache.read_accuracy()
    if accuracy and not is_required and not _is_acceptable(accuracy):
        return None
    model = load_model()
    family = find_model_family(model.config.get_text_config())
    assert family
    tree_model = TreeModel(model, family, is_int8=True)
    linears = {name: x for name, x in model.named_modules() if isinstance(x, Int8Linear)}
    # oneDNN reorders the weights in each step, so steps are as large as the retained memory allows.
    token_bytes = max(linear.output_size for linear in linears.values()) * torch.float32.itemsize
    config = replace(
        build_config(tree_model, exit_depth, cache_gib),
        max_batched_tokens=min(_MAX_BATCHED_TOKENS, MAX_RETAINED_BLOCK_BYTES // token_bytes - 1),
    )
    sample_slot_count = sum(prompt.length for prompt in sample_prompts)
    tree_model.allocate_pools(replace(config, slot_count=max(config.slot_count, sample_slot_count)))

    def score_cold(prompts: Sequence[ScoringPrompt]) -> list[list[float]]:
        runner = ModelRunner(tree_model, config)
        return score_prompts(runner, RadixCache(sample_slot_count), prompts)

    cache.mark_used_and_evict()
    for name, linear in linears.items():
        # Without `accuracy`, the check needs a pass that is wholly in float32.
        if accuracy and (weight := cache.read_weight(name)):
            linear.set_weight(weight)
        linear.on_quantized = partial(cache.write_weight, name)
    if not all(linear.is_quantized for linear in linears.values()):
        _log.warning("levsgl: converting the model to int8; later starts reuse the result")
        float_logprobs = score_cold(sample_prompts)
        for linear in linears.values():
            if not linear.is_quantized:  # An expert that no sample token was routed to.
                linear.quantize(None)
        if not accuracy:
            cache.write_accuracy(
                accuracy := _measure_accuracy(score_cold, sample_prompts, float_logprobs)
            )
    release_openmp_threads()
    assert accuracy
    if not _is_acceptable(accuracy):
        _log.warning(
            "levsgl: %s: it moves this model's probabilities by %.3f on average (limit %g), and by "
            "up to %.3f between batches (limit %g)",
            "int8 is inaccurate" if is_required else "not using int8",
            accuracy.mean_drift,
            _MAX_MEAN_DRIFT,
            accuracy.max_batch_variation,
            _MAX_BATCH_VARIATION,
        )
        if not is_required:
            cache.delete_weights()
            return None
    # Page faults on temporary tensors otherwise take a tenth of a step.
    retain_freed_memory()
    return TreeEngine(
        ModelRunner(tree_model, config), config, f"cpu, int8, recipe {_RECIPE_VERSION}"
    )


def _is_acceptable(accuracy: Int8Accuracy) -> bool:
    return (
        accuracy.mean_drift <= _MAX_MEAN_DRIFT
        and accuracy.max_batch_variation <= _MAX_BATCH_VARIATION
    )


def _measure_accuracy(
    score_cold: Callable[[Sequence[ScoringPrompt]], list[list[float]]],
    prompts: Sequence[ScoringPrompt],
    float_logprobs: Sequence[Sequence[float]],
) -> Int8Accuracy:
    logprobs = score_cold(prompts)
    isolated_logprobs = [score_cold([prompt])[0] for prompt in prompts[:_ISOLATED_PROMPT_COUNT]]
    return Int8Accuracy(
        mean_drift=fmean(map(_compute_drift, logprobs, float_logprobs)),
        max_batch_variation=max(map(_compute_drift, logprobs, isolated_logprobs)),
    )


def _compute_drift(first_logprobs: Sequence[float], second_logprobs: Sequence[float]) -> float:
    differences = torch.tensor([first_logprobs, second_logprobs]).exp().diff(dim=0)
    return differences.abs().nan_to_num(1.0).max().item()
