"""Renders chat messages as readable turns, without the ids and timestamps that they carry.

It reads the JSON forms of OpenAI's, LangChain's and pydantic-ai's messages. Each turn only appends
text, so a transcript that has grown shares its earlier tokens.
"""

from collections.abc import Iterator
from typing import Any

from levsgl.errors import UnsupportedError
from levsgl.prompt.filters import format_as_line
from levsgl.protocol.json_conversion import IMAGES_UNSUPPORTED_MESSAGE

type _Turn = tuple[str, str]
"""A speaker and a text."""

_ROLES = {"system", "developer", "user", "assistant", "tool", "function"}
# A message with any other key is the caller's own record, and is left as JSON so that none is lost.
_OPENAI_KEYS = {
    *("role", "content", "name", "id", "tool_calls", "tool_call_id", "function_call", "refusal"),
    *("annotations", "audio", "reasoning_content"),
}
_LANGCHAIN_ROLES = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant"}
_PYDANTIC_AI_ROLES = {
    "system-prompt": "system",
    "user-prompt": "user",
    "text": "assistant",
    "retry-prompt": "user",
    "retry-feedback": "user",
}
_HIDDEN_PART_TYPES = ("thinking", "redacted_thinking", "reasoning")
_VOLATILE_KEYS = {"id", "index", "timestamp", "tool_call_id", "tool_use_id", "part_kind"}


def render_transcripts(value: Any) -> Any:
    """Return the JSON `value` with each list of messages in it replaced by its text."""
    if isinstance(value, list) and value and all(map(_is_message, value)):
        return "\n".join(_format_turn(*turn) for turn in _iter_conversation(value) if turn[1])
    if isinstance(value, list):
        return list(map(render_transcripts, value))
    if not isinstance(value, dict):
        return value
    if _is_langchain_message(value) or _is_pydantic_ai_message(value):
        return render_transcripts([value])
    return {key: render_transcripts(item) for key, item in value.items()}


def _iter_conversation(messages: list[dict[str, Any]]) -> Iterator[_Turn]:
    instructions = None
    for message in messages:
        # pydantic-ai repeats its instructions in every request.
        if message.get("instructions") not in (None, instructions):
            instructions = message["instructions"]
            yield "System", format_as_line(instructions)
        yield from _iter_turns(message)


def _format_turn(speaker: str, text: str) -> str:
    # Indented, so that no line of a message can pass for another speaker's turn.
    return "\n  ".join(f"{' '.join(speaker.split())}: {text}".splitlines())


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and (
        _is_openai_message(value) or _is_langchain_message(value) or _is_pydantic_ai_message(value)
    )


def _is_openai_message(fields: dict[str, Any]) -> bool:
    return (
        str(fields.get("role")) in _ROLES
        and fields.keys() <= _OPENAI_KEYS
        and not fields.keys().isdisjoint(("content", "tool_calls", "function_call", "refusal"))
    )


def _is_langchain_message(fields: dict[str, Any]) -> bool:
    return fields.keys() >= {"type", "content", "additional_kwargs", "response_metadata"}


def _is_pydantic_ai_message(fields: dict[str, Any]) -> bool:
    parts = fields.get("parts")
    return (
        fields.get("kind") in ("request", "response")
        and isinstance(parts, list)
        and all(isinstance(part, dict) and "part_kind" in part for part in parts)
    )


def _iter_turns(message: dict[str, Any]) -> Iterator[_Turn]:
    if _is_pydantic_ai_message(message):
        yield from map(_convert_pydantic_ai_part, message["parts"])
        return
    role = str(message.get("role") or message["type"])
    role = _LANGCHAIN_ROLES.get(role, role)
    speaker = _format_speaker(role, message.get("name"))
    yield (
        speaker,
        "Error. " * (message.get("status") == "error") + _format_content(message.get("content")),
    )
    extras = message.get("additional_kwargs")
    fields = (extras if isinstance(extras, dict) else {}) | message
    yield speaker, _format_content(fields.get("refusal"))
    for key in ("tool_calls", "invalid_tool_calls", "function_call"):
        calls = fields.get(key) or []
        for call in calls if isinstance(calls, list) else [calls]:
            yield speaker, _format_call(call)


def _convert_pydantic_ai_part(part: dict[str, Any]) -> _Turn:
    kind = str(part["part_kind"])
    if kind.endswith("tool-call"):
        return "Assistant", _format_call({"name": part.get("tool_name"), "args": part.get("args")})
    if kind.endswith("tool-return"):
        return _format_speaker("tool", part.get("tool_name")), format_as_line(part.get("content"))
    if kind in _PYDANTIC_AI_ROLES:
        return _format_speaker(_PYDANTIC_AI_ROLES[kind], None), _format_content(part.get("content"))
    # The other kinds are the framework's own records, of which only a text is conversation.
    content = None if kind in _HIDDEN_PART_TYPES else part.get("content") or part.get("transcript")
    return kind.capitalize(), content if isinstance(content, str) else ""


def _format_speaker(role: str, name: object) -> str:
    return f"{role.capitalize()} ({name})" if name else role.capitalize()


def _format_call(call: object) -> str:
    if not isinstance(call, dict):
        return format_as_line(call)
    function = call["function"] if isinstance(call.get("function"), dict) else call
    if not function.get("name"):
        return f"calls {_format_fields(call)}"
    arguments: object = next(filter(None, map(function.get, ("arguments", "args", "input"))), {})
    return f"calls {function.get('name')}({format_as_line(arguments)})"


def _format_content(content: object) -> str:
    if isinstance(content, list) and content:
        return "\n".join(filter(None, map(_format_part, content)))
    return "" if content is None else format_as_line(content)


def _format_part(part: object) -> str:
    if not isinstance(part, dict):
        return format_as_line(part)
    kind = part.get("type")
    if kind in _HIDDEN_PART_TYPES:
        return ""
    if kind == "image":
        raise UnsupportedError(IMAGES_UNSUPPORTED_MESSAGE)
    if kind in ("tool_use", "tool_call"):
        return _format_call(part)
    if kind in ("text", "input_text", "output_text") and isinstance(part.get("text"), str):
        return str(part["text"])
    return _format_fields(part)


def _format_fields(fields: dict[str, Any]) -> str:
    return format_as_line({key: item for key, item in fields.items() if key not in _VOLATILE_KEYS})
