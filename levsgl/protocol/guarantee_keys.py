"""Detects misspelt and misplaced guarantee keys. Ignoring one would turn the guarantee off."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

GUARANTEE_KEYS = ("x_max_error", "x_coverage", "x_per_option")
_REQUEST_KEYS = ("x_effort", "x_orders", "x_state_id")
_KEYS_BY_SPELLING = {
    "maxerror": "x_max_error",
    "maxerrorrate": "x_max_error",
    "abstain": "x_max_error",
    "coverage": "x_coverage",
    "peroption": "x_per_option",
    "perclass": "x_per_option",
    "classconditional": "x_per_option",
}
_MIN_SIMILARITY = 0.82
_MAX_KEY_LENGTH = 32


def find_guarantee_key(key: str) -> str | None:
    """Return the guarantee key that `key` equals or resembles, if there is one."""
    is_candidate = len(key) <= _MAX_KEY_LENGTH and key.lower().startswith(("x", "max"))
    return _find_similar_key(key) if is_candidate else None


@lru_cache(maxsize=256)
def _find_similar_key(key: str) -> str | None:
    spelling = re.sub("[^a-z]", "", key.lower()).removeprefix("x")
    matches = get_close_matches(spelling, _KEYS_BY_SPELLING, 1, _MIN_SIMILARITY)
    return _KEYS_BY_SPELLING[matches[0]] if matches else None


def check_top_level_keys(body: Mapping[str, Any]) -> None:
    """Raise `ValueError` if the request `body` has a guarantee key, or a misspelt key."""
    for key, value in body.items():
        if value is not None and (guarantee_key := find_guarantee_key(key)):
            raise ValueError(
                f"{key!r} has no effect at the top level of a request; "
                f"set {guarantee_key!r} in each question"
            )
        if key.startswith("x_") and len(key) <= _MAX_KEY_LENGTH and key not in _REQUEST_KEYS:
            for match in get_close_matches(key, _REQUEST_KEYS, 1, _MIN_SIMILARITY):
                raise ValueError(f"unknown key {key!r}; did you mean {match!r}?")
