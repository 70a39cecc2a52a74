"""SGLang servers for the GPU benchmark: `levsgl launch`, and a stock server's own route."""

import sys
from importlib.util import find_spec

from typesafe_sdk import TypeSafeClient

from tests.support.servers import VENV_BIN_DIRECTORY, ServerProcess, find_free_port

COMMANDS = {
    "`levsgl launch`": [VENV_BIN_DIRECTORY / "levsgl", "launch", "--"],
    "SGLang's own `/v1/systemone`": [sys.executable, "-m", "sglang.launch_server"],
}


def iter_sglang_clients(model_directory, flags=()):
    """Yield each server's name and a `system_one` function, while only that server runs."""
    if not find_spec("sglang.srt.plugins"):
        print("SGLang's engine is not installed, so its servers are not measured.")
        return
    for name, command in COMMANDS.items():
        arguments = ["--model-path", model_directory, "--host", "127.0.0.1", *flags]
        with (
            ServerProcess([*command, *arguments], find_free_port()) as server,
            TypeSafeClient(
                base_url=server.wait_until_ready().url, api_key="none", timeout=120
            ) as client,
        ):
            yield name, client.system_one
