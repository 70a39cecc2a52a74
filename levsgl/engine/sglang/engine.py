"""Label logprobs from SGLang's `/generate`, with each cold prefix computed once."""

import asyncio
import atexit
import secrets
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from levsgl.engine.base import (
    CacheScope,
    Engine,
    GenerationOutput,
    Prompt,
    ReleasePin,
    ScoringOutput,
    ScoringPrompt,
    Tokens,
    argsort_by_prefix,
)
from levsgl.engine.sglang import probes
from levsgl.engine.sglang.client import HIDDEN_STATE_ADVICE, GenerateClient, count_computed_tokens
from levsgl.engine.sglang.prefix_warmup import plan_warm_ups
from levsgl.engine.sglang.routing import RoutingPolicy
from levsgl.engine.sglang.server_info import ServerInfo
from levsgl.engine.sglang.transport import Transport
from levsgl.errors import ModelError, StoppedError
from levsgl.prompt.chat_template import ChatTemplateRenderer
from levsgl.protocol.request import Effort
from levsgl.utils.event_loop import LoopRunner
from levsgl.utils.numeric import log_softmax

# Tokens that a warm-up must save. A GPU recomputes hundreds in the time of one round trip.
_MIN_SAVED_TOKENS_CPU, _MIN_SAVED_TOKENS_GPU = 40, 384


