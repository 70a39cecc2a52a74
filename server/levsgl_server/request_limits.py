"""Limits on the count and size of requests, body decoding, and cancellation on disconnect."""

import asyncio
import gzip
import io
import sys
import zlib
from collections.abc import Awaitable, Callable

from fastapi import Request
from starlette.requests import ClientDisconnect

from levsgl.errors import LimitError, SchemaError, UnsupportedError
from levsgl.protocol.json_conversion import IMAGES_UNSUPPORTED_MESSAGE
from levsgl.utils.json_parsing import parse_json
from levsgl_server.capacity import CapacityShare
from levsgl_server.errors import HttpError
from levsgl_server.settings import BODY_TIMEOUT_SECONDS, MAX_BODY_BYTES, MAX_JSON_VALUES

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


_DECOMPRESSORS: dict[str, Callable[[io.BytesIO], io.BufferedIOBase]] = {
    "gzip": gzip.open,
    "x-gzip": gzip.open,
    "zstd": zstd.open,
}
_MAX_INLINE_PARSE_BYTES = 65_536


class RequestLimiter:
    """The limits of one API key."""

    def __init__(self, request_share: CapacityShare, byte_share: CapacityShare) -> None:
        self._request_share, self._byte_share = request_share, byte_share
        self._decoding_lock = asyncio.Lock()

    async def handle_request[T](
        self, request: Request, handler: Callable[[object], Awaitable[T]]
    ) -> T:
        """Return `handler`'s result for the JSON body of `request`, within the server's limits."""
        self._request_share.check_available(1)
        reserved_byte_count = 0

        def reserve_bytes(byte_count: int) -> None:
            nonlocal reserved_byte_count
            self._byte_share.acquire(byte_count)
            reserved_byte_count += byte_count

        try:
            body = await self._read_json(request, reserve_bytes)
            # Only now, so that a slow body holds nothing but its own bytes.
            self._request_share.acquire(1)
            try:
                return await _run_until_disconnect(request, handler(body))
            finally:
                self._request_share.release(1)
        except ClientDisconnect:
            raise HttpError(499, "client_closed_request", "the client disconnected") from None
        finally:
            self._byte_share.release(reserved_byte_count)

    async def _read_json(self, request: Request, reserve_bytes: Callable[[int], None]) -> object:
        if request.headers.get("content-type", "").lower().startswith("multipart/"):
            raise UnsupportedError(f"multipart bodies, {IMAGES_UNSUPPORTED_MESSAGE}")
        encoding = request.headers.get("content-encoding", "identity").strip().lower()
        if encoding != "identity" and encoding not in _DECOMPRESSORS:
            raise HttpError(415, "api_usage_error", "Content-Encoding must be gzip, x-gzip or zstd")
        body = await _read_body(request, reserve_bytes)
        if encoding == "identity" and len(body) < _MAX_INLINE_PARSE_BYTES:
            return _parse_json(body)
        async with self._decoding_lock:
            if encoding != "identity":
                body = await asyncio.to_thread(_decompress_body, body, encoding)
                reserve_bytes(len(body))
            return await asyncio.to_thread(_parse_json, body)


async def _read_body(request: Request, reserve_bytes: Callable[[int], None]) -> bytes:
    _check_body_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                _check_body_size(len(body) + len(chunk))
                reserve_bytes(len(chunk))
                body += chunk
    except TimeoutError:
        raise HttpError(
            408, "timeout_error", f"the body took over {BODY_TIMEOUT_SECONDS} s"
        ) from None
    return bytes(body)


def _decompress_body(body: bytes, encoding: str) -> bytes:
    try:
        with _DECOMPRESSORS[encoding](io.BytesIO(body)) as stream:
            decompressed_body: bytes = stream.read(MAX_BODY_BYTES + 1)
    except (OSError, EOFError, zlib.error, zstd.ZstdError):
        raise HttpError(400, "api_usage_error", f"the body is not valid {encoding}") from None
    _check_body_size(len(decompressed_body))
    return decompressed_body


def _check_body_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        limit_description = f"{MAX_BODY_BYTES >> 20} MiB, before and after decompression"
        raise HttpError(
            413, "request_too_large", f"the body is over the limit of {limit_description}"
        )


def _parse_json(body: bytes) -> object:
    # An upper bound: each value but the first follows one of these, as some text in strings does.
    if len(body) > MAX_JSON_VALUES and sum(map(body.count, b",[{")) > MAX_JSON_VALUES:
        raise LimitError(
            f"the body has over {MAX_JSON_VALUES:,} JSON values, or commas and brackets"
        )
    try:
        return parse_json(body.decode())
    except ValueError as error:
        location = getattr(error, "pos", None)
        reason = getattr(error, "msg", None) or getattr(error, "reason", error)
        validation_error = {
            "type": "json_invalid",
            "loc": [] if location is None else [location],
            "msg": f"invalid JSON: {reason}",
        }
        raise SchemaError([validation_error]) from None


async def _run_until_disconnect[T](request: Request, awaitable: Awaitable[T]) -> T:
    # Once the body has been read, the only message left to receive is the disconnect.
    handler_task, disconnect_task = (
        asyncio.ensure_future(awaitable),
        asyncio.ensure_future(request.receive()),
    )
    try:
        await asyncio.wait((handler_task, disconnect_task), return_when=asyncio.FIRST_COMPLETED)
        if not handler_task.done():
            raise ClientDisconnect
        return handler_task.result()
    finally:
        handler_task.cancel()
        disconnect_task.cancel()
