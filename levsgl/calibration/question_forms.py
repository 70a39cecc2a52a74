"""Matches questions that differ only in surrounding whitespace or in a Choice's option order."""

from collections.abc import Iterator, Mapping
from itertools import permutations
from typing import Any

from levsgl.protocol.request import Question, hash_question_content, parse_questions

type QuestionContent = dict[str, Any]

_MAX_PERMUTED_OPTION_COUNT = 4
_MAX_CACHED_MATCH_COUNT = 8192


def compute_canonical_key(question: Question) -> str:
    """Return a hash that is equal for all the forms of `question`."""
    content = _strip_content(question.dump_content())
    if question.type == "choice":
        content["criteria"] = dict(sorted(content["criteria"].items()))
    return hash_question_content(content)


def get_option_indices(source: Question, target: Question) -> list[int]:
    """Return the index in `source` of each option of `target`, another form of the question."""
    indices = {name: index for index, name in enumerate(_strip_names(source.options))}
    return [indices[name] for name in _strip_names(target.options)]


class FormIndex:
    """Finds the fitted form of a question."""

    def __init__(self, forms: Mapping[str, Question], option_counts: Mapping[str, int]) -> None:
        """Both are keyed by fingerprint. `option_counts` has the fits that store no question."""
        self._forms_by_key = {compute_canonical_key(form): form for form in forms.values()}
        self._fingerprints_by_option_count: dict[int, set[str]] = {}
        for fingerprint, option_count in option_counts.items():
            self._fingerprints_by_option_count.setdefault(option_count, set()).add(fingerprint)
        self._cached_matches: dict[str, Question | None] = {}

    def find_form(self, question: Question, fingerprint: str) -> Question | None:
        """Return the fitted form of `question`, whose own `fingerprint` has no fit."""
        try:
            return self._cached_matches[fingerprint]
        except KeyError:
            form = self._forms_by_key.get(compute_canonical_key(question))
            form = form or self._recover_form(question)
        if len(self._cached_matches) >= _MAX_CACHED_MATCH_COUNT:
            self._cached_matches.clear()
        self._cached_matches[fingerprint] = form
        return form

    def _recover_form(self, question: Question) -> Question | None:
        if fingerprints := self._fingerprints_by_option_count.get(len(question.options)):
            for content in _generate_likely_forms(question):
                if hash_question_content(content) in fingerprints:
                    return parse_questions({"form": content})["form"]
        return None


def _generate_likely_forms(question: Question) -> Iterator[QuestionContent]:
    original = question.dump_content()
    stripped = _strip_content(original)
    contents = [original] if original == stripped else [original, stripped]
    if isinstance(instructions := stripped["instructions"], str):
        contents += [stripped | {"instructions": instructions + suffix} for suffix in " \n"]
    for content in contents:
        if question.type != "choice":
            yield content
            continue
        options = list(content["criteria"].items())
        is_small = len(options) <= _MAX_PERMUTED_OPTION_COUNT
        orders = permutations(options) if is_small else (options, options[::-1], sorted(options))
        yield from (content | {"criteria": dict(order)} for order in orders)


def _strip_content(content: QuestionContent) -> QuestionContent:
    criteria = content["criteria"]
    if isinstance(criteria, dict):
        criteria = dict(zip(_strip_names(criteria), map(_strip, criteria.values()), strict=True))
    else:
        criteria = list(map(_strip, criteria))
    return content | {"instructions": _strip(content["instructions"]), "criteria": criteria}


def _strip_names(options: Mapping[str, object]) -> list[str]:
    """Return the option names stripped, or unchanged if stripping would make two equal."""
    names = [name.strip() for name in options]
    return names if len(set(names)) == len(names) else list(options)


def _strip(value: object) -> object:
    return value.strip() if isinstance(value, str) else value
