import pytest

import levsgl
from levsgl.protocol.request import Request, parse_body
from tests.support.data import COLOUR_QUESTION


def parse_request(question_fields, request_fields):
    body = {"state": "red", "questions": {"q": COLOUR_QUESTION | question_fields}}
    return parse_body(Request, body | request_fields)


@pytest.mark.parametrize(
    "key",
    ["x_max_eror", "x_maxError", "x_max_error_rate", "x_coverge", "x_min_coverage", "x_per_class"],
)
def test_misspelt_guarantee_key_is_refused(key):
    with pytest.raises(levsgl.RequestError, match=f"unknown key '{key}'; did you mean"):
        parse_request({key: 0.05}, {})


@pytest.mark.parametrize("key", ["x_max_error", "x_coverage", "x_max_eror", "max_error"])
def test_top_level_guarantee_key_is_refused(key):
    with pytest.raises(levsgl.RequestError, match=f"'{key}' has no effect at the top level"):
        parse_request({}, {key: 0.05})


def test_per_option_without_a_guarantee_is_refused():
    with pytest.raises(levsgl.RequestError, match="x_per_option requires"):
        parse_request({"x_per_option": True}, {})


def test_unrelated_keys_are_ignored():
    extensions = dict.fromkeys(["x_note", "x_max_tokens", "x_average", "x_options", "x_error"], 1)
    assert parse_request(extensions, extensions | {"metadata": {}}) == parse_request({}, {})
