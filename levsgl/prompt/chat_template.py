"""Applies a model's chat template, with thinking off, without passing callers' text to Jinja."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, cast

from jinja2 import TemplateError

from levsgl.errors import ModelError, ProgramError, get_first_line
from levsgl.prompt.tokenizer import PromptTokenizer
from levsgl.utils.hashing import hash_json

if TYPE_CHECKING:
    from transformers import TokenizersBackend

Message = tuple[str, str]
"""A role and its text. The role "" stands for a plain completion, with no template."""

_PLACEHOLDER_PATTERN = re.compile("( ?)\ue002(\\d+)\ue003( ?)")

# Some templates print today's date, which would change every logprob daily. The macro shadows
# transformers' `strftime_now`, which no argument can: transformers turns functions into strings.
_FIXED_DATE_FIELDS = (
    {"Y": "2025", "y": "25", "B": "July", "b": "Jul", "m": "07", "F": "2025-07-01"}
    | {"A": "Tuesday", "a": "Tue", "d": "01", "-d": "1"}
    | {"H": "00", "M": "00", "S": "00"}
)
_FIXED_DATE_MACRO = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('%{code}', '{value}')" for code, value in _FIXED_DATE_FIELDS.items())
    + " }}{% endmacro %}\n"  # Jinja's trim_blocks removes this newline, and not the template's.
)

# Stored identities hold hashes of these samples, so they must never change.
_SAMPLE_ROLES = (
    ("user", "assistant"),
    ("system", "user", "assistant"),
    ("user", "assistant", "user", "assistant"),
)
_SAMPLE_TEXT = (
    ' The customer\'s 2 orders (#12345, $6.78) weren\'t delivered:\n\n\t{"café": "决定"}  '
)


class _Placeholder(NamedTuple):
    """The position of a message's text, and whether the template trims that text."""

    message_index: int
    trim_left: bool
    trim_right: bool


class ChatTemplateRenderer:
    def __init__(self, tokenizer: "TokenizersBackend") -> None:
        name = tokenizer.name_or_path
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ModelError(f"{name} has no tokenizer.json, which levsgl needs")
        if not tokenizer.chat_template:
            raise ModelError(
                f"{name} has no chat template; use an instruction-tuned model, "
                "or add its chat_template.jinja"
            )
        self.tokenizer = tokenizer
        self.prompt_tokenizer = PromptTokenizer(tokenizer.backend_tokenizer)
        self._get_segments = lru_cache(maxsize=256)(self._build_segments)

    def render(self, messages: Sequence[Message], *, is_closed: bool = False) -> str:
        """Return the prompt up to the end of the last text, or of the last turn if `is_closed`."""
        roles = tuple(role for role, _ in messages)
        texts = []
        for segment in self._get_segments(roles, is_closed):
            if isinstance(segment, str):
                texts.append(segment)
                continue
            text = messages[segment.message_index][1]
            text = text.lstrip() if segment.trim_left else text
            if segment.message_index == len(messages) - 1 and not is_closed:
                texts.append(text)
                break
            texts.append(text.rstrip() if segment.trim_right else text)
        return "".join(texts)

    def can_render(self, roles: tuple[str, ...]) -> bool:
        """Whether the template can render messages with `roles`."""
        try:
            self._get_segments(roles, False)
        except ProgramError:
            return False
        return True

    def hash_template(self) -> str:
        """Return a hash of sample conversations as rendered, whatever the template's source."""
        return hash_json(
            [self.prompt_tokenizer.restore_added_tokens(text) for text in self._render_samples()]
        )

    def hash_tokenizer(self) -> str:
        """Return a hash of the vocabulary and of the token ids of sample conversations.

        The tokenizer's serialized form would change with the version of transformers.
        """
        backend = self.tokenizer.backend_tokenizer
        tokens = list(map(backend.id_to_token, range(backend.get_vocab_size(False))))
        return hash_json([tokens, self.prompt_tokenizer.encode_all(self._render_samples())])

    def _render_samples(self) -> list[str]:
        return [
            self.render([(role, _SAMPLE_TEXT) for role in roles])
            for roles in _SAMPLE_ROLES
            if self.can_render(roles)
        ]

    def _build_segments(self, roles: tuple[str, ...], is_closed: bool) -> list[str | _Placeholder]:
        """Return the template's literal text, alternating with a placeholder for each message."""
        if "" in roles:
            if len(roles) > 1:
                raise ProgramError(
                    "a program that uses roles must keep all its text and selects inside "
                    "sgl.system, sgl.user or sgl.assistant"
                )
            has_bos = self.tokenizer("")["input_ids"][:1] == [self.tokenizer.bos_token_id]
            bos_text = self.tokenizer.bos_token if has_bos else ""
            return [
                self.prompt_tokenizer.alias_added_tokens(bos_text),
                _Placeholder(0, False, False),
            ]
        add_generation_prompt = roles[-1:] == ("assistant",) and not is_closed
        template_roles = roles[:-1] if add_generation_prompt else roles
        try:
            text = self._apply_template(template_roles, add_generation_prompt)
        except (TemplateError, IndexError, ValueError) as error:
            raise ProgramError(
                f"the chat template refuses the roles {list(roles)}: {get_first_line(error)}"
            ) from None
        fields = _PLACEHOLDER_PATTERN.split(text)
        segments: list[str | _Placeholder] = [self.prompt_tokenizer.alias_added_tokens(fields[0])]
        for leading_whitespace, index, trailing_whitespace, literal_text in zip(
            *[iter(fields[1:])] * 4, strict=True
        ):
            segments += [
                _Placeholder(int(index), not leading_whitespace, not trailing_whitespace),
                self.prompt_tokenizer.alias_added_tokens(literal_text),
            ]
        message_indices = [s.message_index for s in segments if isinstance(s, _Placeholder)]
        if message_indices != list(range(len(template_roles))):
            raise ProgramError(f"the chat template drops or repeats a message of {list(roles)}")
        if add_generation_prompt:
            segments.append(_Placeholder(len(template_roles), False, False))
        return segments

    def _apply_template(self, roles: tuple[str, ...], add_generation_prompt: bool) -> str:
        # The spaces around each placeholder reveal whether the template trims.
        messages = [{"role": r, "content": f" \ue002{i}\ue003 "} for i, r in enumerate(roles)]
        text = cast(
            str,
            self.tokenizer.apply_chat_template(
                messages,
                chat_template=_FIXED_DATE_MACRO + self.tokenizer.get_chat_template(),
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                enable_thinking=False,
            ),
        )
        if add_generation_prompt and text.rstrip().endswith("<think>"):
            raise ModelError(
                f"the chat template of {self.tokenizer.name_or_path} cannot turn thinking off; "
                "use a model that can answer directly"
            )
        return text


def load_chat_template(
    name: str, revision: str | None = None, template: str | None = None
) -> ChatTemplateRenderer:
    """Load the tokenizer of the model `name`. The Jinja source `template` replaces its template."""
    from transformers import AutoTokenizer

    try:
        # Where mistral-common is installed, a tekken.json would select a backend that has
        # neither a Jinja template nor a `tokenizers` object.
        tokenizer = AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=False, mistral_format=False
        )
    except (OSError, ValueError, ImportError) as error:
        reason = get_first_line(error)
        if "trust_remote_code" in str(error):
            reason = "it needs custom code, which levsgl never runs"
        raise ModelError(f"cannot load a tokenizer from {name!r}: {reason}") from None
    if template:
        tokenizer.chat_template = template
    return ChatTemplateRenderer(cast("TokenizersBackend", tokenizer))
