"""Renders states and questions in a prompt format, with label codes verified by the tokenizer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from levsgl.errors import LimitError, TooManyTokensError
from levsgl.prompt.chat_template import ChatTemplateRenderer, Message
from levsgl.prompt.filters import format_as_line
from levsgl.prompt.format import PromptFormat, render_template
from levsgl.prompt.label_codes import Codebook
from levsgl.prompt.suffix_encoder import SuffixEncoder
from levsgl.prompt.text_cache import TextCache
from levsgl.prompt.transcripts import render_transcripts
from levsgl.protocol.json_conversion import MAX_TOKENS
from levsgl.protocol.request import QUESTION_TYPES, Content, Question

_MAX_QUESTION_CHARACTERS = 8 * MAX_TOKENS
_MAX_REPEATED_TOKENS = 3000
# A longer text has more than `_MAX_REPEATED_TOKENS` tokens, so the rest is not counted.
_MAX_REPEATED_CHARACTERS = 32 * _MAX_REPEATED_TOKENS


@dataclass(frozen=True, slots=True)
class RenderedQuestion:
    """One question's prompt text and label codes, with the options in the requested order."""

    text: str
    assistant_prefix: str
    """The assistant prefix, which the label code follows."""
    codes: list[str]
    label_token_ids: tuple[int, ...]
    """The token id of each code."""
    replies: list[str]
    """The assistant's text for each option: its code, or the whole name that the code starts."""
    token_count: int
    """The length of `text`, if the format repeats short prompts."""


class RenderedState(NamedTuple):
    """The text that surrounds a question about one state."""

    content: Content
    messages: list[Message]
    """The last is an open user turn, which the question's text continues."""
    trailing_text: str
    """Follows the question in that turn. It holds the state in the `questions_first` layout."""
    repeated_messages: Sequence[Message] = ()
    """A second copy of `messages`, for a prompt that is short enough."""
    token_count: int = 0
    """The length of `messages`, if there is such a copy."""

    def get_repeated_messages(self, question: RenderedQuestion) -> list[Message]:
        """Return the turns between that of `question` and the answer."""
        if (
            not self.repeated_messages
            or self.token_count + question.token_count > _MAX_REPEATED_TOKENS
        ):
            return []
        *messages, (role, text) = self.repeated_messages
        return [*messages, (role, text + question.text + self.trailing_text)]


