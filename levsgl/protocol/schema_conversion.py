"""Conversion of pydantic models to questions, and of results to model instances."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeAliasType, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from levsgl.errors import RequestError, SchemaError
from levsgl.protocol.request import Question, parse_questions
from levsgl.protocol.response import Result

NONE_OPTION = "none of these"
_MAX_INTEGER_COUNT = 20
_COLLECTION_TYPES: dict[object, Callable[[list[Any]], object]] = {
    list: list,
    Sequence: list,
    set: set,
    Set: set,
    frozenset: frozenset,
}


class Rubric:
    """Marks a field as a Score: `Annotated[int, Rubric("Calm", "Annoyed", "Furious")]`.

    An `int` field gets the most probable level, and a `float` field the expected level.
    """

    def __init__(self, *levels: str) -> None:
        self.levels = levels


@dataclass(frozen=True)
class Judged[Value]:
    value: Value
    """With `max_error`, None if any question abstains."""
    probabilities: dict[str, dict[Any, float]]
    """For each question, the probability of each value that it can take."""
    result: Result
    abstained: list[str] = field(default_factory=list)
    """The questions that abstain, among those that the value depends on."""


class _UnsupportedFieldError(RequestError):
    pass


class _FieldQuestion(NamedTuple):
    question: dict[str, Any]
    values: list[Any]
    """The Python value of each option."""


class _AnswerReader:
    """Reads the values of fields from a result, and records which questions it used."""

    def __init__(self, schema: type[BaseModel], result: Result) -> None:
        questions = _plan_schema(schema).questions
        self.result = result
        self.used_names: list[str] = []
        self.probabilities = {
            name: dict(zip(questions[name].values, result.get_distribution(name, x), strict=True))
            for name, x in parse_schema_questions(schema).items()
        }

    def read_value(self, name: str) -> Any:
        self.used_names.append(name)
        return max(self.probabilities[name], key=self.probabilities[name].__getitem__)

    def read_expected_level(self, name: str) -> float:
        self.used_names.append(name)
        return self.result.scores[name].score


class _Plan(NamedTuple):
    questions: dict[str, _FieldQuestion]
    read: Callable[[_AnswerReader], Any]


def build_questions(schema: type[BaseModel]) -> dict[str, dict[str, Any]]:
    """Return the questions that `judge` asks for `schema`, by field name or dotted path."""
    return {name: dict(entry.question) for name, entry in _plan_schema(schema).questions.items()}


@lru_cache(maxsize=256)
def parse_schema_questions(schema: type[BaseModel]) -> Mapping[str, Question]:
    """Return `build_questions(schema)`, validated once for all calls of `judge`."""
    return parse_questions(build_questions(schema))


def build_judged[Model: BaseModel](
    schema: type[Model], result: Result, can_abstain: bool
) -> Judged[Model | None]:
    """Return the instance of `schema` that `result`'s answers describe, with probabilities."""
    reader = _AnswerReader(schema, result)
    fields = _plan_schema(schema).read(reader)
    abstained = [name for name in reader.used_names if result.answers[name].x_abstain]
    try:
        value = None if can_abstain and abstained else schema.model_validate(fields, by_name=True)
    except ValidationError as error:
        raise SchemaError([dict(validation_error) for validation_error in error.errors()]) from None
    return Judged(value, reader.probabilities, result, abstained)


@lru_cache(maxsize=256)
def _plan_schema(schema: type[BaseModel]) -> _Plan:
    if not (isinstance(schema, type) and issubclass(schema, BaseModel)):
        raise RequestError(f"expected a pydantic model class, not {schema!r:.80}")
    return _plan_model(schema, "", "", ())


def _plan_model(
    schema: type[BaseModel], prefix: str, context: str, parents: tuple[type, ...]
) -> _Plan:
    """`context` precedes each question, so that two fields of one model type get different ones."""
    plans = {}
    for name, info in schema.model_fields.items():
        path = prefix + name
        instructions = context + (info.description or name.replace("_", " ").capitalize() + "?")
        try:
            plans[name] = _plan_field(
                path, instructions, info.annotation, info.metadata, (*parents, schema)
            )
        except _UnsupportedFieldError:
            if info.is_required():
                raise
    if not plans:
        raise _UnsupportedFieldError(f"{schema.__name__} has no field that can be judged")
    questions = {name: x for plan in plans.values() for name, x in plan.questions.items()}
    return _Plan(questions, lambda reader: {name: x.read(reader) for name, x in plans.items()})


