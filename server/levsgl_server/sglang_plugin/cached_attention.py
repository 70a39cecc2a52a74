"""Attention that skips the queries of cached tokens, for SGLang's `torch_native` backend.

That backend pads a prompt's new queries to its whole length and attends for all of them, so every
branch pays as much attention as its state did.
"""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_QUERY_CHUNK_SIZE = 256
_SUPPORTED_OPTIONS = {"scaling", "enable_gqa", "causal"}


def run_extend_attention(
    original_function: Callable[..., Tensor], backend: object, *args: Any, **options: Any
) -> Tensor:
    """Wrap `_run_sdpa_forward_extend`, replacing it for plain causal attention on a CPU."""
    other_arguments = [
        *args[9:],
        *(value for name, value in options.items() if name not in _SUPPORTED_OPTIONS),
    ]
    is_plain_causal = options.get("causal") and all(
        value is None or value is False for value in other_arguments
    )
    if not (is_plain_causal and args[0].is_cpu):
        return original_function(backend, *args, **options)
    _log_activation()
    (
        query,
        output,
        key_pool,
        value_pool,
        request_to_slots,
        request_indices,
        _,
        prefix_lengths,
        extend_lengths,
    ) = args[:9]
    query_offset = 0
    for request_index, prefix_length, extend_length in zip(
        *(value.tolist() for value in (request_indices, prefix_lengths, extend_lengths)),
        strict=True,
    ):
        slots = request_to_slots[request_index, : prefix_length + extend_length]
        keys, values = (
            pool.index_select(0, slots).to(query.dtype).transpose(0, 1)[None]
            for pool in (key_pool, value_pool)
        )
        for start in range(0, extend_length, _QUERY_CHUNK_SIZE):
            stop = min(extend_length, start + _QUERY_CHUNK_SIZE)
            query_slice, key_count = (
                slice(query_offset + start, query_offset + stop),
                prefix_length + stop,
            )
            mask = torch.ones(stop - start, key_count, dtype=torch.bool)
            output[query_slice] = scaled_dot_product_attention(
                query[query_slice].transpose(0, 1)[None],
                keys[:, :, :key_count],
                values[:, :, :key_count],
                mask.tril_(prefix_length + start),
                scale=options.get("scaling"),
                enable_gqa=True,
            )[0].transpose(0, 1)
        query_offset += extend_length
    result: Tensor = output
    return result


@cache
def _log_activation() -> None:
    logging.getLogger("levsgl.launch").info("levsgl: torch_native attends for new tokens alone")
