"""Choose a tool, and then each of its enumerable arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import sglang as sgl
from sglang.lang.interpreter import ProgramState

import levsgl

NONE_OPTION = "none of these"


@dataclass(frozen=True)
class Tool:
    description: str
    arguments: Mapping[str, Sequence[object]] = field(default_factory=dict)
    """The values that each argument can take."""

    def __post_init__(self) -> None:
        for name, values in self.arguments.items():
            if isinstance(values, str):
                raise levsgl.RequestError(
                    f"argument {name!r} requires a list of values; got the string {values!r:.40}"
                )


@dataclass(frozen=True)
class Call:
    name: str | None
    """None if no tool fits."""
    arguments: dict[str, Any]
    probability: float
    """The product of the probabilities of the tool and of each argument."""


@sgl.function
def tool(s: ProgramState, request: levsgl.State, tools: Mapping[str, Tool]) -> Call:
    """Return the call to one of `tools` that `request` needs, in up to two waves."""
    if isinstance(tools, str):
        raise levsgl.RequestError(f"tool requires a mapping as tools; got the string {tools!r:.40}")
    levsgl.read(s, request)
    criteria = {name: spec.description for name, spec in tools.items()} | {NONE_OPTION: None}
    question = levsgl.Choice(instructions="Which tool does this request need?", criteria=criteria)
    tool_answer = cast(levsgl.ChoiceAnswer, levsgl.decide(s, {"tool": question})["tool"])
    tool_name = tool_answer.choice
    probability = tool_answer.probabilities[tool_name]
    if tool_name not in tools:
        return Call(None, {}, probability)
    argument_values = {
        name: {str(value): value for value in values}
        for name, values in tools[tool_name].arguments.items()
    }
    questions = {
        name: {
            "type": "choice",
            "instructions": f"For {tool_name}, which {name} is meant?",
            "criteria": dict.fromkeys(values_by_text),
        }
        for name, values_by_text in argument_values.items()
    }
    answers = levsgl.decide(s, questions) if questions else {}
    arguments = {}
    for name, answer in answers.items():
        assert answer.type == "choice"
        arguments[name] = argument_values[name][answer.choice]
        probability *= answer.probabilities[answer.choice]
    return Call(tool_name, arguments, probability)
