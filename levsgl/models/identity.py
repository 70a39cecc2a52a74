"""Identifies what produced a stored number, and compares two such identities."""

import re
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

# Rounding in bfloat16 moves a probability by up to 0.03, on each side of a comparison.
_PROBE_TOLERANCE = 0.06
_PRECISION_PATTERN = re.compile(r"(?:^\w+, |dtype=|quantization=)(?!auto|none)(\w+)")
_FIELD_DESCRIPTIONS = {
    "format": "the prompt format",
    "base_revision": "the base weights",
    "config_hash": "the model config",
    "adapter_config_hash": "the adapter config",
    "chat_template_hash": "the chat template",
    "tokenizer_hash": "the tokenizer",
}

type NumericsCheck = Literal["exact", "precision", "none"]
"""Compare the engine and its settings, only the dtype and quantization, or neither."""


def _is_none(value: object) -> bool:
    return value is None


class ModelIdentity(BaseModel):
    """What logprobs depend on. None means unknown: levsgl 0.1 stored only the first four fields."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, validate_by_name=True, serialize_by_alias=True
    )

    model: str
    """The name to display. It is compared only where nothing else identifies the weights."""
    revision: str | None = None
    """A Hugging Face commit, or a hash of a directory's weight files."""
    format: str | None = None
    # Unset fields are not serialized, because resume records hold a hash of a profile's JSON.
    numerics: str | None = Field(default=None, alias="engine", exclude_if=_is_none)
    base_revision: str | None = Field(default=None, exclude_if=_is_none)
    """The `revision` of an adapter's base model."""
    config_hash: str | None = Field(default=None, exclude_if=_is_none)
    adapter_config_hash: str | None = Field(default=None, exclude_if=_is_none)
    chat_template_hash: str | None = Field(default=None, exclude_if=_is_none)
    tokenizer_hash: str | None = Field(default=None, exclude_if=_is_none)
    endpoint: str | None = Field(default=None, exclude_if=_is_none)
    """The URL of a System One server, which reveals nothing else about its model."""
    is_verified: bool = Field(default=True, exclude_if=bool)
    """False for weights on a server that cannot be read from here."""
    probe_probabilities: tuple[float, ...] | None = Field(default=None, exclude_if=_is_none)
    """The answers to the fixed prompts of `weights_probe`."""
    legacy_numerics: str | None = Field(default=None, exclude=True, repr=False)
    """What levsgl 0.1 stored as `numerics` for this engine. It is never stored again."""

    @property
    def is_legacy(self) -> bool:
        """Whether it has only the fields of levsgl 0.1, so a matching identity may replace it."""
        return self.tokenizer_hash is None and self.is_verified

    @property
    def precision(self) -> str | None:
        """The dtypes and quantization in `numerics`, spelled the same for both engines."""
        return " and ".join(dict.fromkeys(_PRECISION_PATTERN.findall(self.numerics or ""))) or None


def find_mismatch(
    stored_identity: ModelIdentity,
    current_identity: ModelIdentity,
    numerics: NumericsCheck = "exact",
) -> str | None:
    """Return the first difference as "<stored value>, not <current value>", or None.

    A field that is unknown on either side is not compared.
    """
    if mismatch := _find_weights_mismatch(stored_identity, current_identity):
        return mismatch
    descriptions = dict(_FIELD_DESCRIPTIONS)
    if numerics == "precision":
        descriptions["precision"] = "the precision"
        if stored_identity.is_legacy and current_identity.precision == "int8":
            return f"the precision {stored_identity.precision or 'floating point'}, not int8"
    elif numerics == "exact" and stored_identity.numerics != current_identity.legacy_numerics:
        descriptions["numerics"] = "the engine"
    for name, description in descriptions.items():
        stored_value, current_value = (
            getattr(stored_identity, name),
            getattr(current_identity, name),
        )
        if stored_value and current_value and stored_value != current_value:
            return f"{description} {stored_value}, not {current_value}"
    if stored_identity.is_verified and current_identity.is_verified:
        return None
    if stored_identity.probe_probabilities and current_identity.probe_probabilities:
        if not are_probes_close(
            stored_identity.probe_probabilities, current_identity.probe_probabilities
        ):
            return f"{stored_identity.model}, not weights that answer the probe prompts differently"
    elif (
        numerics == "exact"
        and stored_identity.is_verified != current_identity.is_verified
        and not stored_identity.is_legacy
    ):
        return f"{_format_weights(stored_identity)}, not {_format_weights(current_identity)}"
    return None


def are_probes_close(
    first_probabilities: Sequence[float], second_probabilities: Sequence[float]
) -> bool:
    """Whether two `probe_probabilities` differ by no more than rounding."""
    return len(first_probabilities) == len(second_probabilities) and all(
        abs(a - b) <= _PROBE_TOLERANCE
        for a, b in zip(first_probabilities, second_probabilities, strict=True)
    )


def _find_weights_mismatch(
    stored_identity: ModelIdentity, current_identity: ModelIdentity
) -> str | None:
    if stored_identity.revision and current_identity.revision:
        is_match = stored_identity.revision == current_identity.revision
    elif stored_identity.endpoint or current_identity.endpoint:
        is_match = (stored_identity.endpoint, stored_identity.model) == (
            current_identity.endpoint,
            current_identity.model,
        )
    else:
        has_probes = bool(
            stored_identity.probe_probabilities and current_identity.probe_probabilities
        )
        is_decided_by_probes = has_probes and not (
            stored_identity.is_verified and current_identity.is_verified
        )
        is_match = is_decided_by_probes or stored_identity.model == current_identity.model
    return (
        None
        if is_match
        else f"{_format_weights(stored_identity)}, not {_format_weights(current_identity)}"
    )


def _format_weights(identity: ModelIdentity) -> str:
    if identity.endpoint:
        return f"{identity.model} at {identity.endpoint}"
    revision = f"@{identity.revision[:12]}" if identity.revision else ""
    return f"{identity.model}{revision}{'' if identity.is_verified else ' (unverified)'}"
