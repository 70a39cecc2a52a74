"""Batched `/generate` calls to one server, within its limits, and the checks on each reply."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from levsgl.engine.base import Prompt, ScoringPrompt
from levsgl.engine.sglang.queue_limiter import QueueLimiter
from levsgl.engine.sglang.sampling import build_scoring_params
from levsgl.engine.sglang.transport import QueueFullError, Transport
from levsgl.errors import EngineError, EngineUnavailableError
from levsgl.prompt.tokenizer import PromptTokenizer
from levsgl.protocol.layer_output import HiddenState

HIDDEN_STATE_ADVICE = "start sglang.launch_server with --return-hidden-states-mode last"
_MAX_PROMPTS_PER_CALL = 256
_MAX_TOKENS_PER_CALL = 1_000_000


class RowOutput(NamedTuple):
    logprobs: list[float]
    """The logprobs of the row's `label_token_ids`, normalized over the vocabulary."""
    computed_token_count: int
    hidden_state: HiddenState | None


class GenerateClient:
    def __init__(self, transport: Transport, prompt_tokenizer: PromptTokenizer) -> None:
        self._transport = transport
        self._limiters: defaultdict[int, QueueLimiter] = defaultdict(QueueLimiter)
        # Every reply includes this token's text, which reveals a changed tokenizer.
        self.sentinel_token_id = max(prompt_tokenizer.encode(" probability calibration thresholds"))
        self._sentinel_text = prompt_tokenizer.decode([self.sentinel_token_id]).strip()

    async def fetch_logprobs(
        self,
        rows: Sequence[ScoringPrompt],
        routing_key: int,
        cache_salt: str = "",
        **extra_fields: str,
    ) -> list[RowOutput]:
        """Return the output of each of `rows`, sent in batches that fit the server's queue."""
        max_row_length = max((row.length for row in rows), default=1)
        batch_size = min(
            self._transport.server_info.max_queued_requests or _MAX_PROMPTS_PER_CALL,
            _MAX_PROMPTS_PER_CALL,
            max(1, _MAX_TOKENS_PER_CALL // max_row_length),
        )
        results: list[RowOutput] = []
        while batch := rows[len(results) : len(results) + batch_size]:
            prompts = [(row.prefix, row.suffix) for row in batch]
            fields = self._build_scoring_fields(batch) | extra_fields
            try:
                outputs = await self.generate(prompts, fields, routing_key, cache_salt)
            except QueueFullError:
                # Other clients share the queue, and a router does not report its limit.
                if len(batch) == 1:
                    raise
                batch_size = len(batch) // 2
                continue
            results += map(self._parse_output, outputs, batch)
        return results

    async def generate(
        self, prompts: Sequence[Prompt], fields: dict[str, Any], routing_key: int, cache_salt: str
    ) -> list[dict[str, Any]]:
        """Send one `/generate` call with `prompts` and `fields`, and return its checked outputs."""
        server_info = self._transport.server_info
        dp_rank = routing_key % server_info.dp_rank_count
        if server_info.dp_rank_count > 1:
            # Each rank has its own cache, and SGLang would distribute the prompts round-robin.
            fields = fields | {"routed_dp_rank": dp_rank}
        if cache_salt:
            fields = fields | {"cache_salt": cache_salt}
        limiter = self._limiters[dp_rank]
        async with limiter.reserve_slots(len(prompts), server_info.max_queued_requests):
            outputs = await self._transport.generate(prompts, fields, routing_key)
        _check_outputs(prompts, outputs)
        return outputs

    def _build_scoring_fields(self, rows: Sequence[ScoringPrompt]) -> dict[str, Any]:
        server_info = self._transport.server_info
        label_lists = [list({self.sentinel_token_id, *row.label_token_ids}) for row in rows]
        fields = {
            "sampling_params": build_scoring_params(server_info),
            "return_logprob": True,
            "return_text_in_logprobs": True,
            # A router accepts only one flat list, which makes SGLang score it for every row.
            "token_ids_logprob": (
                list(set().union(*label_lists)) if server_info.is_router else label_lists
            ),
        }
        has_hidden_states = any(row.return_hidden_state for row in rows)
        return fields | ({"return_hidden_states": "last"} if has_hidden_states else {})

    def _parse_output(self, output: dict[str, Any], row: ScoringPrompt) -> RowOutput:
        [entries] = output["meta_info"]["output_token_ids_logprobs"]
        entries_by_token = {entry[1]: entry for entry in entries}
        if (entries_by_token[self.sentinel_token_id][2] or "").strip() != self._sentinel_text:
            raise EngineError("the SGLang server's tokenizer has changed; connect again")
        logprobs = [entries_by_token[token_id][0] for token_id in row.label_token_ids]
        if not all(logprob is not None and math.isfinite(logprob) for logprob in logprobs):
            raise EngineError("SGLang returned a non-finite logprob; check the server's dtype")
        hidden_state = None
        if row.return_hidden_state:
            hidden_state = np.array(output["meta_info"].get("hidden_states"), np.float16)
            if hidden_state.ndim != 1 or not np.isfinite(hidden_state).all():
                raise EngineError(f"SGLang returned no finite hidden state; {HIDDEN_STATE_ADVICE}")
        return RowOutput(logprobs, count_computed_tokens(output), hidden_state)


def count_computed_tokens(output: dict[str, Any]) -> int:
    return int(output["meta_info"]["prompt_tokens"] - output["meta_info"].get("cached_tokens", 0))


def _check_outputs(prompts: Sequence[Prompt], outputs: Sequence[dict[str, Any]]) -> None:
    if len(outputs) != len(prompts):
        raise EngineError(f"SGLang answered {len(outputs)} of {len(prompts)} prompts")
    for (prefix, suffix), output in zip(prompts, outputs, strict=True):
        meta_info, prompt_length = output["meta_info"], len(prefix) + len(suffix)
        if (reason := meta_info.get("finish_reason") or {}).get("type") == "abort":
            raise EngineUnavailableError(f"SGLang aborted the request: {reason.get('message')}")
        if meta_info["prompt_tokens"] != prompt_length:
            raise EngineError(
                f"SGLang truncated a prompt of {prompt_length:,} tokens "
                f"to {meta_info['prompt_tokens']:,}"
            )
