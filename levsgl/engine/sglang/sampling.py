"""Sampling parameters under which SGLang returns the model's own logprobs.

SGLang fills whatever a request omits from `--preferred-sampling-params`, and takes logprobs after
its sampler has applied temperature, penalties, biases and grammars.
"""

from typing import Any

from levsgl.engine.sglang.server_info import ServerInfo
from levsgl.errors import EngineError

_NEUTRAL_PARAMS = {
    "max_new_tokens": 0,
    "min_new_tokens": 0,
    "n": 1,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
}
# Only null resets these, and a router omits null fields from what it forwards.
_NULLABLE_PARAMS = ("logit_bias", "json_schema", "regex", "ebnf", "structural_tag", "custom_params")


def build_scoring_params(server_info: ServerInfo) -> dict[str, Any]:
    """Return `sampling_params` that generate nothing and override every preferred parameter."""
    preferred_params = server_info.preferred_sampling_params
    if server_info.is_router and (
        names := [name for name in _NULLABLE_PARAMS if preferred_params.get(name)]
    ):
        raise EngineError(
            f"the worker's --preferred-sampling-params sets {', '.join(names)}, which would change "
            "the probabilities and cannot be reset through a router; restart the worker without it"
        )
    # Null means the default. A server rejects unknown names, so only those it reported are sent.
    return dict.fromkeys(preferred_params) | _NEUTRAL_PARAMS