class PromptBuilder:
    def __init__(
        self,
        chat_template: ChatTemplateRenderer,
        prompt_format: PromptFormat,
        *,
        checks_codes: bool = True,
    ) -> None:
        """`checks_codes` is False for weights that were trained on levsgl 0.1's label codes."""
        self.checks_codes = checks_codes
        self.chat_template = chat_template
        self.format = prompt_format
        self.suffix_encoder = SuffixEncoder(chat_template.prompt_tokenizer)
        self._rendered_questions = TextCache[RenderedQuestion]()
        self._code_revisions = TextCache[bool]()
        self._has_system_role = chat_template.can_render(("system", "user", "assistant"))
        self._codebooks = {
            question_type: Codebook(chat_template, prompt_format.get_answer_format(question_type))
            for question_type in QUESTION_TYPES
        }

    def copy(self, prompt_format: PromptFormat | None = None) -> "PromptBuilder":
        """Return a builder with empty caches, and with `prompt_format` if it is given."""
        return PromptBuilder(
            self.chat_template, prompt_format or self.format, checks_codes=self.checks_codes
        )

    def render_opening_messages(self, state: Content) -> list[Message]:
        """Return the messages that precede a question about `state`. The last is a user turn."""
        return self._convert_chat_state(state) or self._render_state_messages(state)

    def _convert_chat_state(self, state: Content) -> list[Message] | None:
        """Return the turns in `state` and an empty user turn, if the format and template allow."""
        items = state.get("messages") if isinstance(state, dict) and len(state) == 1 else state
        if not (self.format.chat_states and isinstance(items, list) and items):
            return None
        messages: list[Message] = []
        for item in items:
            match item:
                case {
                    "role": "system" | "user" | "assistant" as role,
                    "content": str(text),
                    **rest,
                } if not rest:
                    messages.append((role, text))
                case _:
                    return None
        messages.append(("user", ""))
        roles = (*(role for role, _ in messages), "assistant")
        return messages if self.chat_template.can_render(roles) else None

    def _render_state_messages(self, state: Content) -> list[Message]:
        system_prompt, is_questions_first = (
            self.format.system,
            self.format.layout == "questions_first",
        )
        text = "" if is_questions_first else self._render_state_text(state)
        if not system_prompt:
            return [("user", text)]
        if self._has_system_role:
            return [("system", system_prompt), ("user", text)]
        return [("user", f"{system_prompt}\n\n{text}")]

    def render_state(self, state: Content) -> RenderedState:
        """Return the text before and after a question about `state`, in the format's layout."""
        layout = self.format.layout
        if not (messages := self._convert_chat_state(state)):
            messages = self._render_state_messages(state) + [("user", "")] * (layout == "two_turns")
        trailing_text = self._render_state_text(state) if layout == "questions_first" else ""
        if not (introduction := self.format.repeat):
            return RenderedState(state, messages, trailing_text)
        repeated_messages = [message for message in messages if message[0] != "system"]
        if repeated_messages[0][0] == "user":
            repeated_messages[0] = ("user", introduction + repeated_messages[0][1])
        else:
            repeated_messages.insert(0, ("user", introduction.rstrip()))
        text = self.chat_template.render([*messages, ("assistant", "")]) + trailing_text
        return RenderedState(
            state, messages, trailing_text, repeated_messages, self._count_tokens(text)
        )

    def _count_tokens(self, text: str) -> int:
        return len(self.chat_template.prompt_tokenizer.encode(text[:_MAX_REPEATED_CHARACTERS]))

    def has_revised_codes(self, question: Question) -> bool:
        """Whether the label codes of `question` differ from those that levsgl 0.1 gave it."""
        if not self.checks_codes or self.format.get_answer_format(question.type).codes != "words":
            return False
        names, codebook = list(question.options), self._codebooks[question.type]
        key, order = repr((question.type, names)), range(len(names))
        if (is_revised := self._code_revisions.get(key)) is None:
            unchecked_codes = codebook.assign_codes(names, order, is_checked=False)
            is_revised = self._code_revisions.add(
                key, codebook.assign_codes(names, order) != unchecked_codes
            )
        return is_revised

    def check_question_size(self, questions: Iterable[Question]) -> None:
        """Raise `TooManyTokensError` for text that is far too long, before it is rendered."""
        texts = [
            " ".join(
                map(format_as_line, filter(None, (q.instructions, *chain(*q.options.items()))))
            )
            for q in questions
        ]
        if (character_count := sum(map(len, texts))) > _MAX_QUESTION_CHARACTERS:
            raise TooManyTokensError(
                f"the questions have {character_count:,} characters; "
                f"the limit is {_MAX_QUESTION_CHARACTERS:,}"
            )
        tokenizer = self.chat_template.prompt_tokenizer
        if character_count > MAX_TOKENS:
            tokenizer.check_token_count(MAX_TOKENS, " ".join(texts), f"the limit is {MAX_TOKENS:,}")

    def _render_state_text(self, state: Content) -> str:
        boundary = self.chat_template.prompt_tokenizer.boundary
        state = render_transcripts(state) if self.format.transcripts else state
        return render_template(self.format.state, state=state, boundary=boundary)

    def render_question(
        self, question: Question, order: Sequence[int] | None = None
    ) -> RenderedQuestion:
        """Return `question` rendered with its options in `order`, a permutation of indices."""
        key = repr((question.type, question.instructions, question.options, order))
        cache = self._rendered_questions
        return cache.get(key) or cache.add(key, self._render_uncached(question, order))

    def _render_uncached(self, question: Question, order: Sequence[int] | None) -> RenderedQuestion:
        options = list(question.options.items())
        if len(options) > self.format.max_options:
            raise LimitError(
                f"a question has {len(options)} options; the {self.format.name} prompt format "
                f"allows {self.format.max_options}"
            )
        answer_format = self.format.get_answer_format(question.type)
        step = -1 if answer_format.reverse else 1
        order = (order or range(len(options)))[::step]
        code_kind, codes = self._codebooks[question.type].assign_codes(
            [name for name, _ in options], order, is_checked=self.checks_codes
        )
        template_options = [
            {"code": code.word, "name": options[index][0], "description": options[index][1]}
            for index, code in zip(order, codes, strict=True)
        ]
        text = render_template(
            self.format.question,
            type=question.type,
            instructions=question.instructions,
            options=template_options,
            codes=code_kind,
            boundary=self.chat_template.prompt_tokenizer.boundary,
        )
        codes = codes[::step]
        return RenderedQuestion(
            text,
            answer_format.answer,
            [code.token_text for code in codes],
            tuple(code.token_id for code in codes),
            [" " * answer_format.space + code.word for code in codes],
            self._count_tokens(text) if self.format.repeat else 0,
        )
