"""levsgl as an SGLang frontend backend, which scores a batch of selects in one engine call."""

import os
import re
import secrets
import time
from collections.abc import Sequence
from itertools import chain
from typing import Any

from sglang.lang.backend.base_backend import BaseBackend
from sglang.lang.chat_template import ChatTemplate
from sglang.lang.choices import ChoicesDecision, ChoicesSamplingMethod
from sglang.lang.interpreter import StreamExecutor
from sglang.lang.ir import SglSamplingParams

from levsgl.calibration.calibrator import Calibrator
from levsgl.engine.base import CacheScope, Engine, ScoringOutput, ScoringPrompt
from levsgl.errors import UnsupportedError
from levsgl.program.cancellation import CancellationToken
from levsgl.program.encoder import ConversationSnapshot, PromptEncoder
from levsgl.program.selects import QuestionChoicesMethod, SelectOperation
from levsgl.prompt.builder import PromptBuilder
from levsgl.protocol.layer_output import FINAL_LAYER, LayerOutput, LayerOutputs
from levsgl.protocol.response import Usage
from levsgl.protocol.token_decoder import TokenDecoder
from levsgl.protocol.trace import Branch, Trace, WaveTrace
from levsgl.utils.process import check_owner_process

# The stock interpreter joins roles and text into one string. Role markers with a random suffix
# can be parsed back without interpreting any of the caller's text.
_MARKER_SUFFIX = secrets.token_hex(8)
RESTART_MARKER = f"<restart:{_MARKER_SUFFIX}>"
"""Text that discards the conversation before it."""
_MARKER_PATTERN = re.compile(f"<(system|user|assistant|end):{_MARKER_SUFFIX}>")
_MARKER_TEMPLATE = ChatTemplate(
    name="levsgl",
    default_system_prompt=None,
    role_prefix_and_suffix={
        role: (f"<{role}:{_MARKER_SUFFIX}>", f"<end:{_MARKER_SUFFIX}>")
        for role in ("system", "user", "assistant")
    },
)


