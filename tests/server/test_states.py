import re

import httpx2

from tests.support.data import (
    NOUL,
    assert_close,
    generate_prose,
)
from tests.support.http import build_request_body, parse_error, parse_result
from tests.support.servers import post_request, wait_until


def test_pinned_states_enforce_ownership_ttl_and_quota(authenticated_url, tiny_decider):
    def pin_state(key, **extra_fields):
        return post_request(
            authenticated_url, {"state": generate_prose(300), **extra_fields}, key, "/v1/states"
        )

    def ask_pinned_state(state_id, key="one"):
        return post_request(
            authenticated_url,
            {"model": "jev-latest", "x_state_id": state_id, "questions": NOUL},
            key,
        )

    def delete_state(state_id, key):
        return httpx2.delete(
            f"{authenticated_url}/v1/states/{state_id}", headers={"Authorization": f"Bearer {key}"}
        )

    state_id, second_state_id = (pin_state("one").json()["id"] for _ in range(2))
    assert re.fullmatch("state_[0-9a-f]{32}", state_id)
    assert parse_error(pin_state("one")) == (409, "quota_exceeded")
    result = parse_result(ask_pinned_state(state_id))
    assert result.usage.x_computed_tokens < 25
    assert_close(result, tiny_decider.system_one(generate_prose(300), NOUL))
    assert (
        parse_error(ask_pinned_state(state_id, "two"))
        == parse_error(delete_state(state_id, "two"))
        == (404, "not_found_error")
    )
    assert (
        post_request(authenticated_url, build_request_body(x_state_id=state_id), "one").status_code
        == 400
    )
    assert (
        delete_state(state_id, "one").status_code
        == delete_state(second_state_id, "one").status_code
        == 204
    )
    assert ask_pinned_state(state_id).status_code == 404
    expiring_state_id = pin_state("one", ttl_seconds=0.05).json()["id"]
    wait_until(lambda: not any(node.is_pinned for node in tiny_decider.cache().nodes))
    assert ask_pinned_state(expiring_state_id).status_code == 404


def test_pin_token_quota_is_separate_for_each_key(authenticated_url, tiny_decider):
    def pin_state(key, word_count):
        return post_request(
            authenticated_url, {"state": generate_prose(word_count)}, key, "/v1/states"
        ).status_code

    assert [pin_state("one", 4000), pin_state("one", 200), pin_state("two", 4000)] == [
        201,
        409,
        201,
    ]
    assert (
        post_request(
            authenticated_url, build_request_body(generate_prose(8100, 1)), "two"
        ).status_code
        == 200
    )
    assert tiny_decider.partitioned("a").prompt_builder is not tiny_decider.prompt_builder
