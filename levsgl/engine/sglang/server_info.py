"""The settings of an SGLang server that levsgl depends on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import orjson

_DTYPE_ALIASES = {"half": "float16", "float": "float32", "bf16": "bfloat16"}


@dataclass(frozen=True)
class ServerInfo:
    model: str
    tokenizer: str
    served_model_name: str
    numerics: str
    """The settings that change logprobs for the same weights. It holds no address."""
    revision: str | None
    max_prompt_length: int | None
    device: str | None
    is_router: bool
    has_session_cache: bool
    has_hidden_states: bool
    dp_rank_count: int
    max_queued_requests: int | None
    """The limit of each data-parallel rank's waiting queue."""
    preferred_sampling_params: Mapping[str, Any]

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], is_router: bool = False) -> Self:
        """Parse `/server_info`, or the few fields of `/model_info` that a router forwards."""
        model, max_input_length = settings["model_path"], settings.get("max_req_input_len")
        preferred_params = settings.get("preferred_sampling_params") or {}
        if isinstance(preferred_params, str):
            preferred_params = orjson.loads(preferred_params)
        return cls(
            model=model,
            tokenizer=settings.get("tokenizer_path") or model,
            served_model_name=settings.get("served_model_name") or model,
            numerics="SGLang behind a router" if is_router else _format_numerics(settings),
            revision=settings.get("revision"),
            max_prompt_length=max_input_length and max_input_length - 1,
            device=settings.get("device"),
            is_router=is_router,
            has_session_cache=bool(settings.get("enable_session_radix_cache")) and not is_router,
            has_hidden_states=bool(settings.get("return_hidden_states_mode"))
            and not settings.get("enable_return_aux_hidden_states"),
            dp_rank_count=(settings.get("dp_size") or 1) * (settings.get("attn_dp_size") or 1),
            max_queued_requests=settings.get("max_queued_requests"),
            preferred_sampling_params=preferred_params,
        )


def _format_numerics(settings: Mapping[str, Any]) -> str:
    dtype, kv_cache_dtype = (settings.get(key) or "auto" for key in ("dtype", "kv_cache_dtype"))
    return (
        f"SGLang (dtype={_DTYPE_ALIASES.get(dtype, dtype)}, "
        f"quantization={settings.get('quantization') or 'none'}, "
        f"kv_cache_dtype={_DTYPE_ALIASES.get(kv_cache_dtype, kv_cache_dtype)})"
    )
