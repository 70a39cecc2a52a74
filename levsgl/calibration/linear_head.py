"""A linear classifier on the hidden state at the answer position, and on the label logprobs."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from levsgl.calibration.stored_model import StoredModel
from levsgl.errors import CalibrationError
from levsgl.protocol.layer_output import HiddenState
from levsgl.utils.array_encoding import decode_array


class LinearHead(StoredModel):
    logprob_weight: float
    bias: list[float] = Field(min_length=1)
    weights: str = Field(repr=False)
    """A float32 matrix of shape (option count, hidden size), in base64."""

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        _decode_weights(self.weights, len(self.bias))
        return self

    def compute_logits(
        self, logprobs: Sequence[float], hidden_state: HiddenState | None
    ) -> list[float]:
        weights = _decode_weights(self.weights, len(self.bias))
        if hidden_state is None or len(hidden_state) != weights.shape[1]:
            raise CalibrationError(
                f"the profile's linear head takes a hidden state of size {weights.shape[1]}; "
                f"got {None if hidden_state is None else len(hidden_state)}"
            )
        scores = (weights @ hidden_state.astype(np.float32)).tolist()
        return [
            self.logprob_weight * logprob + score + bias
            for logprob, score, bias in zip(logprobs, scores, self.bias, strict=True)
        ]


# Not a cached property, because pydantic would compare the array when it compares two heads.
@lru_cache(maxsize=256)
def _decode_weights(text: str, option_count: int) -> NDArray[np.float32]:
    return decode_array(text, np.float32).reshape(option_count, -1)
