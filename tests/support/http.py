"""Builds request bodies, and parses the responses of a levsgl server."""

import re

import levsgl
from tests.support.data import (
    NOUL,
    STATE,
)


def build_request_body(state=STATE, questions=NOUL, **extra_fields):
    return {"model": "jev-latest", "state": state, "questions": questions, **extra_fields}


def parse_result(response):
    assert response.status_code == 200, response.text
    return levsgl.Result.model_validate_json(response.content)


def parse_error(response):
    assert re.fullmatch("req_[0-9a-f]{32}", response.headers["x-typesafe-request-id"])
    detail = response.json()["detail"]
    return response.status_code, detail["error_type"] if isinstance(detail, dict) else detail[0][
        "type"
    ]
