import logging

import httpx2

from tests.support.data import (
    TICKET,
)
from tests.support.http import build_request_body, parse_error, parse_result
from tests.support.servers import post_request


def test_keys_have_separate_caches_and_metrics(authenticated_url):
    first_usage, second_usage, repeated_usage = (
        parse_result(post_request(authenticated_url, TICKET, key)).usage
        for key in ("one", "two", "one")
    )
    assert (first_usage, repeated_usage.x_computed_tokens) == (second_usage, 0)
    metrics = httpx2.get(
        f"{authenticated_url}/metrics", headers={"Authorization": "Bearer two"}
    ).text
    assert "levsgl_decisions_total 3.0" in metrics
    assert httpx2.get(f"{authenticated_url}/metrics").status_code == 403


def test_internal_error_log_omits_state_and_key(
    authenticated_url, tiny_decider, caplog, monkeypatch
):
    def raise_with_state(state):
        raise ValueError(state)

    caplog.set_level(logging.DEBUG, "levsgl")
    monkeypatch.setattr(
        type(tiny_decider.prompt_builder), "render_state", staticmethod(raise_with_state)
    )
    response = post_request(authenticated_url, build_request_body("top secret"), "two")
    assert parse_error(response) == (500, "internal_error")
    assert "ValueError" in caplog.text
    assert "top secret" not in caplog.text + response.text and "Bearer" not in caplog.text