def _plan_field(
    path: str,
    instructions: str,
    annotation: Any,
    metadata: Sequence[Any],
    parents: tuple[type, ...],
) -> _Plan:
    annotation, metadata, is_optional = _unwrap_annotation(annotation, metadata)
    origin, arguments = get_origin(annotation), get_args(annotation)
    rubric = next((item for item in metadata if isinstance(item, Rubric)), None)
    if options := _get_options(annotation, metadata if not rubric else ()):
        return _plan_choice(path, instructions, [*options, *[(NONE_OPTION, None)] * is_optional])
    if (
        origin in _COLLECTION_TYPES
        and arguments
        and (options := _get_options(*_unwrap_annotation(arguments[0], ())[:2]))
    ):
        return _plan_collection(path, instructions, options, _COLLECTION_TYPES[origin])
    if rubric and annotation in (int, float):
        question = {"type": "score", "instructions": instructions, "criteria": rubric.levels}
        read = _AnswerReader.read_value if annotation is int else _AnswerReader.read_expected_level
        entry = _FieldQuestion(question, list(range(len(rubric.levels))))
        plan = _Plan({path: entry}, lambda reader: read(reader, path))
    elif annotation is bool:
        plan = _Plan({path: _build_noul(instructions)}, lambda reader: reader.read_value(path))
    elif _is_subclass(annotation, BaseModel) and annotation not in parents:
        plan = _plan_model(annotation, f"{path}.", f"{instructions.rstrip('?.:')}: ", parents)
    else:
        raise _UnsupportedFieldError(
            f"field {path!r} cannot be judged: use bool, an Enum or a Literal, a list or set of "
            f"those two, an int with up to {_MAX_INTEGER_COUNT} values, a model, or "
            "Annotated[int, Rubric(...)]; or give it a default"
        )
    if not is_optional:
        return plan
    presence_name = f"{path}.is-present"  # No field has a hyphen in its name.
    presence_question = _build_noul(f"Does the text say anything about this: {instructions}")
    return _Plan(
        {presence_name: presence_question, **plan.questions},
        lambda reader: plan.read(reader) if reader.read_value(presence_name) else None,
    )


def _unwrap_annotation(annotation: Any, metadata: Sequence[Any]) -> tuple[Any, list[Any], bool]:
    """Return the type inside aliases, `Annotated` and `| None`, its metadata and nullability."""
    metadata, is_optional = list(metadata), False
    while True:
        origin, arguments = get_origin(annotation), get_args(annotation)
        if isinstance(annotation, TypeAliasType):
            annotation = annotation.__value__
        elif origin is Annotated:
            annotation, *items = arguments
            for item in items:
                metadata += item.metadata if isinstance(item, FieldInfo) else [item]
        elif origin in (Union, UnionType) and len(arguments) == 2 and NoneType in arguments:
            annotation, is_optional = arguments[arguments[0] is NoneType], True
        else:
            return annotation, metadata, is_optional


def _is_subclass(annotation: object, base: type) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, base)


def _get_options(annotation: Any, metadata: Sequence[Any]) -> list[tuple[str, Any]]:
    """Return the name and the value of each member of a finite type, or nothing."""
    if _is_subclass(annotation, Enum):
        return [(x.value if isinstance(x.value, str) else x.name.lower(), x) for x in annotation]
    if get_origin(annotation) is Literal:
        return [("none" if value is None else str(value), value) for value in get_args(annotation)]
    bounds = {
        name: value
        for item in metadata
        for name in ("ge", "gt", "le", "lt")
        if annotation is int and isinstance(value := getattr(item, name, None), int)
    }
    starts = [bounds[name] + (name == "gt") for name in bounds.keys() & {"ge", "gt"}]
    stops = [bounds[name] + (name == "le") for name in bounds.keys() & {"le", "lt"}]
    if starts and stops and min(stops) - max(starts) <= _MAX_INTEGER_COUNT:
        return [(str(value), value) for value in range(max(starts), min(stops))]
    return []


def _check_distinct_names(path: str, options: Sequence[tuple[str, Any]]) -> None:
    if len(dict(options)) < len(options):
        raise RequestError(f"field {path!r} has two values with the same option name")


def _plan_choice(path: str, instructions: str, options: Sequence[tuple[str, Any]]) -> _Plan:
    _check_distinct_names(path, options)
    question = {
        "type": "choice",
        "instructions": instructions,
        "criteria": dict.fromkeys(dict(options)),
    }
    entry = _FieldQuestion(question, [value for _, value in options])
    return _Plan({path: entry}, lambda reader: reader.read_value(path))


def _plan_collection(
    path: str,
    instructions: str,
    options: Sequence[tuple[str, Any]],
    create_collection: Callable[[list[Any]], object],
) -> _Plan:
    _check_distinct_names(path, options)
    return _Plan(
        {
            f"{path}.{name}": _build_noul(f'{instructions} Does "{name}" apply?')
            for name, _ in options
        },
        lambda reader: create_collection(
            [x for name, x in options if reader.read_value(f"{path}.{name}")]
        ),
    )


def _build_noul(instructions: str) -> _FieldQuestion:
    return _FieldQuestion({"type": "noul", "instructions": instructions}, [True, False])
