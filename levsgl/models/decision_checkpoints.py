"""Recognizes checkpoints that others trained for decisions, by the files that mark them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from levsgl.errors import ModelError
from levsgl.prompt.format import AnswerFormat, PromptFormat, load_format
from levsgl.protocol.request import QUESTION_TYPES, QuestionType
from levsgl.protocol.request_checks import MAX_OPTIONS
from levsgl.utils.files import read_json

READOUT_FILE_NAME = "readout.safetensors"
_KNOWLINE_LAYOUT_FILE_NAME = "knowline_layout.py"
_KNOWLINE_TEMPERATURES_FILE_NAME = "temperatures.json"
_UNSUPPORTED_FAMILIES = {
    "head.pt": "Kev",
    "joint_head_config.json": "Clef",
    "decision.json": "Nemotron",
}
_DECIDER_LEVEL_INSTRUCTIONS = (
    '{{ (instructions or "") | line }}\nProposed answer: {{ level | line | unnumbered }}\n'
    "Does the proposed answer fit?"
)

type ScalingFields = dict[QuestionType, dict[str, object]]
"""For each type of question, the fields of a `TemperatureScaling`."""
type _Temperature = Annotated[float, Field(gt=0, allow_inf_nan=False)]
type _TemperaturesByType = dict[QuestionType, _Temperature]


class UnsupportedCheckpointError(ModelError):
    """A file marks the model as a decision model that levsgl cannot run."""


@dataclass(frozen=True)
class DecisionCheckpoint:
    format: PromptFormat
    exit_depth: int | None = None
    temperatures: ScalingFields = field(default_factory=dict)
    """The authors' calibration."""
    readout_token_ids: tuple[int, ...] = ()
    """The token id of each row of `READOUT_FILE_NAME`, which replaces the LM head."""


class _ApusConfig(BaseModel):
    prompt_version: Literal["jev.dynamic.prompt.v2"]
    exit_depth: int | None = None


class _LogarithmicTemperature(BaseModel):
    """max(`min`, `a` + `b` × ln(option count))."""

    a: float
    b: float
    min: _Temperature = 0.05


class _DeciderConfig(BaseModel):
    layout: Literal["plain", "chat"] | None = None
    chat_template: bool = False
    neutralize_none: bool = True
    isolated_levels: bool = False
    temperature: _Temperature = 1.0
    temperature_by_type: _TemperaturesByType | None = None
    temperature_by_options: _LogarithmicTemperature | None = None


class _PplxConfig(BaseModel):
    format_version: Literal[1]
    attention_mode: Literal["causal"] = "causal"
    pooling: Literal["last"] = "last"
    codes: list[str] = Field(min_length=2)
    token_ids: tuple[int, ...]
    temperature: _Temperature


def _read_apus(path: Path) -> DecisionCheckpoint:
    return DecisionCheckpoint(load_format("apus"), _read_config(_ApusConfig, path).exit_depth)


def _read_decider(path: Path) -> DecisionCheckpoint:
    config, prompt_format = _read_config(_DeciderConfig, path), load_format("decider")
    by_type = config.temperature_by_type or {}
    temperatures = _build_temperatures(by_type, config.temperature)
    level_temperature = by_type.get("score", config.temperature)
    if curve := config.temperature_by_options:
        temperatures = {name: {"curve": (curve.a, curve.b, curve.min)} for name in QUESTION_TYPES}
        level_temperature = max(curve.min, curve.a + curve.b * math.log(2))
    changes: dict[str, object] = {}
    question = prompt_format.question
    if not config.neutralize_none:
        question = question.replace("neutralize_none = true", "neutralize_none = false")
    if config.layout == "chat" or config.chat_template:
        # The options are then tokenized apart from the question, and from the template.
        question = question.replace("Options:", "Options:{{ boundary }}") + "{{ boundary }}"
        changes = {"chat_template": None} | {
            name: prompt_format.get_answer_format(name).model_copy(update={"answer": "Answer: ("})
            for name in QUESTION_TYPES
        }
    if config.isolated_levels:
        temperatures["score"] = {"temperature": 1.0}
        changes["level_instructions"] = _DECIDER_LEVEL_INSTRUCTIONS
        changes["level_temperature"] = level_temperature
    prompt_format = prompt_format.model_copy(update=changes | {"question": question})
    return DecisionCheckpoint(prompt_format, temperatures=temperatures)


def _read_knowline(path: Path) -> DecisionCheckpoint:
    prompt_format, temperatures = load_format("knowline"), {}
    if not path.with_name(_KNOWLINE_LAYOUT_FILE_NAME).exists():
        prompt_format = prompt_format.model_copy(update={"repeat": None})
    if (temperatures_path := path.with_name(_KNOWLINE_TEMPERATURES_FILE_NAME)).exists():
        temperatures = _read_config(dict[QuestionType, _Temperature], temperatures_path)
    # The weights hold a temperature already, so 1 is a calibration too.
    return DecisionCheckpoint(prompt_format, temperatures=_build_temperatures(temperatures, 1.0))


def _read_pplx(path: Path) -> DecisionCheckpoint:
    config = _read_config(_PplxConfig, path)
    codes = config.codes[:MAX_OPTIONS]
    changes = {
        "max_options": len(codes),
        # A Noul's first option is "true", which is shown second.
        "noul": AnswerFormat(codes=codes[1::-1], reverse=True),
        "choice": AnswerFormat(codes=codes),
        "score": AnswerFormat(codes=codes),
    }
    return DecisionCheckpoint(
        load_format("pplx-decider").model_copy(update=changes),
        temperatures=_build_temperatures({}, config.temperature),
        readout_token_ids=config.token_ids,
    )


def _build_temperatures(temperatures: _TemperaturesByType, default: float) -> ScalingFields:
    return {name: {"temperature": temperatures.get(name, default)} for name in QUESTION_TYPES}


def _read_config[Config](schema: type[Config], path: Path) -> Config:
    try:
        return TypeAdapter(schema).validate_python(read_json(path))
    except ValidationError as error:
        first_error = error.errors()[0]
        field_path = ".".join(map(str, first_error["loc"])) or "its content"
        value = "missing" if first_error["type"] == "missing" else repr(first_error["input"])
        raise UnsupportedCheckpointError(
            f"cannot run this decision model: in {path.name}, {field_path} is {value:.80} "
            f"({first_error['msg']})"
        ) from None


_READERS: dict[str, Callable[[Path], DecisionCheckpoint]] = {
    "depth_config.json": _read_apus,
    "decider_config.json": _read_decider,
    "decision_config.json": _read_pplx,
    "knowline_server.py": _read_knowline,
    _KNOWLINE_LAYOUT_FILE_NAME: _read_knowline,
}
MARKER_FILE_NAMES = (*_READERS, *_UNSUPPORTED_FAMILIES, _KNOWLINE_TEMPERATURES_FILE_NAME)


def read_decision_checkpoint(directory: Path) -> DecisionCheckpoint | None:
    """Return how to run the model in `directory`, or None if no file marks it as a decider."""
    for file_name, family_name in _UNSUPPORTED_FAMILIES.items():
        if (directory / file_name).exists():
            raise UnsupportedCheckpointError(
                f"cannot run this decision model: {file_name} marks a {family_name} checkpoint, "
                "which has its own head or prompt; serve it with SGLang, and use --endpoint"
            )
    for file_name, read_checkpoint in _READERS.items():
        if (directory / file_name).exists():
            return read_checkpoint(directory / file_name)
    return None
