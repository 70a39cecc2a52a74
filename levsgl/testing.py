"""A decider with scripted answers, for testing code that uses levsgl. It loads no model."""

import math
import string
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from itertools import product
from typing import Any, NamedTuple, cast

from sglang.lang.choices import ChoicesDecision
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace

from levsgl.calibration.calibrator import Calibrator
from levsgl.data.label_parsing import parse_target
from levsgl.decider import Decider
from levsgl.engine.base import CacheScope, Engine, ReleasePin, ScoringOutput, ScoringPrompt, Tokens
from levsgl.errors import ProgramError
from levsgl.models.identity import ModelIdentity
from levsgl.program.backend import Backend
from levsgl.program.cancellation import CancellationToken
from levsgl.program.selects import QuestionChoicesMethod, SelectOperation
from levsgl.prompt.builder import PromptBuilder
from levsgl.prompt.chat_template import ChatTemplateRenderer
from levsgl.prompt.format import load_format
from levsgl.protocol.layer_output import FINAL_LAYER, LayerOutput
from levsgl.protocol.options import RequestOptions
from levsgl.protocol.request import Effort, Question, parse_questions
from levsgl.protocol.response import Answer, build_answer, get_option_labels

_MAX_PROMPT_LENGTH = 32_768
_MIN_PROBABILITY = 1e-300

type _Label = bool | int | float | str | Mapping[Any, float]
type ScriptedAnswer = _Label | Callable[[Any], _Label]


class AskedQuestion(NamedTuple):
    state: Any
    name: str
    question: Question


class FakeDecider(Decider):
    """Runs requests and programs as a real decider does, with answers from `answers`.

    A key is a question's id, or its instructions. A value is a label, a mapping of options to
    probabilities, a Noul's P(yes), or a function of the state that returns one of those. A question
    with `x_max_error` abstains if its other options together have more than that probability.
    """

    def __init__(
        self, answers: Mapping[str, ScriptedAnswer], default: ScriptedAnswer | None = None
    ) -> None:
        """`default` answers the other questions. Without it, they raise `ProgramError`."""
        prompt_format = load_format("default").flatten()
        builder = PromptBuilder(ChatTemplateRenderer(cast(Any, _WordTokenizer())), prompt_format)
        super().__init__(_FakeEngine(), builder, ModelIdentity(model="fake"))
        self.answers, self.default = dict(answers), default
        self.calls: list[AskedQuestion] = []
        """Every question that was asked, in order."""

    def get_calibrator(self, effort: Effort = "high", orders: int = 1) -> Calibrator:
        return _FakeCalibrator()

    def _create_backend(
        self, options: RequestOptions, cancellation: CancellationToken | None = None
    ) -> Backend:
        cancellation = cancellation or CancellationToken(options.timeout)
        backend = _FakeBackend(
            self.engine, self.prompt_builder, _FakeCalibrator(), CacheScope(), cancellation
        )
        backend.get_probabilities = self._get_probabilities
        return backend

    def _get_probabilities(self, call: AskedQuestion) -> list[float]:
        self.calls.append(call)
        keys = (call.name, str(call.question.instructions))
        label = next((self.answers[key] for key in keys if key in self.answers), self.default)
        label = label(call.state) if callable(label) else label
        if call.question.type == "noul" and isinstance(label, float):
            label = {True: label, False: 1 - label}
        target = parse_target(
            call.name, call.question, dict(label) if isinstance(label, Mapping) else label
        )
        if target is None:
            raise ProgramError(
                f"FakeDecider has no answer for {call.name!r}; add one, or a default"
            )
        return target


class _FakeCalibrator(Calibrator):
    def check_guarantees(self, name: str, question: Question) -> None:
        pass

    def build_answer(
        self, question: Question, probabilities: Sequence[float], layer: int = FINAL_LAYER
    ) -> Answer:
        fields: dict[str, Any] = {
            "x_calibration": "none",
            "x_per_option": question.x_per_option or None,
        }
        if question.x_max_error:
            fields["x_abstain"] = 1 - max(probabilities) > question.x_max_error
        if question.x_coverage:
            fields["x_set"], mass = [], 0.0
            ranking = zip(get_option_labels(question), probabilities, strict=True)
            for label, probability in sorted(ranking, key=lambda entry: -entry[1]):
                fields["x_set"] += [label] * (mass < question.x_coverage)
                mass += probability
        return build_answer(question, [round(x, 12) for x in probabilities], **fields)


class _FakeBackend(Backend):
    get_probabilities: Callable[[AskedQuestion], list[float]]

    def select_batch(self, selects: Sequence[SelectOperation]) -> list[ChoicesDecision]:
        self.cancellation.raise_if_cancelled()
        return [self._answer_select(select) for select in selects]

    def _answer_select(self, select: SelectOperation) -> ChoicesDecision:
        method = select.method
        if not isinstance(method, QuestionChoicesMethod):
            [question] = parse_questions(
                {"q": {"type": "choice", "criteria": dict.fromkeys(select.choices)}}
            ).values()
            probabilities = self.get_probabilities(AskedQuestion(None, select.name or "", question))
            return ChoicesDecision(
                list(question.options)[probabilities.index(max(probabilities))], {}
            )
        method.check_context(select.snapshot.turns)
        state = method.rendered_state.content if method.rendered_state else None
        probabilities = self.get_probabilities(
            AskedQuestion(state, method.scores.name, method.scores.question)
        )
        logprobs = [math.log(max(probabilities[i], _MIN_PROBABILITY)) for i in method.order]
        outputs = {FINAL_LAYER: LayerOutput(logprobs)}
        return method.make_decision(ScoringPrompt((), (), ()), outputs, 0)[0]


class _FakeEngine(Engine):
    description, max_prompt_length = "scripted answers", _MAX_PROMPT_LENGTH
    hidden_state_error = "a FakeDecider has no hidden states"
    efforts, trained_exit_depth = ("high", "low", "auto"), 1

    def score(self, rows: Sequence[ScoringPrompt], scope: CacheScope) -> Future[ScoringOutput]:
        raise ProgramError("a FakeDecider has no model to score tokens with")

    def pin(self, tokens: Tokens, scope: CacheScope) -> Future[ReleasePin]:
        future: Future[ReleasePin] = Future()
        future.set_result(lambda: None)
        return future

    def close(self) -> None:
        pass


class _WordTokenizer:
    """The part of a transformers tokenizer that prompts need. A token is a word, or punctuation."""

    name_or_path, chat_template, bos_token, bos_token_id = "fake", "built in", "", None

    def __init__(self) -> None:
        letters = string.ascii_uppercase
        codes = ["?", "Yes", "No", *letters, *map("".join, product(letters, repeat=2))]
        vocabulary = {code: index for index, code in enumerate(dict.fromkeys(codes))}
        self.backend_tokenizer = Tokenizer(WordLevel(vocabulary, "?"))
        self.backend_tokenizer.pre_tokenizer = Whitespace()

    def __call__(self, text: str) -> dict[str, list[int]]:
        return {"input_ids": []}

    def get_chat_template(self) -> str:
        return ""

    def apply_chat_template(self, messages: Sequence[Mapping[str, str]], **options: object) -> str:
        turns = "".join(f"{message['role']}:\n{message['content']}\n\n" for message in messages)
        return turns + "assistant:\n" * bool(options.get("add_generation_prompt"))
