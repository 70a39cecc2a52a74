"""Mounts the levsgl app in SGLang's server, ahead of SGLang's routes."""

import asyncio
import logging
from collections.abc import Mapping
from typing import Any

import orjson
from sglang.srt.entrypoints import http_server
from sglang.srt.server_args import ServerArgs
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from levsgl.engine.sglang.engine import SglangEngine
from levsgl.engine.sglang.in_process_transport import InProcessTransport
from levsgl.errors import EngineUnavailableError, LevsglError
from levsgl.loading import attach_to_sglang
from levsgl_server.app import create_app, list_models
from levsgl_server.errors import build_error_response
from levsgl_server.settings import ServerSettings, build_settings, read_environment_keys
from levsgl_server.sglang_plugin.api_keys import INTERNAL_KEY, replace_key

_MOUNTED_PATHS = ("/v1/systemone", "/v1/decisions", "/v1/tokens", "/v1/metrics")


def mount_app(server_args: ServerArgs, options: Mapping[str, Any]) -> None:
    if getattr(server_args, "tokenizer_worker_num", 1) > 1:
        raise LevsglError("levsgl launch needs one tokenizer worker; use levsgl serve --sglang URL")
    environment_keys, sglang_key = read_environment_keys(), server_args.api_key
    if environment_keys and not sglang_key:
        raise LevsglError("LEVSGL_API_KEY cannot guard this SGLang release; pass its --api-key")
    flag_keys = (sglang_key,) if sglang_key and sglang_key != INTERNAL_KEY else ()
    settings = build_settings(options, server_args.host, (*environment_keys, *flag_keys))
    http_server.app.add_middleware(
        _MountMiddleware, settings=settings, options=options, sglang_key=sglang_key
    )


class _MountMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        settings: ServerSettings,
        options: Mapping[str, Any],
        sglang_key: str | None,
    ) -> None:
        self._sglang_app, self._sglang_key = app, sglang_key
        self._settings, self._options = settings, options
        self._levsgl_app: asyncio.Future[ASGIApp] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._sglang_app(scope, receive, send)
            return
        # The engine exists once SGLang serves anything, such as its own warm-up.
        loop = asyncio.get_running_loop()
        self._levsgl_app = self._levsgl_app or loop.run_in_executor(None, self._build_app, loop)
        path, is_http = scope["path"], scope["type"] == "http"
        if is_http and (path in _MOUNTED_PATHS or path.startswith("/v1/states")):
            await (await asyncio.shield(self._levsgl_app))(scope, receive, send)
            return
        is_model_list = is_http and path == "/v1/models"
        # With an explicit --api-key, levsgl keys authorize only /v1/models of SGLang's routes.
        if self._sglang_key and (self._sglang_key == INTERNAL_KEY or is_model_list):
            scope = replace_key(scope, self._settings.keys, self._sglang_key)
        await self._sglang_app(
            scope, receive, _add_models_to_response(send) if is_model_list else send
        )

    def _build_app(self, loop: asyncio.AbstractEventLoop) -> ASGIApp:
        transport = InProcessTransport(http_server.get_global_state().tokenizer_manager)
        try:
            engine = SglangEngine({"high": transport}, loop)
            calibration = self._options["calibration"]
            decider = attach_to_sglang(
                engine,
                None,
                False if calibration == "none" else calibration,
                self._options["format"],
            )
            return create_app(decider, self._settings)
        except LevsglError as error:
            logging.getLogger("levsgl").error("levsgl cannot serve: %s", error)
            return build_error_response(EngineUnavailableError(f"levsgl cannot serve: {error}"))


def _add_models_to_response(send: Send) -> Send:
    """OpenAI clients read `data` and System One clients `models`, so the list carries both."""
    start_message: Message = {}

    async def send_merged(message: Message) -> None:
        if message["type"] == "http.response.start":
            start_message.update(message)
            return
        if start_message["status"] == 200 and message.get("body", b"").startswith(b"{"):
            model_list = orjson.loads(message["body"])
            message["body"] = orjson.dumps(model_list | list_models(model_list["data"][0]["id"]))
            MutableHeaders(scope=start_message)["content-length"] = str(len(message["body"]))
        await send(start_message)
        await send(message)

    return send_merged
