"""The columns that hold answers, in every tabular output."""

from collections.abc import Iterable, Mapping

from levsgl.data.provenance import COLLISION_SUFFIX, PROBABILITY_SUFFIX
from levsgl.data.record import normalize_name
from levsgl.prompt.filters import format_as_line
from levsgl.protocol.request import Question
from levsgl.protocol.response import Answer, get_distribution, get_option_labels

_LABEL_TYPES = {"noul": bool, "choice": str, "score": int}
_DIGIT_COUNT = 6


class AnswerColumns:
    """The answer columns of each question, and then `error`."""

    def __init__(
        self,
        questions: Mapping[str, Question],
        input_columns: Iterable[str],
        *,
        has_all_probabilities: bool = False,
        has_yes_probability: bool = True,
    ) -> None:
        self._questions = questions
        self._suffixes = {
            name: _get_suffix_types(question, has_all_probabilities, has_yes_probability)
            for name, question in questions.items()
        }
        columns = [
            (name + suffix, kind)
            for name, suffixes in self._suffixes.items()
            for suffix, kind in suffixes.items()
        ]
        used_names = set(map(normalize_name, input_columns))
        self.types: dict[str, type] = {}
        """By column name. A name that is already in use has the collision suffix."""
        for name, kind in [*columns, ("error", str)]:
            while normalize_name(name) in used_names:
                name += COLLISION_SUFFIX
            used_names.add(normalize_name(name))
            self.types[name] = kind

    def build_cells(self, answers: Mapping[str, Answer]) -> list[object]:
        cells: list[object] = []
        for name, question in self._questions.items():
            answer = answers[name]
            probabilities = get_distribution(answer, question)
            top_probability = max(probabilities)
            values = {
                "": get_option_labels(question)[probabilities.index(top_probability)],
                PROBABILITY_SUFFIX: round(top_probability, _DIGIT_COUNT),
                ".score": round(getattr(answer, "score", 0), _DIGIT_COUNT),
                ".abstain": answer.x_abstain,
                ".set": answer.x_set and format_as_line(answer.x_set),
            }
            for option, probability in zip(
                _get_option_names(question), probabilities, strict=False
            ):
                values[f".p_{option}"] = round(probability, _DIGIT_COUNT)
            cells += map(values.__getitem__, self._suffixes[name])
        return [*cells, None]

    def build_error_cells(self, error: str) -> list[object]:
        return [*[None] * (len(self.types) - 1), error]


def _get_option_names(question: Question) -> Iterable[str]:
    return ["yes"] if question.type == "noul" else question.options


def _get_suffix_types(
    question: Question, has_all_probabilities: bool, has_yes_probability: bool
) -> dict[str, type]:
    suffixes: dict[str, type] = {"": _LABEL_TYPES[question.type], PROBABILITY_SUFFIX: float}
    if has_yes_probability if question.type == "noul" else has_all_probabilities:
        suffixes |= {f".p_{option}": float for option in _get_option_names(question)}
    optional_suffixes = (
        (".score", float, question.type == "score"),
        (".abstain", bool, question.x_max_error),
        (".set", str, question.x_coverage),
    )
    return suffixes | {suffix: kind for suffix, kind, is_enabled in optional_suffixes if is_enabled}