class Backend(BaseBackend):  # type: ignore[misc]
    """Serves one program run, and accumulates its token counts and engine time."""

    def __init__(
        self,
        engine: Engine,
        prompt_builder: PromptBuilder,
        calibrator: Calibrator,
        scope: CacheScope,
        cancellation: CancellationToken,
        recorded_layers: Sequence[int] | None = None,
    ) -> None:
        self.support_concate_and_append = False
        self.chat_template = _MARKER_TEMPLATE
        self.engine = engine
        self.prompt_builder = prompt_builder
        self.calibrator = calibrator
        self.scope = scope
        self.cancellation = cancellation
        self.recorded_layers = recorded_layers
        self.has_label_mass = False
        """Whether logprobs are normalized over the vocabulary, and not over the labels."""
        self.trace = Trace(decode=create_token_decoder(prompt_builder))
        self.engine_seconds = 0.0
        self._owner_pid = os.getpid()
        self._input_token_count = 0
        self._computed_token_count = 0

    @property
    def usage(self) -> Usage:
        return Usage(
            input_tokens=self._input_token_count,
            output_tokens=0,
            x_computed_tokens=self._computed_token_count,
        )

    def select_batch(self, selects: Sequence[SelectOperation]) -> list[ChoicesDecision]:
        """Score all `selects` in one engine call per layer, and return the decision of each."""
        check_owner_process(self._owner_pid)
        self.cancellation.raise_if_cancelled()
        encoder = PromptEncoder(self.prompt_builder, self.engine.max_prompt_length)
        contexts = list(encoder.encode(select.snapshot for select in selects))
        prompt_groups = [
            select.build_prompts(*context, encoder)
            for select, context in zip(selects, contexts, strict=True)
        ]
        layers = [
            select.layer
            for select, prompts in zip(selects, prompt_groups, strict=True)
            for _ in prompts
        ]
        start_time = time.perf_counter()
        outputs, token_counts = self._score_prompts(list(chain(*prompt_groups)), layers)
        branches: list[Branch] = []
        self._record_batch(branches, encoder, sum(token_counts), start_time)
        decisions, stop = [], 0
        for select, prompts in zip(selects, prompt_groups, strict=True):
            start, stop = stop, stop + len(prompts)
            decision, branch = select.make_decision(
                prompts, outputs[start:stop], sum(token_counts[start:stop])
            )
            decisions.append(decision)
            branches.append(branch)
        return decisions

    def _score_prompts(
        self, prompts: Sequence[ScoringPrompt], layers: Sequence[int]
    ) -> tuple[list[LayerOutputs], list[int]]:
        """Return each prompt's outputs at its entry of `layers`, and its computed token count."""
        outputs: list[LayerOutputs] = [{}] * len(prompts)
        token_counts = [0] * len(prompts)
        for layer in sorted(set(layers), reverse=True):
            indices = [index for index, x in enumerate(layers) if x == layer]
            output = self._score_layer([prompts[index] for index in indices], layer)
            for row, index in enumerate(indices):
                layer_output = LayerOutput(output.logprobs[row], output.hidden_states.get(row))
                outputs[index] = {layer: layer_output, **output.captured_outputs.get(row, {})}
                token_counts[index] = output.computed_token_counts[row]
        return outputs, token_counts

    def _score_layer(self, prompts: Sequence[ScoringPrompt], layer: int) -> ScoringOutput:
        scope, wait_for_result = self._get_scope(layer), self.cancellation.wait_for_result
        if self.has_label_mass:
            prompts = [prompt._replace(normalize_over_vocabulary=True) for prompt in prompts]
        if scope.effort == "auto" and self.engine.can_resume:
            # A batch resumes from the exit only if all of its tokens have reached it.
            unread_prompts = [ScoringPrompt(p.prefix, p.suffix, ()) for p in prompts]
            wait_for_result(self.engine.score(unread_prompts, scope._replace(effort="low")))
        return wait_for_result(self.engine.score(prompts, scope))

    def _get_scope(self, layer: int) -> CacheScope:
        if layer != FINAL_LAYER:
            return CacheScope(self.scope.cache_salt, "low", layer)
        if self.calibrator.requires_fit:
            raise UnsupportedError(
                "sgl.select and sgl.gen at effort 'low' need a trained exit; use 'high' or 'auto'"
            )
        return self.scope

    def generate_batch(
        self, requests: Sequence[tuple[ConversationSnapshot, SglSamplingParams]]
    ) -> list[tuple[str, dict[str, Any]]]:
        """Return the generated text and SGLang's meta info for each of `requests`."""
        check_owner_process(self._owner_pid)
        self.cancellation.raise_if_cancelled()
        encoder = PromptEncoder(self.prompt_builder, self.engine.max_prompt_length)
        prompts = list(encoder.encode(snapshot for snapshot, _ in requests))
        sampling_params = [parameters.to_srt_kwargs() for _, parameters in requests]
        start_time = time.perf_counter()
        outputs = self.cancellation.wait_for_result(
            self.engine.generate(prompts, sampling_params, self._get_scope(FINAL_LAYER))
        )
        branches = [
            Branch("gen", *prompt, [], [], output.computed_token_count, [], [], [])
            for prompt, output in zip(prompts, outputs, strict=True)
        ]
        computed_token_count = sum(output.computed_token_count for output in outputs)
        self._record_batch(branches, encoder, computed_token_count, start_time)
        return [(output.text, output.meta_info) for output in outputs]

    def select(
        self,
        s: StreamExecutor,
        choices: list[str],
        temperature: float,
        choices_method: QuestionChoicesMethod | ChoicesSamplingMethod,
    ) -> ChoicesDecision:
        """Run one select. Only the stock interpreter calls this."""
        return self.select_batch(
            [SelectOperation(None, _parse_snapshot(s), choices, choices_method)]
        )[0]

    def generate(
        self, s: StreamExecutor, sampling_params: SglSamplingParams
    ) -> tuple[str, dict[str, Any]]:
        """Run one generation. Only the stock interpreter calls this."""
        return self.generate_batch([(_parse_snapshot(s), sampling_params)])[0]

    def _record_batch(
        self,
        branches: list[Branch],
        encoder: PromptEncoder,
        computed_token_count: int,
        start_time: float,
    ) -> None:
        elapsed_seconds = time.perf_counter() - start_time
        self.engine_seconds += elapsed_seconds
        self._input_token_count += encoder.input_token_count
        self._computed_token_count += computed_token_count
        self.trace.waves.append(
            WaveTrace(branches, encoder.input_token_count, computed_token_count, elapsed_seconds)
        )


def create_token_decoder(prompt_builder: PromptBuilder) -> TokenDecoder:
    return TokenDecoder(prompt_builder.chat_template.tokenizer.backend_tokenizer)


def _parse_snapshot(executor: StreamExecutor) -> ConversationSnapshot:
    """Return the conversation in `executor`'s text, split at the role markers."""
    fields = ["end", *_MARKER_PATTERN.split(executor.text_.rpartition(RESTART_MARKER)[2])]
    turns = tuple(
        ("" if role == "end" else role, (text,))
        for role, text in zip(fields[::2], fields[1::2], strict=True)
        if text or role != "end"
    )
    return ConversationSnapshot(turns)
