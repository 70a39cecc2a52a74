"""Converts a label, as people and programs write it, to a distribution over the options."""

import math
import re

from levsgl.data.cells import format_cell
from levsgl.data.record import get_key_index, normalize_name
from levsgl.errors import RequestError
from levsgl.protocol.request import Question

# Spreadsheets write booleans in the user's language.
_TRUE_WORDS = "true yes y t 1 wahr ja vrai oui verdadero sí si vero waar verdadeiro sim sant истина"
_FALSE_WORDS = "false no n f 0 falsch nein faux non falso onwaar nee não falskt ложь"
_BOOLEANS = dict.fromkeys(_TRUE_WORDS.split(), True) | dict.fromkeys(_FALSE_WORDS.split(), False)
_NUMBER_PATTERN = re.compile(r"\d{1,15}([.,]\d{1,2}|[.]\d+)?(e[+-]?\d{1,2})?")
_MISSING_LABELS = {"na", "n/a", "#n/a", "<na>", "nan", "null", r"\n"}


def parse_boolean(text: str) -> bool | None:
    return _BOOLEANS.get(_normalize_label(text))


def is_level_number(question: Question, label: object) -> bool:
    return question.type == "score" and _normalize_label(format_cell(label)).isdecimal()


def parse_target(
    name: str, question: Question, label: object, first_level: int = 0
) -> list[float] | None:
    """Return `label`, an option or a dict of probabilities, as a distribution. None if missing."""
    if not isinstance(label, dict):
        if not (text := format_cell(label)).strip():
            return None
        option = _find_option(question, text, isinstance(label, str), first_level)
        if option is None and normalize_name(text) in _MISSING_LABELS:
            return None
        probabilities = {_require_option(name, question, text, option): 1.0}
    elif all(isinstance(p, int | float) and 0 <= p <= 1 for p in label.values()) and math.isclose(
        sum(label.values()), 1, abs_tol=0.05
    ):
        probabilities = dict.fromkeys(question.options, 0.0)
        for key, probability in label.items():
            option = _find_option(question, format_cell(key), False, 0)
            probabilities[_require_option(name, question, key, option)] += probability
    else:
        raise RequestError(f"the soft label of {name!r} must be probabilities that sum to 1")
    total = sum(probabilities.values())
    return [probabilities.get(option, 0.0) / total for option in question.options]


def _require_option(name: str, question: Question, label: object, option: str | None) -> str:
    if option is None:
        is_last_from_one = question.type == "score" and label == str(len(question.options))
        hint = "; if levels count from 1, pass --first-level 1" * is_last_from_one
        options = ", ".join(question.options)[:200]
        raise RequestError(
            f"the label {str(label)[:60]!r} is not an option of {name!r} ({options}){hint}"
        )
    return option


def _normalize_label(label: str) -> str:
    """Return `label` case-folded, or as an integer if it is one in any notation, such as `2,00`."""
    if _NUMBER_PATTERN.fullmatch(label := normalize_name(label)) and (
        (number := float(label.replace(",", "."))).is_integer()
    ):
        return str(int(number))
    return label


def _find_option(
    question: Question, label: str, can_match_description: bool, first_level: int
) -> str | None:
    """Return the key in `question.options` that `label` denotes, or None."""
    normalized_label = _normalize_label(label)
    if question.type == "noul":
        return {True: "true", False: "false", None: None}[parse_boolean(label)]
    if question.type == "choice":
        index = get_key_index(tuple(question.options))
        # A spreadsheet keeps the apostrophe with which `levsgl batch` escapes a formula.
        keys = map(index.find_key, (label, label.removeprefix("'"), normalized_label))
        return next((key for key in keys if key is not None), None)
    options = question.options
    level = str(int(normalized_label) - first_level) if normalized_label.isdecimal() else None
    level = level if level in options else None
    description_matches = [
        key
        for key, description in options.items()
        if can_match_description
        and normalize_name(str(description)).rstrip(".") == normalized_label.rstrip(".")
    ]
    if level is not None and description_matches and description_matches != [level]:
        raise RequestError(
            f"the label {label!r} is both level {level} and the text of level "
            f"{description_matches[0]}; pass --first-level 1 if levels count from 1, or use level "
            "descriptions that are not numbers"
        )
    return description_matches[0] if len(description_matches) == 1 else level
