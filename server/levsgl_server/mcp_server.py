"""Decisions as tools of the Model Context Protocol."""

import re
from typing import Any

from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from levsgl import __version__
from levsgl.decider import Decider
from levsgl.errors import LevsglError, RequestError
from levsgl.prompt.filters import format_as_line
from levsgl.protocol.request import Question
from levsgl_server.service import DecisionService
from levsgl_server.settings import ServerSettings

_ASK_DESCRIPTION = """Answer typed questions about one text or JSON state, with probabilities.
A noul is yes or no, and its answer is P(yes). A choice has `criteria` that map option names to
descriptions or null. A score has `criteria` that list up to 10 levels, the lowest first."""
_STATE_SCHEMA = {
    "anyOf": [{"type": "string"}, {"type": "object"}, {"type": "array", "items": {}}],
    "description": "The text or data to judge.",
}
_QUESTIONS_SCHEMA = {
    "type": "object",
    "description": "Questions by id.",
    "additionalProperties": {
        "type": "object",
        "properties": {
            "type": {"enum": ["noul", "choice", "score"]},
            "instructions": {"type": "string"},
            "criteria": {"anyOf": [{"type": "object"}, {"type": "array", "items": {}}]},
        },
        "required": ["type", "instructions"],
    },
}
_MAX_NAME_LENGTH = 56


def create_mcp_server(service: DecisionService) -> Server[Any]:
    caller = service.callers[0]

    async def list_tools(*_: object) -> types.ListToolsResult:
        tools = [_build_tool("ask", _ASK_DESCRIPTION, questions=_QUESTIONS_SCHEMA)]
        for tool_name, (_name, question) in _get_profile_questions(caller.decider).items():
            description = f"Calibrated on labels: {format_as_line(question.wire())}"
            tools.append(_build_tool(tool_name, description))
        return types.ListToolsResult(tools=tools)

    async def call_tool(_: object, params: types.CallToolRequestParams) -> types.CallToolResult:
        body = dict(params.arguments or {})
        try:
            if params.name != "ask":
                if not (entry := _get_profile_questions(caller.decider).get(params.name)):
                    raise RequestError(f"there is no tool {params.name!r:.80}")
                body["questions"] = {entry[0]: entry[1].wire()}
            answers = (await service.answer(caller, body, "")).model_dump(mode="json")["answers"]
        except LevsglError as error:
            return types.CallToolResult(
                content=[types.TextContent(type="text", text=str(error))], is_error=True
            )
        output = answers if params.name == "ask" else next(iter(answers.values()))
        content = types.TextContent(type="text", text=format_as_line(output))
        return types.CallToolResult(content=[content], structured_content=output)

    return Server("levsgl", version=__version__, on_list_tools=list_tools, on_call_tool=call_tool)


def _build_tool(name: str, description: str, **properties: object) -> types.Tool:
    properties = {"state": _STATE_SCHEMA, **properties}
    return types.Tool(
        name=name,
        description=description,
        input_schema={"type": "object", "properties": properties, "required": list(properties)},
        annotations=types.ToolAnnotations(read_only_hint=True, open_world_hint=False),
    )


def _get_profile_questions(decider: Decider) -> dict[str, tuple[str, Question]]:
    """Return the name and the wording of each fitted question, by tool name."""
    calibrator = decider.profile and decider.profile.find_calibrator("high", 1)
    questions: dict[str, tuple[str, Question]] = {}
    for fingerprint, fit in calibrator.questions.items() if calibrator else ():
        if fit.question:
            name = f"judge_{re.sub('[^A-Za-z0-9_-]', '_', fit.name)}"[:_MAX_NAME_LENGTH]
            questions[f"{name}_{fingerprint[:6]}" if name in questions else name] = (
                fit.name,
                fit.question,
            )
    return questions


async def serve_stdio(decider: Decider, settings: ServerSettings) -> None:
    service = DecisionService(decider, settings)
    server = create_mcp_server(service)
    try:
        async with stdio_server() as (read_stream, write_stream):
            await server.run(read_stream, write_stream, server.create_initialization_options())
    finally:
        await service.close()
