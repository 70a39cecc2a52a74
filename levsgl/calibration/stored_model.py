"""The base class of the models that a profile stores."""

from pydantic import BaseModel, ConfigDict


class StoredModel(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        validate_by_name=True,
        serialize_by_alias=True,
    )
