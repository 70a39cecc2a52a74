import functools

import pytest
import sglang as sgl

import levsgl
from tests.support.data import NOUL, STATE
from tests.support.scripted import build_scripted_decider


def decide_without_read(s):
    levsgl.decide(s, NOUL)


def ask_before_read(s):
    levsgl.ask(s, "q", NOUL["q"])
    levsgl.read(s, STATE)


async def read_in_coroutine(s):
    levsgl.read(s, STATE)


async def read_in_async_generator(s):
    yield levsgl.read(s, STATE)


def read_in_generator(s):
    yield levsgl.read(s, STATE)


@functools.wraps(read_in_coroutine)
def read_in_decorated_coroutine(s):
    return read_in_coroutine(s)


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        (decide_without_read, r"call levsgl\.read"),
        (ask_before_read, r"call levsgl\.read"),
        (read_in_coroutine, "plain def"),
        (read_in_async_generator, "plain def"),
        (read_in_generator, "plain def"),
        (read_in_decorated_coroutine, "plain def"),
    ],
)
def test_invalid_program_raises_before_engine_call(chat_template, body, expected_message):
    decider = build_scripted_decider(chat_template)
    with pytest.raises(levsgl.ProgramError, match=expected_message):
        decider.run(sgl.function(body))
    assert not decider.engine.batches


def test_program_may_return_generator_expression(chat_template):
    @sgl.function
    def iterate_answers(s):
        levsgl.read(s, "")
        return (answer.noul for answer in levsgl.decide(s, NOUL).values())

    assert list(build_scripted_decider(chat_template).run(iterate_answers).value) == [0.5]
