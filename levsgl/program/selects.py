"""Question selects and plain selects: their scoring prompts, and their decisions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from sglang.lang.choices import ChoicesDecision, ChoicesSamplingMethod

from levsgl.engine.base import ScoringPrompt, Tokens, get_common_prefix_length
from levsgl.errors import ProgramError
from levsgl.program.encoder import (
    ConversationSnapshot,
    ConversationTurns,
    PromptEncoder,
    build_question_turns,
    convert_to_messages,
)
from levsgl.program.question_scores import QuestionScores
from levsgl.prompt.builder import RenderedQuestion, RenderedState
from levsgl.protocol.layer_output import FINAL_LAYER, LayerOutput, LayerOutputs
from levsgl.protocol.trace import Branch
from levsgl.utils.numeric import softmax

SCORES_KEY = "scores"
"""The key of the `QuestionScores` in the meta info of a question's select."""


@dataclass(slots=True)
class QuestionChoicesMethod:
    """The `choices_method` of a question's `sgl.select`. Both interpreters pass it unchanged."""

    scores: QuestionScores
    rendered_question: RenderedQuestion
    order: Sequence[int]
    """The index in `question.options` of each option in the prompt."""
    rendered_state: RenderedState | None
    """The state whose open turn the question continues, or None if it begins its own turn."""

    @property
    def root_scores(self) -> QuestionScores:
        """The scores of the whole question, which decide the layer to read."""
        return self.scores.parent or self.scores

    def check_context(self, turns: ConversationTurns) -> None:
        """Reject `turns` with no context, and discard a fit unless they are `system_one`'s.

        This runs at the select, because a branch's earlier expressions may be queued until then.
        """
        scores, state = self.root_scores, self.rendered_state
        # The last two turns are the question and its answer.
        if state is None and not any(any(fragments) for _, fragments in turns[:-2]):
            raise ProgramError(
                f"question {scores.name!r} has no text to answer about; call levsgl.read(s, state) "
                "before levsgl.decide or levsgl.ask"
            )
        if scores.calibration_kind == "labels" and (
            state is None
            or convert_to_messages(turns)
            != convert_to_messages(build_question_turns(state, self.rendered_question))
        ):
            scores.discard_question_fit()

    def make_decision(
        self, prompt: ScoringPrompt, outputs: LayerOutputs, computed_token_count: int
    ) -> tuple[ChoicesDecision, Branch]:
        """Add `outputs` to `scores`, and return the decision and its trace record."""
        scores, rendered_question = self.scores, self.rendered_question
        label_indices = sorted(range(len(self.order)), key=self.order.__getitem__)
        outputs = {
            layer: LayerOutput([label_logprobs[index] for index in label_indices], hidden_state)
            for layer, (label_logprobs, hidden_state) in outputs.items()
        }
        logprobs = outputs[self.root_scores.layer].logprobs
        branch = Branch(
            name=scores.name,
            prefix=prompt.prefix,
            suffix=prompt.suffix,
            codes=[rendered_question.codes[index] for index in label_indices],
            logprobs=logprobs.copy(),
            computed_tokens=computed_token_count,
            options=list(scores.question.options),
            raw=softmax(logprobs),
            calibrated=[],
        )
        scores.add_order(outputs, branch)
        # The first of two orders has no probabilities yet. `decide` discards that branch's text.
        option_scores = scores.probabilities or logprobs
        reply = rendered_question.replies[label_indices[option_scores.index(max(option_scores))]]
        return ChoicesDecision(reply, {SCORES_KEY: scores}), branch


@dataclass(slots=True)
class SelectOperation:
    name: str | None
    snapshot: ConversationSnapshot
    choices: list[str]
    method: QuestionChoicesMethod | ChoicesSamplingMethod
    choice_token_ids: list[Tokens] = field(default_factory=list)
    """The tokens of each choice of a plain select. Set by `build_prompts`."""

    @property
    def layer(self) -> int:
        """The layer to read. Valid after `build_prompts`."""
        is_question = isinstance(self.method, QuestionChoicesMethod)
        return self.method.root_scores.layer if is_question else FINAL_LAYER

    def build_prompts(
        self, prefix: Tokens, suffix: Tokens, encoder: PromptEncoder
    ) -> list[ScoringPrompt]:
        """Return the prompts to score, given the token ids of `snapshot`."""
        if isinstance(self.method, QuestionChoicesMethod):
            self.method.check_context(self.snapshot.turns)
            label_token_ids = self.method.rendered_question.label_token_ids
            needs_hidden_state = self.method.root_scores.needs_hidden_state
            return [ScoringPrompt(prefix, suffix, label_token_ids, False, needs_hidden_state)]
        return self._build_choice_prompts(prefix + suffix, encoder)

    def _build_choice_prompts(
        self, context_ids: Tokens, encoder: PromptEncoder
    ) -> list[ScoringPrompt]:
        """Return one prompt for each token of each choice, all with the same prefix."""
        if getattr(self.method, "requires_unconditional_logprobs", False):
            raise ProgramError("levsgl does not support unconditional_likelihood_normalized")
        if not self.choices or not all(self.choices):
            raise ProgramError("sgl.select needs at least one choice, and none may be empty")
        *previous_turns, (role, fragments) = self.snapshot.turns
        snapshots = [
            ConversationSnapshot((*previous_turns, (role, (*fragments, choice))), self.snapshot)
            for choice in self.choices
        ]
        sequences = [prefix + suffix for prefix, suffix in encoder.encode(snapshots)]
        # A choice can merge with the context's last token, as "Paris" does with a space.
        prefix_length = min(get_common_prefix_length(context_ids, ids) for ids in sequences)
        if prefix_length == 0:
            raise ProgramError("sgl.select needs some text before it")
        shared_prefix = context_ids[:prefix_length]
        self.choice_token_ids = [sequence[prefix_length:] for sequence in sequences]
        return [
            ScoringPrompt(shared_prefix, token_ids[:index], (token_id,), True)
            for token_ids in self.choice_token_ids
            for index, token_id in enumerate(token_ids)
        ]

    def make_decision(
        self, prompts: list[ScoringPrompt], outputs: list[LayerOutputs], computed_token_count: int
    ) -> tuple[ChoicesDecision, Branch]:
        """Return the decision and its trace record, given the `outputs` of each of `prompts`."""
        if isinstance(self.method, QuestionChoicesMethod):
            return self.method.make_decision(prompts[0], outputs[0], computed_token_count)
        logprob_iterator = (output[FINAL_LAYER].logprobs for output in outputs)
        token_logprobs = [
            [(next(logprob_iterator)[0], token_id, None) for token_id in token_ids]
            for token_ids in self.choice_token_ids
        ]
        mean_logprobs = [
            math.fsum(entry[0] for entry in entries) / len(entries) for entries in token_logprobs
        ]
        decision = self.method(
            choices=self.choices,
            normalized_prompt_logprobs=mean_logprobs,
            input_token_logprobs=token_logprobs,
            output_token_logprobs=[[] for _ in token_logprobs],
        )
        probabilities = softmax(mean_logprobs)
        return decision, Branch(
            name=self.name or "select",
            prefix=prompts[0].prefix,
            suffix=(),
            codes=self.choices,
            logprobs=mean_logprobs,
            computed_tokens=computed_token_count,
            options=self.choices,
            raw=probabilities,
            calibrated=probabilities,
        )
