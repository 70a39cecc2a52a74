"""Checks that an engine can give the outputs that a profile's heads and exits read."""

from typing import get_args

import numpy as np

from levsgl.calibration.calibrator import Calibrator
from levsgl.calibration.profile import Profile
from levsgl.engine.base import CacheScope, Engine, ScoringPrompt
from levsgl.errors import CalibrationError, RequestError, UnsupportedError
from levsgl.program.engine_answerer import EngineAnswerer
from levsgl.protocol.layer_output import HiddenState
from levsgl.protocol.request import Effort
from levsgl.utils.array_encoding import decode_array

EFFORTS: tuple[Effort, ...] = get_args(Effort)
# Profiles store this prompt's hidden state, so it must never change.
_PROBE_TEXT = "Sam wrote on Tuesday: it was fine, I suppose. Maybe next"
# Relative to the norm. One more layer moves a hidden state by 0.2 or more.
_MAX_PROBE_DISTANCE = 0.1


def check_hidden_state_support(engine: Engine, profile: Profile) -> None:
    if engine.hidden_state_error and any(c.has_heads for c in profile.calibrations):
        raise CalibrationError(
            f"the calibration profile has linear heads, but {engine.hidden_state_error}"
        )


def check_effort_support(engine: Engine, effort: Effort) -> None:
    if effort not in EFFORTS:
        raise RequestError(f"effort must be 'low', 'high' or 'auto', not {effort!r}")
    if effort not in engine.efforts:
        raise UnsupportedError(
            f"effort {effort!r} needs an early exit: a model that runs on the embedded engine's "
            "radix tree, or on SGLang its truncated export at low_url (--sglang-low)"
        )


def get_exit_depth(engine: Engine, effort: Effort, calibrator: Calibrator | None) -> int | None:
    """Return the depth of the exit that `effort` uses. Raise `RequestError` if it has none."""
    if effort == "high":
        return None
    check_effort_support(engine, effort)
    if calibrator and calibrator.exit_depth:
        return calibrator.exit_depth
    if effort == "low" and engine.trained_exit_depth:
        return engine.trained_exit_depth
    raise UnsupportedError(
        f"effort {effort!r} needs {'a trained exit or ' * (effort == 'low')}a profile that was "
        f"fitted for it: run levsgl calibrate --effort {effort} on labels"
    )


def fetch_exit_probe(answerer: EngineAnswerer, exit_depth: int) -> HiddenState:
    """Return the hidden state of a fixed prompt after `exit_depth` layers."""
    token_ids = answerer.prompt_builder.chat_template.prompt_tokenizer.encode(_PROBE_TEXT)
    prompt = ScoringPrompt(token_ids, (), token_ids[:1], return_hidden_state=True)
    output = answerer.engine.score([prompt], CacheScope("", "low", exit_depth)).result()
    return output.hidden_states[0]


def check_exit_probe(answerer: EngineAnswerer, calibrator: Calibrator) -> None:
    """Raise `CalibrationError` unless the server for low effort is the exit of `calibrator`."""
    if not (calibrator.exit_depth and calibrator.exit_probe and calibrator.has_heads):
        return
    expected = decode_array(calibrator.exit_probe, np.float16).astype(np.float32)
    actual = fetch_exit_probe(answerer, calibrator.exit_depth)
    if actual.shape != expected.shape or (
        np.linalg.norm(actual - expected) > _MAX_PROBE_DISTANCE * np.linalg.norm(expected)
    ):
        raise CalibrationError(
            f"the model at low_url is not the first {calibrator.exit_depth} layers of "
            f"{answerer.model}, which the profile reads; export it with this profile"
        )