class SglangEngine(Engine):
    def __init__(
        self, transports: Mapping[Effort, Transport], loop: asyncio.AbstractEventLoop | None = None
    ) -> None:
        """All I/O runs on one event loop: `loop`, or a private thread's."""
        self.efforts = ("high", "low", "auto") if "low" in transports else ("high",)
        self.description = self.legacy_numerics = f"SGLang at {transports['high'].name}"
        self.routing_policy = RoutingPolicy()
        self._transports = transports
        self._clients: dict[Effort, GenerateClient] = {}
        self._has_partial_reuse: dict[Effort, bool] = {}
        self._runner = LoopRunner("levsgl-sglang", loop)
        if not loop:
            atexit.register(self.close)

    def fetch_server_info(self) -> ServerInfo:
        """Connect to every server, and return the settings of the one for effort "high"."""
        for transport in self._transports.values():
            self._runner.submit(transport.connect()).result()
        numerics = (transport.server_info.numerics for transport in self._transports.values())
        self.numerics = " and ".join(dict.fromkeys(numerics))
        for transport in self._transports.values():
            if not transport.server_info.has_hidden_states:
                self.hidden_state_error = (
                    f"{transport.name} returns no hidden states; {HIDDEN_STATE_ADVICE}"
                    + (", and connect without a router" if transport.server_info.is_router else "")
                )
        return self._transports["high"].server_info

    def get_low_model(self) -> str | None:
        """Return the model of the server for effort "low", if there is one."""
        transport = self._transports.get("low")
        return transport.server_info.model if transport else None

    def verify_servers(self, chat_template: ChatTemplateRenderer) -> None:
        """Check each server's model and tokenizer against `chat_template`; probe its cache."""
        if (model := self._transports["high"].server_info.model) == self.get_low_model():
            raise ModelError(
                f"low_url requires the truncated export of the model at url; got {model!r} at both"
            )
        for effort, transport in self._transports.items():
            self._runner.submit(probes.check_tokenizer(transport, chat_template)).result()
            client = self._clients[effort] = GenerateClient(
                transport, chat_template.prompt_tokenizer
            )
            reuse_probe = self._runner.submit(probes.can_reuse_partial_prefix(client))
            self._has_partial_reuse[effort] = reuse_probe.result()
        self.max_prompt_length = min(
            transport.server_info.max_prompt_length or chat_template.tokenizer.model_max_length
            for transport in self._transports.values()
        )

    def score(self, rows: Sequence[ScoringPrompt], scope: CacheScope) -> Future[ScoringOutput]:
        order, scope = argsort_by_prefix(rows), _resolve_scope(scope)
        ordered_rows = [rows[index] for index in order]
        prompts = [(row.prefix, row.suffix) for row in ordered_rows]
        is_cpu = self._transports[scope.effort].server_info.device == "cpu"
        warm_up_rounds = plan_warm_ups(
            prompts, _MIN_SAVED_TOKENS_CPU if is_cpu else _MIN_SAVED_TOKENS_GPU
        )
        client = self._clients[scope.effort]
        routing_key = self.routing_policy.compute_key(*prompts[0])
        scores = ScoringOutput([[] for _ in rows], [0] * len(rows))
        pending_rows = dict(enumerate(ordered_rows))

        async def score_rows(indices: list[int]) -> None:
            batch = [pending_rows.pop(index) for index in indices]
            outputs = await client.fetch_logprobs(batch, routing_key, scope.cache_salt)
            for index, row, output in zip(indices, batch, outputs, strict=True):
                logprobs, token_count, hidden_state = output
                if hidden_state is not None:
                    scores.hidden_states[order[index]] = hidden_state
                normalized_logprobs = (
                    logprobs if row.normalize_over_vocabulary else log_softmax(logprobs)
                )
                scores.logprobs[order[index]] = normalized_logprobs
                scores.computed_token_counts[order[index]] += token_count

        async def score_all() -> ScoringOutput:
            for warm_ups in warm_up_rounds:
                indices = [warm_up.first_index for warm_up in warm_ups]
                if self._has_partial_reuse[scope.effort]:
                    # Scoring one branch also caches its prefix, and saves a prompt.
                    await score_rows([index for index in indices if index in pending_rows])
                    continue
                batch = [ScoringPrompt(*warm_up.prompt, ()) for warm_up in warm_ups]
                outputs = await client.fetch_logprobs(batch, routing_key, scope.cache_salt)
                for index, output in zip(indices, outputs, strict=True):
                    scores.computed_token_counts[order[index]] += output.computed_token_count
            await score_rows(list(pending_rows))
            return scores

        return self._runner.submit(score_all())

    def generate(
        self,
        prompts: Sequence[Prompt],
        sampling_params: Sequence[Mapping[str, Any]],
        scope: CacheScope,
    ) -> Future[list[GenerationOutput]]:
        scope = _resolve_scope(scope)

        async def generate_one(prompt: Prompt, parameters: Mapping[str, Any]) -> GenerationOutput:
            routing_key = self.routing_policy.compute_key(*prompt)
            [output] = await self._clients[scope.effort].generate(
                [prompt], {"sampling_params": parameters}, routing_key, scope.cache_salt
            )
            return GenerationOutput(
                output["text"], count_computed_tokens(output), output["meta_info"]
            )

        async def generate_all() -> list[GenerationOutput]:
            return await asyncio.gather(*map(generate_one, prompts, sampling_params))

        return self._runner.submit(generate_all())

    def pin(self, tokens: Tokens, scope: CacheScope) -> Future[ReleasePin]:
        scope = _resolve_scope(scope)
        transport = self._transports[scope.effort]
        has_session_cache = transport.server_info.has_session_cache
        session = {"session_id": secrets.token_hex(16)} if has_session_cache else {}
        routing_key = self.routing_policy.compute_key(tokens)

        def release_pin() -> None:
            if session:
                with suppress(StoppedError):
                    self._runner.submit(transport.close_session(session["session_id"]))

        async def prefill_state() -> ReleasePin:
            try:
                await self._clients[scope.effort].fetch_logprobs(
                    [ScoringPrompt(tokens, (), ())], routing_key, scope.cache_salt, **session
                )
            except BaseException:
                release_pin()
                raise
            return release_pin

        return self._runner.submit(prefill_state())

    def can_partition(self) -> bool:
        return all(
            not self._transports[effort].server_info.is_router
            and self._runner.submit(probes.is_cache_salt_honoured(client)).result()
            for effort, client in self._clients.items()
        )

    def close(self) -> None:
        async def close_transports() -> None:
            for transport in self._transports.values():
                await transport.close()

        self._runner.close(close_transports)
        atexit.unregister(self.close)


def _resolve_scope(scope: CacheScope) -> CacheScope:
    """Return `scope` with the effort of its server. The full model cannot resume from the exit."""
    return scope._replace(effort="high") if scope.effort == "auto" else scope
