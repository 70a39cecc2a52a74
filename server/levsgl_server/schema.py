"""The OpenAPI schemas of the request bodies, which the routes parse without FastAPI."""

from typing import Annotated, Any

from fastapi import FastAPI
from pydantic import BaseModel, Field
from pydantic.json_schema import models_json_schema

from levsgl.protocol.request import Content, Question, Request, StateBody
from levsgl_server.decisions import DecisionsRequest
from levsgl_server.states import PinRequest

_REFERENCE_TEMPLATE = "#/components/schemas/{model}"


class SystemOneRequest(Request):
    model: str | None = Field(None, examples=["jev-latest"])
    state: Content = Field(None, examples=["I was charged twice."])  # type: ignore[assignment]
    x_state_id: str | None = Field(None, description="A pinned state, in place of `state`.")


class TokenRequest(StateBody):
    questions: dict[str, Annotated[Question, Field(discriminator="type")]] | None = Field(
        None, min_length=1, fail_fast=True
    )


class TokenResponse(BaseModel):
    model: str
    tokens: int
    max_tokens: int


def describe_json_body(schema: type[BaseModel]) -> dict[str, Any]:
    content = {
        "application/json": {"schema": {"$ref": _REFERENCE_TEMPLATE.format(model=schema.__name__)}}
    }
    return {"requestBody": {"required": True, "content": content}}


def add_body_schemas(app: FastAPI) -> None:
    models = (SystemOneRequest, PinRequest, DecisionsRequest, TokenRequest)
    _, schemas = models_json_schema(
        [(model, "validation") for model in models], ref_template=_REFERENCE_TEMPLATE
    )
    components = app.openapi()["components"]
    components["schemas"].update(schemas["$defs"])
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    app.openapi()["security"] = [{"key": []}, {}]
