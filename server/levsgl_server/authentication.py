"""The outermost middleware: request ids, authentication, and `Host` and `Origin` checks."""

import hashlib
import hmac
import logging
import secrets
import time
import traceback
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from levsgl.errors import LevsglError
from levsgl_server.callers import Caller
from levsgl_server.errors import HttpError, build_error_response
from levsgl_server.service import DecisionService
from levsgl_server.settings import ServerSettings, is_ip_address

METRICS_PATHS = ("/metrics", "/v1/metrics")
"""Under `levsgl launch`, the first is SGLang's."""
_PUBLIC_PATHS = ("/health", "/docs", "/openapi.json")
_logger = logging.getLogger("levsgl.server")


class AuthenticationMiddleware:
    def __init__(self, app: ASGIApp, settings: ServerSettings, service: DecisionService) -> None:
        self._app = app
        self._callers, self._server_metrics = service.callers, service.metrics
        self._metrics_digest = settings.metrics_key and _hash_key(
            settings.metrics_key.strip().encode()
        )
        self._key_digests = [_hash_key(key.encode()) for key in dict.fromkeys(settings.keys)]
        self._allowed_hostnames = {
            "localhost",
            settings.host,
            *(host.lower() for host in settings.allowed_hosts),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request_id, start_time = f"req_{secrets.token_hex(16)}", time.perf_counter()
        scope["levsgl.request_id"], caller = request_id, None

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                latency_seconds = time.perf_counter() - start_time
                headers = MutableHeaders(scope=message)
                headers["x-typesafe-request-id"] = request_id
                headers.append("server-timing", f"total;dur={1000 * latency_seconds:.1f}")
                if scope["method"] != "GET":
                    _log_response(scope, message["status"], latency_seconds)
                if scope["method"] == "POST":
                    metrics = caller.metrics if caller else self._server_metrics
                    metrics.record_response(message["status"], latency_seconds)
            await send(message)

        try:
            caller = scope["levsgl.caller"] = self._authenticate_caller(
                Headers(scope=scope), scope["path"]
            )
            await self._app(scope, receive, send_with_headers)
        except Exception as error:
            if not isinstance(error, LevsglError | HttpError):
                # The message is omitted because it could contain a state.
                frames = "".join(traceback.format_tb(error.__traceback__))
                _logger.error("%s failed with %s\n%s", request_id, type(error).__name__, frames)
            await build_error_response(error)(scope, receive, send_with_headers)

    def _authenticate_caller(self, headers: Headers, path: str) -> Caller | None:
        """Return the caller for the key in `headers`. None for a public path or the metrics key."""
        if not self._key_digests:
            self._check_host_and_origin(headers)
            return self._callers[0]
        if path in _PUBLIC_PATHS:
            return None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not key.strip():
            raise HttpError(403, "authentication_error", "send an API key as Authorization: Bearer")
        request_digest = _hash_key(key.strip().encode("latin-1"))
        if self._metrics_digest and hmac.compare_digest(request_digest, self._metrics_digest):
            if path not in METRICS_PATHS:
                raise HttpError(403, "permission_error", "this key reads only /metrics")
            return None
        matches = [hmac.compare_digest(request_digest, digest) for digest in self._key_digests]
        if not any(matches):
            raise HttpError(401, "authentication_error", "the API key is invalid")
        return self._callers[matches.index(True)]

    def _check_host_and_origin(self, headers: Headers) -> None:
        """Raise `HttpError` for a cross-origin request, or a `Host` that suggests DNS rebinding."""
        host = headers.get("host", "localhost")
        try:
            hostname = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            hostname = ""
        if hostname not in self._allowed_hostnames and not is_ip_address(hostname):
            raise HttpError(403, "permission_error", "unknown Host; set a key, or --allow-host")
        if headers.get("origin", f"http://{host}") not in (f"http://{host}", f"https://{host}"):
            raise HttpError(403, "permission_error", "a cross-origin request requires an API key")


def _log_response(scope: Scope, status: int, latency_seconds: float) -> None:
    fields = {
        "request_id": scope["levsgl.request_id"],
        "method": scope["method"],
        # The route's template, because a path can hold a pinned state's id.
        "route": getattr(scope.get("route"), "path", "-"),
        "status": status,
        "latency_ms": round(1000 * latency_seconds, 1),
    }
    _logger.info("%s %s %s %d in %.0f ms", *fields.values(), extra={"fields": fields})


def _hash_key(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
