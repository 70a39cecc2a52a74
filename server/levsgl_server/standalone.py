"""Runs the app in a process of its own."""

import logging
import secrets
import signal
import socket
import sys
import time

import uvicorn
from starlette.types import ASGIApp

from levsgl.decider import Decider
from levsgl.errors import LevsglError
from levsgl_server.app import create_app
from levsgl_server.connections import TimeoutProtocol
from levsgl_server.settings import ServerSettings

_SDK_TIMEOUT_SECONDS = 10
_SWITCH_INTERVAL_SECONDS = 5e-5


def bind_socket(host: str, port: int) -> socket.socket:
    """Return a socket bound to `host` and `port`, so a port in use fails before a model loads."""
    # The protocol is named because asyncio turns Nagle's delay off only for sockets that say TCP.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, sys.platform != "win32")
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise LevsglError(f"cannot listen on {host}:{port}: {error}") from None
    return listener


def run_server(decider: Decider, settings: ServerSettings, listener: socket.socket) -> None:
    """Serve on `listener` until SIGTERM or SIGINT, and then finish the requests in flight."""
    app = create_app(decider, settings)
    tokens_per_second = measure_tokens_per_second(decider)
    logger = logging.getLogger("levsgl.server")
    logger.info("%s, %s", decider.model, decider.engine.description)
    logger.info(
        f"Prefills {tokens_per_second:,.0f} tokens a second. SDKs time out after "
        f"{_SDK_TIMEOUT_SECONDS} s, so set timeout= for requests above about "
        f"{round(tokens_per_second * _SDK_TIMEOUT_SECONDS, -2):,.0f} tokens."
    )
    listener.listen(2048)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    logger.info("Serving at http://%s:%d", host, listener.getsockname()[1])
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, lambda *_: app.state.service.request_reload())
    # The engine waits for the GIL after each operator, by default for 5 ms whenever another
    # thread is parsing or rendering a large request.
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    create_server(app).run([listener])


def create_server(app: ASGIApp) -> uvicorn.Server:
    # No access log: a path can hold a pinned state's id.
    config = uvicorn.Config(
        app,
        http=TimeoutProtocol,
        log_config=None,
        log_level="warning",
        access_log=False,
        timeout_keep_alive=75,
    )
    return uvicorn.Server(config)


def measure_tokens_per_second(decider: Decider) -> float:
    """Return the prefill throughput on an uncached state, after one warm-up request."""
    questions = {"q": {"type": "noul", "instructions": "Is this a number?"}}
    for state_byte_count in (8, 96):
        start_time = time.perf_counter()
        result = decider.with_profile(None).system_one(
            secrets.token_hex(state_byte_count), questions
        )
    return (result.usage.x_computed_tokens or 0) / (time.perf_counter() - start_time)
