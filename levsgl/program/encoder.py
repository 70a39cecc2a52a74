"""Conversation snapshots and their token ids. Shared text is tokenized once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from levsgl.engine.base import ScoringPrompt, Tokens
from levsgl.errors import TooManyTokensError
from levsgl.program.decomposition import create_plan
from levsgl.prompt.builder import PromptBuilder, RenderedQuestion, RenderedState
from levsgl.prompt.chat_template import Message
from levsgl.prompt.tokenizer import EMPTY_PREFIX, TokenizedPrefix
from levsgl.protocol.json_conversion import MAX_TOKENS
from levsgl.protocol.request import (
    Content,
    Question,
    Questions,
    State,
    parse_questions,
    parse_state,
)

_MAX_BATCH_CHARACTERS = 262_144

ConversationTurns = tuple[tuple[str, tuple[str, ...]], ...]
"""Each turn's role and text fragments. Branches share the fragment objects."""


@dataclass(slots=True, eq=False)
class ConversationSnapshot:
    """The conversation at a fork or a select."""

    turns: ConversationTurns
    parent: "ConversationSnapshot | None" = None
    is_closed: bool = False
    """Whether the last turn has ended."""
    tokenized_prefix: TokenizedPrefix | None = None
    token_count: int | None = None


class PromptEncoder:
    """Tokenizes the prompts of one select batch, and counts each input token once."""

    def __init__(self, prompt_builder: PromptBuilder, max_prompt_length: int) -> None:
        self.input_token_count = 0
        self._prompt_builder = prompt_builder
        self._chat_template = prompt_builder.chat_template
        self._suffix_encoder = prompt_builder.suffix_encoder
        self._max_prompt_length = max_prompt_length
        self._limit_message = f"the model accepts at most {max_prompt_length:,}"

    def encode(self, snapshots: Iterable[ConversationSnapshot]) -> Iterator[tuple[Tokens, Tokens]]:
        """Yield each snapshot's token ids as a prefix, shared with its siblings, and a suffix."""
        for batch in self._split_into_batches(snapshots):
            encoded_parts = self._suffix_encoder.encode([part for _, part in batch])
            for (snapshot, _), (prefix, suffix) in zip(batch, encoded_parts, strict=True):
                self._record_token_count(snapshot, len(prefix.token_ids) + len(suffix))
                yield prefix.token_ids, suffix

    def encode_question(self, state: Content, question: Question) -> ScoringPrompt:
        """Return the prompt that a request for `question` about `state` sends to the engine."""
        rendered_state = self._prompt_builder.render_state(state)
        rendered_question = self._prompt_builder.render_question(question)
        state_turns = _convert_to_turns(rendered_state.messages)
        turns = build_question_turns(rendered_state, rendered_question)
        [prompt] = self.encode([ConversationSnapshot(turns, ConversationSnapshot(state_turns))])
        return ScoringPrompt(*prompt, rendered_question.label_token_ids)

    def encode_state(self, state: Content) -> Tokens:
        """Return the token ids that all prompts about `state` start with."""
        turns = _convert_to_turns(self._prompt_builder.render_opening_messages(state))
        # Encoded as an empty branch, so the prefix omits tokens that can merge with a question.
        [(prefix, suffix)] = self.encode([ConversationSnapshot(turns, ConversationSnapshot(turns))])
        return prefix or suffix

    def _split_into_batches(
        self, snapshots: Iterable[ConversationSnapshot]
    ) -> Iterator[list[tuple[ConversationSnapshot, tuple[TokenizedPrefix, str]]]]:
        batch, character_count = [], 0
        for snapshot in snapshots:
            prefix, suffix_text = self._chat_template.prompt_tokenizer.split_prefix(
                self._tokenize_snapshot(snapshot.parent), self._render_snapshot(snapshot)
            )
            self._chat_template.prompt_tokenizer.check_token_limit(
                self._max_prompt_length, suffix_text, self._limit_message
            )
            batch.append((snapshot, (prefix, suffix_text)))
            if (character_count := character_count + len(suffix_text)) > _MAX_BATCH_CHARACTERS:
                yield batch
                batch, character_count = [], 0
        yield batch

    def _render_snapshot(self, snapshot: ConversationSnapshot) -> str:
        messages = convert_to_messages(snapshot.turns)
        return self._chat_template.render(messages, is_closed=snapshot.is_closed)

    def _tokenize_snapshot(self, snapshot: ConversationSnapshot | None) -> TokenizedPrefix:
        if snapshot is None:
            return EMPTY_PREFIX
        if snapshot.tokenized_prefix is None:
            # A template may trim the end of a turn, so trailing space is left to the branches.
            text = self._render_snapshot(snapshot).rstrip()
            self._chat_template.prompt_tokenizer.check_token_limit(
                self._max_prompt_length, text, self._limit_message
            )
            snapshot.tokenized_prefix = self._chat_template.prompt_tokenizer.tokenize_prefix(
                text, self._tokenize_snapshot(snapshot.parent)
            )
            if snapshot.token_count is None:
                self._record_token_count(snapshot, snapshot.tokenized_prefix.token_count)
        return snapshot.tokenized_prefix

    def _record_token_count(self, snapshot: ConversationSnapshot, token_count: int) -> None:
        shared_count = (snapshot.parent and snapshot.parent.token_count) or 0
        if token_count > self._max_prompt_length:
            token_count_details = (
                f" ({shared_count:,} shared, {token_count - shared_count:,} in its branch)"
                if shared_count
                else ""
            )
            raise TooManyTokensError(
                f"a prompt has {token_count:,} tokens{token_count_details}; {self._limit_message}"
            )
        snapshot.token_count = token_count
        self.input_token_count += max(0, token_count - shared_count)
        if self.input_token_count > MAX_TOKENS:
            raise TooManyTokensError(
                f"the request has over {self.input_token_count:,} tokens in total; "
                f"the limit is {MAX_TOKENS:,}"
            )


