"""Real servers on loopback, started and stopped by the tests that use them."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import psutil
import pytest

from tests.support.data import REPOSITORY_ROOT

SGLANG_BIN_DIRECTORY = REPOSITORY_ROOT / ".sglang/bin"
VENV_BIN_DIRECTORY = Path(sys.executable).parent
_CPU_FLAGS = (
    "--host 127.0.0.1 --device cpu --dtype float32 --attention-backend torch_native "
    "--disable-overlap-schedule --sleep-on-idle --grammar-backend none"
)


def find_free_port():
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        return probe_socket.getsockname()[1]


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "condition was still false after timeout_seconds"
        time.sleep(0.02)
    return value


class ServerProcess:
    def __init__(self, command, port, environment=None):
        self.url = f"http://127.0.0.1:{port}"
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*map(str, command), "--port", str(port)],
            env=os.environ | (environment or {}),
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    @property
    def log(self):
        return os.pread(self._log.fileno(), 2**24, 0).decode(errors="replace")

    def wait_until_ready(self):
        def is_healthy():
            assert self.process.poll() is None, self.log[-4000:]
            time.sleep(0.2)
            with suppress(httpx2.TransportError):
                return httpx2.get(f"{self.url}/health", timeout=60).status_code == 200

        wait_until(is_healthy, 400)
        return self

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                for child in psutil.Process(self.process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def build_sglang_environment():
    if not (SGLANG_BIN_DIRECTORY / "levsgl").exists():
        pytest.skip("needs the SGLang environment that `make test` installs on Linux")
    return {
        "PYTHONPATH": str(REPOSITORY_ROOT / "tests/sglang_shim"),
        "OMP_NUM_THREADS": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{tempfile.mkdtemp()}/rendezvous",
    }


def start_sglang(
    model, *flags, launch=False, levsgl_flags=(), port=None, cache_tokens=8192, environment=None
):
    program = (
        [SGLANG_BIN_DIRECTORY / "levsgl", "launch", *levsgl_flags, "--"]
        if launch
        else [SGLANG_BIN_DIRECTORY / "python", "-m", "sglang.launch_server"]
    )
    command = [
        *program,
        "--model-path",
        model,
        *_CPU_FLAGS.split(),
        "--max-total-tokens",
        cache_tokens,
        *flags,
    ]
    return ServerProcess(
        command, port or find_free_port(), build_sglang_environment() | (environment or {})
    )


def start_levsgl(*flags, environment=None):
    return ServerProcess(
        [VENV_BIN_DIRECTORY / "levsgl", "serve", *flags], find_free_port(), environment
    )


@contextmanager
def serve_app(app):
    """Serve the ASGI `app` with uvicorn on a thread, and yield its URL."""
    from levsgl_server.standalone import bind_socket, create_server

    with bind_socket("127.0.0.1", 0) as listener:
        server = create_server(app)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_until(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(30)


def post_request(url, body, key=None, path="/v1/systemone", headers=None):
    headers = (headers or {}) | ({"Authorization": f"Bearer {key}"} if key else {})
    content = {"content": body} if isinstance(body, bytes) else {"json": body}
    return httpx2.post(url + path, headers=headers, timeout=300, **content)
