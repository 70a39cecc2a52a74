"""Forking, and the pickling that sends results and errors between processes."""

import pickle
import subprocess
import sys

import pytest
from starlette.responses import JSONResponse

from levsgl import errors
from levsgl_server.errors import HttpError
from tests.support.data import QUESTIONS, REPOSITORY_ROOT
from tests.support.servers import serve_app

FORK_SCRIPT = """
import asyncio, os, signal, sys
import levsgl
from levsgl.decider import Decider
from levsgl.engine.sglang.engine import SglangEngine
from levsgl.engine.sglang.http_transport import HttpTransport
from levsgl_programs import verify
from tests.support.data import NOUL

decider = levsgl.load(sys.argv[1], calibration=False, device="cpu")
asyncio.run(decider.asystem_one("a", NOUL))
pinned, backend = decider.pin("a state"), decider.backend()
engine = SglangEngine({"high": HttpTransport(sys.argv[2], None, 20)})
sglang_decider = Decider(engine, decider.prompt_builder, decider.identity)
engine.fetch_server_info()

if not (child_pid := os.fork()):
    signal.alarm(60)
    for call in (
        lambda: decider.system_one("a", NOUL),
        lambda: sglang_decider.system_one("a", NOUL),
        lambda: asyncio.run(decider.asystem_one("a", NOUL)),
        lambda: list(decider.map(["a"], NOUL)),
        lambda: decider.with_profile(None).run(verify, "a", ["b"]),
        lambda: decider.pin("a"),
        lambda: pinned.system_one(NOUL),
        lambda: backend.select_batch([]),
        decider.cache,
    ):
        try:
            call()
        except levsgl.EngineError as error:
            assert "forked child" in str(error)
        else:
            sys.exit("no error")
    pinned.close(), decider.close(), sglang_decider.close()
    sys.exit(0)
assert os.waitpid(child_pid, 0)[1] == 0
pinned.system_one(NOUL)
engine.fetch_server_info()
"""


def test_forked_child_raises_and_exits_without_affecting_parent(tiny_model_directory):
    async def serve_model_info(scope, receive, send):
        if scope["type"] == "http":
            await JSONResponse({"model_path": "model", "tokenizer_path": "model"})(
                scope, receive, send
            )

    with serve_app(serve_model_info) as url:
        command = [sys.executable, "-c", FORK_SCRIPT, tiny_model_directory(), url]
        process = subprocess.run(
            command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, timeout=180
        )
    assert process.returncode == 0, process.stderr
    assert "Traceback" not in process.stderr and "Unclosed" not in process.stderr


def create_error(error_class):
    if error_class is errors.SchemaError:
        return error_class([{"loc": ("state",), "msg": "Field required", "type": "missing"}] * 2)
    return (
        error_class(404, "not_found", "text") if error_class is HttpError else error_class("text")
    )


@pytest.mark.parametrize(
    "error_class",
    [
        HttpError,
        *(
            value
            for value in vars(errors).values()
            if isinstance(value, type) and issubclass(value, Exception)
        ),
    ],
)
def test_error_survives_pickling(error_class):
    error = create_error(error_class)
    error.add_note("note")
    restored = pickle.loads(pickle.dumps(error))
    assert (type(restored), str(restored), vars(restored)) == (error_class, str(error), vars(error))


def test_result_trace_and_cache_view_survive_pickling(tiny_decider):
    result = tiny_decider.system_one("Café 日本語 🙂 <|im_end|>  x", QUESTIONS, orders=2)
    data = pickle.dumps(result)
    assert len(data) < 20_000
    restored = pickle.loads(pickle.dumps(pickle.loads(data)))
    assert restored == result
    assert (
        restored.get_layer_outputs("team")[-1].logprobs
        == result.get_layer_outputs("team")[-1].logprobs
    )
    prompts = [restored.trace.prompt(branch) for branch in restored.trace.branches]
    assert prompts == [result.trace.prompt(branch) for branch in result.trace.branches]
    assert "Café 日本語 🙂" in prompts[0]
    assert restored.trace._repr_html_() == result.trace._repr_html_()
    cache_view = tiny_decider.cache()
    assert pickle.loads(pickle.dumps(cache_view))._repr_html_() == cache_view._repr_html_()
