"""`levsgl.connect` on a levsgl server."""

import asyncio

import pydantic
import pytest

import levsgl
from levsgl_programs import route
from levsgl_server.app import create_app
from levsgl_server.settings import ServerSettings
from tests.support.data import NOUL, QUESTIONS, STATE, assert_close, generate_prose
from tests.support.servers import serve_app, wait_until
from tests.support.stepping import StepController


@pytest.fixture
def url(tiny_decider):
    with serve_app(create_app(tiny_decider, ServerSettings(keys=("key",)))) as url:
        yield url


@pytest.fixture
def remote(url):
    with levsgl.connect(url, api_key="key") as decider:
        yield decider


def test_remote_decider_gives_the_local_results(remote, tiny_decider, colour_task_path):
    expected = tiny_decider.system_one(STATE, QUESTIONS, orders=2)
    result = remote.system_one(STATE, QUESTIONS, orders=2)
    assert_close(expected, result)
    assert result.answers["team"].x_calibration == "none"
    assert_close(expected, next(remote.map([STATE], QUESTIONS, orders=2)))
    schema = pydantic.create_model("Flags", urgent=bool)
    assert (
        asyncio.run(remote.ajudge(STATE, schema)).value == tiny_decider.judge(STATE, schema).value
    )
    assert (remote.model, remote.max_tokens) == (tiny_decider.model, tiny_decider.max_tokens)
    assert remote.count_tokens(STATE, QUESTIONS) == tiny_decider.count_tokens(STATE, QUESTIONS)
    items = levsgl.read_tasks(colour_task_path)[:10]
    assert levsgl.evaluate(remote, items).macro == pytest.approx(
        levsgl.evaluate(tiny_decider, items).macro, abs=1e-4
    )


def test_remote_errors_keep_their_types(remote, url):
    with pytest.raises(levsgl.TooManyTokensError, match="tokens"):
        remote.system_one(generate_prose(9000), NOUL)
    with pytest.raises(levsgl.UnsupportedError, match="need the engine"):
        remote.run(route, STATE, {"a": None})
    with pytest.raises(levsgl.EngineError, match="API key is invalid"):
        levsgl.connect(url, api_key="wrong")
    with pytest.raises(levsgl.UnsupportedError, match="its own model"):
        levsgl.connect(f"{url}/v1/systemone", calibration=False)


def test_timeout_drops_the_work_on_the_server(remote, tiny_decider):
    controller = StepController(tiny_decider)
    controller.block_steps()
    with pytest.raises(levsgl.DeadlineError):
        remote.system_one(generate_prose(3000), NOUL, timeout=1)
    wait_until(lambda: not controller.active_requests)
    controller.unblock_steps()
