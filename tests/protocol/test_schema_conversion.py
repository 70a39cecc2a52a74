import asyncio
import json
import typing
from enum import Enum
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, create_model

import levsgl
from levsgl.protocol.schema_conversion import build_judged
from levsgl.testing import FakeDecider
from tests.support.routing import build_colour_decider, generate_colour_table


class Topic(Enum):
    PRICE = "price"
    SPEED = "speed"


type Team = Literal["billing", "shipping"]


class Customer(BaseModel):
    is_angry: bool = Field(alias="angry")
    name: str = "unknown"


class Ticket(BaseModel):
    topics: set[Topic] = Field(description="What is it about?")
    channels: list[Literal["mail", "phone"]]
    team: Team | None
    customer: Customer
    previous_customer: Customer | None = None
    stars: int = Field(ge=1, le=5)
    retries: Annotated[int, Field(gt=0, lt=4)] | None
    mood: Annotated[float, levsgl.Rubric("Calm", "Angry")] | None
    parent: "Ticket | None" = None
    notes: list[str] = []


def test_every_supported_field_is_answered_in_one_wave(tiny_decider):
    answers = {
        "topics.price": True,
        "channels.phone": 0.8,
        "team": "none of these",
        "customer.is_angry": True,
        "stars": 4,
        "retries": 3,
        "mood.is-present": True,
        "mood": {0: 0.25, 1: 0.75},
    }
    judged = asyncio.run(FakeDecider(answers, default=False).ajudge("text", Ticket))
    assert judged.value == Ticket(
        topics={Topic.PRICE},
        channels=["phone"],
        team=None,
        customer=Customer(angry=True),
        stars=4,
        retries=3,
        mood=0.75,
    )
    assert judged.probabilities["channels.phone"] == pytest.approx({True: 0.8, False: 0.2})
    result = tiny_decider.judge("text", Ticket).result
    assert len(result.trace.waves) == 1
    assert list(result.answers) == list(levsgl.build_questions(Ticket))


@pytest.mark.parametrize(
    "field", [str, int, Annotated[int, Field(ge=0, le=99)], list[str], bool | int]
)
def test_required_field_that_cannot_be_asked_is_named(field):
    inner = create_model("Inner", flag=bool, value=field)
    with pytest.raises(levsgl.RequestError, match=r"'inner\.value' cannot be judged"):
        levsgl.build_questions(create_model("Outer", inner=inner))


def test_calibrated_schema_abstains_under_max_error(chat_template):
    schema = create_model("Colour", colour=Literal["red", "blue"])
    decider = build_colour_decider(chat_template)
    with pytest.raises(levsgl.RequestError, match="never certified"):
        decider.judge("red", schema, max_error=0.1)
    items = levsgl.read_tasks(
        generate_colour_table(400), questions=levsgl.build_questions(schema), column="text"
    )
    decider = decider.with_profile(levsgl.calibrate(decider, items, certify=0.5).profile)
    assert decider.judge("red", schema, max_error=0.1).value.colour == "red"
    judged = decider.judge("unclear", schema, max_error={"colour": 0.1})
    assert (judged.value, judged.abstained) == (None, ["colour"])


def test_probabilities_are_read_by_name_in_any_order():
    schema = create_model("Routing", team=Literal["technical", "billing"])
    answer = {"type": "choice", "choice": "billing", "confidence": 0.9}
    answer["probabilities"] = {"billing": 0.95, "technical": 0.05}
    body = {"model": "other", "usage": {}, "answers": {"team": answer}}
    result = levsgl.Result.model_validate_json(json.dumps(body))
    assert build_judged(schema, result, False).value.team == "billing"


def test_two_fields_of_one_model_type_ask_different_questions():
    party = create_model("Party", angry=(bool, Field(description="Is this person angry?")))
    schema = create_model("Call", customer=party, agent=party, notes=(typing.List, []))  # noqa: UP006
    assert [question["instructions"] for question in levsgl.build_questions(schema).values()] == [
        "Customer: Is this person angry?",
        "Agent: Is this person angry?",
    ]
