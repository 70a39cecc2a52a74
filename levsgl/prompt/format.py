"""Prompt formats: the templates and label code styles of a prompt, and their files."""

import hashlib
import json
import tomllib
from functools import cache
from pathlib import Path
from typing import Literal

from jinja2 import StrictUndefined, Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from levsgl.errors import ModelError, get_first_line
from levsgl.prompt.filters import FILTERS
from levsgl.protocol.request import QuestionType
from levsgl.protocol.request_checks import MAX_OPTIONS

_FORMATS_DIRECTORY = Path(__file__).with_name("formats")
CodeStyle = Literal["letters", "words", "digits"] | list[str]


# Formats arrive with downloaded checkpoints, so their templates run in a sandbox.
_JINJA_ENVIRONMENT = ImmutableSandboxedEnvironment(
    undefined=StrictUndefined, keep_trailing_newline=True
)
_JINJA_ENVIRONMENT.filters.update(FILTERS)


@cache
def _compile_template(source: str) -> Template:
    return _JINJA_ENVIRONMENT.from_string(source)


def render_template(source: str, **values: object) -> str:
    """Return the Jinja template `source` rendered with `values`, which are never evaluated."""
    try:
        return _compile_template(source).render(values)
    except TemplateError as error:
        raise ModelError(f"the prompt format failed: {get_first_line(error)}") from None


class AnswerFormat(BaseModel):
    """The label code style and the assistant prefix for one question type."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    codes: CodeStyle = "letters"
    answer: str = ""
    """The assistant prefix, which the label code follows."""
    space: bool = False
    """Whether a code's token begins with a space."""
    reverse: bool = False
    """Whether the options are shown last first, as for a Noul that starts with no."""


class PromptFormat(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    version: Literal[1] = 1
    name: str
    system: str | None = None
    state: str
    """A Jinja template over `state`."""
    question: str
    """A Jinja template over `type`, `instructions`, `options` and `codes`."""
    layout: Literal["state_first", "two_turns", "questions_first"] = "state_first"
    max_options: int = Field(MAX_OPTIONS, ge=2, le=MAX_OPTIONS)
    noul: AnswerFormat = AnswerFormat()
    choice: AnswerFormat = AnswerFormat()
    score: AnswerFormat = AnswerFormat()
    max_flat_options: int | None = Field(None, ge=6)
    """A Choice with more options is asked in rounds."""
    level_instructions: str | None = None
    """A Jinja template over `instructions` and `level`. It makes a Score one Noul a level."""
    level_temperature: float = Field(1.0, gt=0)
    """Applies to each of those Nouls, before they are combined."""
    repeat: str | None = None
    """The text that introduces a second copy of a short prompt."""
    chat_states: bool = False
    """Whether a state that is a list of chat messages becomes turns of the conversation."""
    transcripts: bool = False
    """Whether chat messages in a state are written as readable turns, and not as JSON."""
    chat_template: str | None = None
    """Replaces the tokenizer's chat template."""

    def get_answer_format(self, question_type: QuestionType) -> AnswerFormat:
        return {"noul": self.noul, "choice": self.choice, "score": self.score}[question_type]

    def flatten(self) -> "PromptFormat":
        """Return a copy that asks every question in one prompt, as training does."""
        return self.model_copy(update={"max_flat_options": None, "level_instructions": None})

    @field_validator("state", "question", "level_instructions")
    @classmethod
    def _validate_template(cls, source: str | None) -> str | None:
        try:
            _compile_template(source or "")
        except TemplateError as error:
            raise ValueError(get_first_line(error)) from None
        return source

    @property
    def identity(self) -> str:
        """`name`, followed by a hash of all other fields."""
        serialized_format = self.model_dump_json(exclude={"name"}, exclude_defaults=True)
        return f"{self.name}@{hashlib.sha256(serialized_format.encode()).hexdigest()[:12]}"


def build_questions_first_format(base_format: PromptFormat) -> PromptFormat:
    """Return `base_format` with the state last, so that states share a question's tokens."""
    field_overrides = {
        "name": f"{base_format.name}-questions-first",
        "layout": "questions_first",
        # Later rounds depend on the state, so no other state could share their tokens.
        "max_flat_options": None,
        "state": "\n\n" + base_format.state.rstrip(),
    }
    return base_format.model_copy(update=field_overrides)


def find_builtin_format(identity: str | None) -> PromptFormat | None:
    """Return the built-in format, or the variant of one, whose identity is `identity`."""
    for path in sorted(_FORMATS_DIRECTORY.glob("*.toml")):
        base_format = load_format(path)
        for variant in (base_format, build_questions_first_format(base_format)):
            for candidate in (variant, variant.flatten()):
                if candidate.identity == identity:
                    return candidate
    return None


def find_format_version(prompt_format: PromptFormat, identity: str | None) -> PromptFormat | None:
    """Return the version `identity` of `prompt_format`, if both are built in."""
    version = find_builtin_format(identity)
    if (
        version
        and version.name == prompt_format.name
        and find_builtin_format(prompt_format.identity)
    ):
        return version
    return None


def load_format(source: "str | Path | PromptFormat") -> PromptFormat:
    """Return the built-in format named `source`, or the one in that TOML or JSON file."""
    if isinstance(source, PromptFormat):
        return source
    builtin_paths = {path.stem: path for path in sorted(_FORMATS_DIRECTORY.glob("*.toml"))}
    path = builtin_paths.get(str(source), Path(source))
    if source == "questions-first":
        return build_questions_first_format(load_format("default"))
    try:
        text = path.read_text(encoding="utf-8-sig")
        format_fields = json.loads(text) if path.suffix == ".json" else tomllib.loads(text)
        return PromptFormat.model_validate(format_fields)
    except OSError:
        raise ModelError(
            f"no prompt format {str(source)!r}: give a file or one of {', '.join(builtin_paths)}, "
            "questions-first"
        ) from None
    except ValidationError as error:
        validation_error = error.errors()[0]
        field_path = ".".join(map(str, validation_error["loc"]))
        raise ModelError(f"{path}: {field_path}: {validation_error['msg']}") from None
    except ValueError as error:
        raise ModelError(f"{path}: {get_first_line(error)}") from None