def count_prompt_tokens(
    prompt_builder: PromptBuilder, state: State, questions: Questions | None
) -> int:
    """Return the length of `state`, or of the longest prompt for `questions` about it."""
    parsed_questions = () if questions is None else parse_questions(questions).values()
    template = prompt_builder.chat_template
    rendered_state = prompt_builder.render_state(parse_state(state))
    tokenizer, state_text = template.prompt_tokenizer, template.render(rendered_state.messages)
    # Far past any context, an exact count would only cost time and memory.
    tokenizer.check_token_limit(
        MAX_TOKENS, state_text + rendered_state.trailing_text, f"the limit is {MAX_TOKENS:,}"
    )
    if not parsed_questions:
        return len(tokenizer.encode(state_text + rendered_state.trailing_text))
    prefix, parts = tokenizer.tokenize_prefix(state_text.rstrip()), []
    prompt_builder.check_question_size(parsed_questions)
    for question in parsed_questions:
        plan = create_plan(question, prompt_builder.format)
        for part in next(plan) if plan else [question]:
            turns = build_question_turns(rendered_state, prompt_builder.render_question(part))
            parts.append(
                tokenizer.split_prefix(prefix, template.render(convert_to_messages(turns)))
            )
    return max(
        len(x.token_ids) + len(suffix) for x, suffix in tokenizer.encode_continuations(parts)
    )


def build_question_turns(state: RenderedState, question: RenderedQuestion) -> ConversationTurns:
    """Return the conversation in which `system_one` asks `question` about `state`."""
    *closed_turns, (role, fragments) = _convert_to_turns(state.messages)
    return (
        *closed_turns,
        (role, (*fragments, question.text, state.trailing_text)),
        *_convert_to_turns(state.get_repeated_messages(question)),
        ("assistant", (question.assistant_prefix,)),
    )


def convert_to_messages(turns: ConversationTurns) -> list[Message]:
    return [(role, "".join(fragments)) for role, fragments in turns]


def _convert_to_turns(messages: Iterable[Message]) -> ConversationTurns:
    return tuple((role, (text,)) for role, text in messages)
