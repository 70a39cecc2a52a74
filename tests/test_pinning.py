import asyncio

import pytest

import levsgl
from levsgl.pinning import apin_state
from levsgl.protocol.options import RequestOptions
from tests.support.data import NOUL, generate_prose


def count_pinned_tokens(decider):
    return sum(len(node.tokens) for node in decider.cache().nodes if node.is_pinned)


def test_apin_caches_state_until_closed(tiny_decider):
    with asyncio.run(tiny_decider.apin(generate_prose(200))) as pinned_state:
        usage = pinned_state.system_one(NOUL).usage
        assert usage.x_computed_tokens == usage.input_tokens - pinned_state.tokens
        assert count_pinned_tokens(tiny_decider) == pinned_state.tokens
    assert count_pinned_tokens(tiny_decider) == 0
    with pytest.raises(levsgl.StateNotFoundError, match="released"):
        pinned_state.system_one(NOUL)


def test_token_count_check_rejects_state_before_prefill(tiny_decider):
    def reject_state(token_count):
        raise levsgl.QuotaError(token_count)

    state = generate_prose(200)
    with pytest.raises(levsgl.QuotaError) as error_info:
        asyncio.run(apin_state(tiny_decider, state, RequestOptions(), reject_state))
    assert tiny_decider.cache().tokens == 0
    assert error_info.value.args == (tiny_decider.pin(state).tokens,)
