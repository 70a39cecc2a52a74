"""Recognises the labels that `levsgl batch` wrote, from the fields that it writes beside them."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from levsgl.data.record import normalize_name

COLLISION_SUFFIX = ".levsgl"
"""Appended to an output column's name until no other column has that name."""
PROBABILITY_SUFFIX = ".probability"
REVIEWED_SUFFIX = ".reviewed"
SUGGESTION_SUFFIX = ".suggestion"
SAMPLE_COLUMN = "review.sample"
"""Says why `levsgl review` wrote a row."""
RANDOM_SAMPLE = "random"
RANDOM_SAMPLE_PATTERN = re.compile(rf"{RANDOM_SAMPLE}(?: of ([1-9]\d{{0,8}}))?")
"""With the sample's size, which reveals deleted rows."""


def remove_collision_suffixes(column: str) -> str:
    while column.endswith(COLLISION_SUFFIX):
        column = column.removesuffix(COLLISION_SUFFIX)
    return column


def find_model_labelled_names(fields: Mapping[str, Any], label_keys: Mapping[str, str]) -> set[str]:
    """Return the questions whose labels `levsgl batch` wrote in a row, even if they were edited.

    `label_keys` maps each question's name to the key of its label.
    """
    if isinstance(labels := fields.get("labels"), dict):
        answers = fields.get("answers")
        # A person's hard labels may also sit beside a logged response, which has no `input`.
        return {
            name
            for name, key in label_keys.items()
            if isinstance(answers, dict)
            and key in answers
            and ("input" in fields or isinstance(labels.get(key), dict))
        }
    probability_keys = _find_probability_columns(tuple(fields))
    # Both cells are empty in a row that failed.
    return {
        name
        for name, key in label_keys.items()
        if key in probability_keys
        and any(fields[x] not in (None, "") for x in (key, probability_keys[key]))
    }


@lru_cache(maxsize=256)
def _find_probability_columns(columns: tuple[str, ...]) -> dict[str, str]:
    """Return the probability column of each label column that `levsgl batch` wrote.

    Each run adds a label column and a probability column. If one label column is left over, the
    one without a collision suffix was in the original input.
    """
    columns_by_name = defaultdict(list)
    for column in columns:
        columns_by_name[remove_collision_suffixes(normalize_name(column))].append(column)
    return {
        column: probability_columns[0]
        for name, label_columns in columns_by_name.items()
        if (probability_columns := columns_by_name.get(name + PROBABILITY_SUFFIX))
        for column in label_columns
        if len(label_columns) <= len(probability_columns) or normalize_name(column) != name
    }
