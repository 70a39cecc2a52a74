"""Typed, calibrated decisions from your own open model, as SGLang programs."""

from importlib import import_module
from typing import TYPE_CHECKING

from levsgl.errors import (
    CalibrationError,
    DataError,
    DeadlineError,
    EngineError,
    EngineUnavailableError,
    LevsglError,
    LimitError,
    ModelError,
    ProgramError,
    QuotaError,
    RequestError,
    SchemaError,
    StateNotFoundError,
    StoppedError,
    TooManyTokensError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from typesafe_sdk import Choice, Noul, Score

    from levsgl.calibration.profile import Profile
    from levsgl.data.labels import read_tasks
    from levsgl.decider import Decider, Run
    from levsgl.evaluation.evaluate import evaluate
    from levsgl.loading import connect, load
    from levsgl.pinning import Pinned
    from levsgl.program.primitives import answer, ask, count_tokens, decide, get_max_tokens, read
    from levsgl.prompt.format import PromptFormat
    from levsgl.protocol.request import State
    from levsgl.protocol.response import Answer, ChoiceAnswer, NoulAnswer, Result, ScoreAnswer
    from levsgl.protocol.schema_conversion import Judged, Rubric, build_questions
    from levsgl.workflows.calibrate import calibrate
    from levsgl.workflows.label_rows import label_rows

__version__ = "0.1.0"

# Imported on first access, so that `import levsgl` and `levsgl --help` load no dependency.
# `__lazy_modules__` cannot replace this while Python 3.12 to 3.14, which ignore it, are supported.
_LAZY_EXPORTS = {
    "typesafe_sdk": ("Choice", "Noul", "Score"),
    "levsgl.protocol.response": ("Answer", "ChoiceAnswer", "NoulAnswer", "Result", "ScoreAnswer"),
    "levsgl.calibration.profile": ("Profile",),
    "levsgl.decider": ("Decider", "Run"),
    "levsgl.workflows.calibrate": ("calibrate",),
    "levsgl.workflows.label_rows": ("label_rows",),
    "levsgl.evaluation.evaluate": ("evaluate",),
    "levsgl.loading": ("connect", "load"),
    "levsgl.pinning": ("Pinned",),
    "levsgl.program.primitives": (
        "answer",
        "ask",
        "count_tokens",
        "decide",
        "get_max_tokens",
        "read",
    ),
    "levsgl.prompt.format": ("PromptFormat",),
    "levsgl.protocol.request": ("State",),
    "levsgl.data.labels": ("read_tasks",),
    "levsgl.protocol.schema_conversion": ("Judged", "Rubric", "build_questions"),
}

__all__ = [
    "Answer",
    "CalibrationError",
    "Choice",
    "ChoiceAnswer",
    "DataError",
    "DeadlineError",
    "Decider",
    "EngineError",
    "EngineUnavailableError",
    "Judged",
    "LevsglError",
    "LimitError",
    "ModelError",
    "Noul",
    "NoulAnswer",
    "Pinned",
    "Profile",
    "ProgramError",
    "PromptFormat",
    "QuotaError",
    "RequestError",
    "Result",
    "Rubric",
    "Run",
    "SchemaError",
    "Score",
    "ScoreAnswer",
    "State",
    "StateNotFoundError",
    "StoppedError",
    "TooManyTokensError",
    "UnsupportedError",
    "answer",
    "ask",
    "build_questions",
    "calibrate",
    "connect",
    "count_tokens",
    "decide",
    "evaluate",
    "get_max_tokens",
    "label_rows",
    "load",
    "read",
    "read_tasks",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module_name, names in _LAZY_EXPORTS.items():
            if name in names:
                globals()[name] = value = getattr(import_module(module_name), name)
                return value
        if name == "testing":
            return import_module("levsgl.testing")
        raise AttributeError(f"module 'levsgl' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
