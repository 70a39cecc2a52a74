"""A calibration profile: versioned JSON, bound to the identity of the model it was fitted on."""

import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from levsgl.calibration.calibrator import Calibrator
from levsgl.errors import CalibrationError
from levsgl.models.identity import ModelIdentity, find_mismatch
from levsgl.protocol.request import Effort
from levsgl.utils.files import read_model, write_atomically
from levsgl.utils.hashing import hash_json

SHIPPED_PROFILE_DIRECTORY = Path(__file__).with_name("profiles")


class Profile(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, validate_by_name=True, serialize_by_alias=True
    )

    version: Literal[1] = 1
    identity: ModelIdentity = Field(validation_alias="binding", serialization_alias="binding")
    calibrations: list[Calibrator]

    @classmethod
    def load(cls, path: str | Path) -> Self:
        return read_model(cls, path, "calibration profile")

    def save(self, path: str | Path) -> None:
        write_atomically(path, self.model_dump_json(indent=1, by_alias=True) + "\n")

    @cached_property
    def id(self) -> str:
        """A short hash of the JSON that `save` writes."""
        return hash_json(json.loads(self.model_dump_json()))[:12]

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Return a copy without the cached `id`, which `update` would make stale."""
        profile = super().model_copy(update=update, deep=deep)
        vars(profile).pop("id", None)
        return profile

    @property
    def depends_on_precision(self) -> bool:
        """Guarantees and heads depend on the dtype and quantization. A temperature does not."""
        return any(
            question.evidence or question.has_head or question.early_exit
            for calibrator in self.calibrations
            for question in calibrator.questions.values()
        )

    @property
    def exit_depth(self) -> int | None:
        """The depth of the exit that effort "low" reads, or else of the one that "auto" reads."""
        calibrators = sorted(self.calibrations, key=lambda calibrator: calibrator.effort != "low")
        return next(filter(None, (calibrator.exit_depth for calibrator in calibrators)), None)

    def find_mismatch(self, identity: ModelIdentity) -> str | None:
        """Return why this profile does not apply to `identity`, or None if it does."""
        return find_mismatch(
            self.identity, identity, "precision" if self.depends_on_precision else "none"
        )

    def check_identity(self, identity: ModelIdentity) -> Self:
        """Return this profile, or raise `CalibrationError` if it does not apply to `identity`."""
        if mismatch := self.find_mismatch(identity):
            raise CalibrationError(f"the calibration profile was fitted for {mismatch}")
        return self

    def find_calibrator(self, effort: Effort, orders: int) -> Calibrator | None:
        """Return the calibrator for `effort` and `orders` option orders, if there is one."""
        return next(
            (
                calibrator
                for calibrator in self.calibrations
                if (calibrator.effort, calibrator.orders) == (effort, orders)
            ),
            None,
        )


def read_shipped_profiles() -> list[Profile]:
    return [Profile.load(path) for path in sorted(SHIPPED_PROFILE_DIRECTORY.glob("*.json"))]


def find_shipped_profile(identity: ModelIdentity) -> Profile | None:
    """Return the profile in the levsgl package that applies to `identity`, if there is one."""
    profiles = read_shipped_profiles()
    return next((profile for profile in profiles if not profile.find_mismatch(identity)), None)
