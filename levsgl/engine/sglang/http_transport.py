"""A pooled HTTP connection to an SGLang server, or to sglang-router."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

import aiohttp
import orjson
from yarl import URL

from levsgl.engine.base import Prompt
from levsgl.engine.sglang.sampling import build_scoring_params
from levsgl.engine.sglang.server_info import ServerInfo
from levsgl.engine.sglang.transport import SystemOneServerError, Transport, build_request_error
from levsgl.errors import EngineError, EngineUnavailableError, get_first_line

_METADATA_TIMEOUT_SECONDS = 10.0
# sglang-router 0.3 reads the first, and its successor sgl-router the second.
_ROUTING_KEY_HEADERS = ("X-SMG-Routing-Key", "X-SGL-Routing-Key")
_CACHE_FIELDS = ("cache_salt", "routed_dp_rank")


class HttpTransport(Transport):
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        try:
            self._url = URL(url if "://" in url else f"http://{url}")
            self.name = str(self._url.with_user(None)).rstrip("/")
        except ValueError as error:
            raise EngineError(f"{url!r} is not a URL: {error}") from None
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._timeout = timeout
        self._session: aiohttp.ClientSession | None = None
        self._identity: dict[str, str | None] = {}
        self._connection_count = self._verified_connection_count = 0
        self._verification_lock = asyncio.Lock()

    async def connect(self) -> None:
        self.server_info, self._identity = await self._fetch_identity()
        self._verified_connection_count = self._connection_count

    async def generate(
        self, prompts: Sequence[Prompt], fields: Mapping[str, Any], routing_key: int
    ) -> list[dict[str, Any]]:
        input_ids, fields = _serialize_prompts(prompts), dict(fields)
        hidden_state_mode = fields.pop("return_hidden_states", None)
        body = orjson.dumps({"input_ids": input_ids, **fields})
        headers = dict.fromkeys(_ROUTING_KEY_HEADERS, f"{routing_key:x}")
        previous_info = self.server_info
        response = await self._send_request("generate", body, headers)
        if hidden_state_mode and response[0] == 200:
            # /generate cannot return the last hidden state alone. The prompts are cached by now.
            completion_fields = {key: fields[key] for key in _CACHE_FIELDS if key in fields} | {
                "prompt": input_ids,
                "max_tokens": 1,
                "return_hidden_states": hidden_state_mode,
            }
            completion = await self._send_request("v1/completions", orjson.dumps(completion_fields))
        await self._verify_identity()
        if (
            self.server_info.dp_rank_count < previous_info.dp_rank_count
            or self.server_info.preferred_sampling_params != previous_info.preferred_sampling_params
        ):
            # The request was built for the previous settings, such as the count of ranks.
            raise EngineUnavailableError(f"{self.name} restarted with other settings; retry")
        outputs: list[dict[str, Any]] = self._parse_response(*response)
        if hidden_state_mode:
            for choice in self._parse_response(*completion)["choices"]:
                outputs[choice["index"]]["meta_info"]["hidden_states"] = choice.get("hidden_states")
        return outputs

    async def tokenize(self, text: str) -> list[int]:
        # /generate rather than /tokenize, which a router lacks.
        fields = {
            "text": text,
            "sampling_params": build_scoring_params(self.server_info),
            "return_logprob": True,
            "logprob_start_len": 0,
            "token_ids_logprob": [0],
        }
        output = self._parse_response(*await self._send_request("generate", orjson.dumps(fields)))
        meta_info = (output[0] if isinstance(output, list) else output)["meta_info"]
        return [entry[1] for entry in meta_info["input_token_logprobs"]]

    async def close_session(self, session_id: str) -> None:
        await self._send_request("close_session", orjson.dumps({"session_id": session_id}))

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _fetch_identity(self) -> tuple[ServerInfo, dict[str, str | None]]:
        """Return the server's settings, and those among them that determine its logprobs."""
        model_info = await self._fetch_json("model_info", _METADATA_TIMEOUT_SECONDS)
        # This waits for the scheduler's current forward pass, so it gets the full timeout.
        settings = await self._fetch_json("server_info", self._timeout)
        # A router answers server_info for itself, and model_info for a worker.
        is_router = "model_path" not in settings
        if is_router and "model_path" not in model_info:
            raise EngineError(f"{self.name} is not an SGLang server: it does not name its model")
        server_info = ServerInfo.from_settings(model_info if is_router else settings, is_router)
        return server_info, {
            # Unlike server_info, model_info reflects a weight update.
            "model": model_info.get("model_path"),
            "tokenizer": model_info.get("tokenizer_path"),
            "revision": server_info.revision,
            "numerics": server_info.numerics,
        }

    async def _verify_identity(self) -> None:
        """Raise if the server has changed. Only a new connection can reach a restarted one."""
        connection_count = self._connection_count
        if connection_count <= self._verified_connection_count:
            return
        async with self._verification_lock:
            if connection_count > self._verified_connection_count:
                connection_count = self._connection_count
                server_info, identity = await self._fetch_identity()
                for name, expected in self._identity.items():
                    if identity[name] != expected:
                        raise EngineError(
                            f"{self.name} now serves {name} {identity[name]}, not {expected}; "
                            "connect again"
                        )
                self.server_info, self._verified_connection_count = server_info, connection_count

    async def _fetch_json(self, path: str, timeout_seconds: float) -> dict[str, Any]:
        """GET `path`, or the `get_` form that routers and older servers have. Empty if neither."""
        for candidate_path in (path, f"get_{path}"):
            status, body = await self._send_request(candidate_path, timeout_seconds=timeout_seconds)
            if status == 429 or status >= 500:
                raise EngineUnavailableError(f"{self.name} answered HTTP {status}")
            try:
                data = orjson.loads(body)
            except orjson.JSONDecodeError:
                continue
            if status == 200 and isinstance(data, dict) and data:
                return data
        return {}

    def _parse_response(self, status: int, body: bytes) -> Any:
        if status != 200:
            message = " ".join(body.decode(errors="replace").split())
            raise build_request_error(status, message or f"HTTP {status}")
        try:
            return orjson.loads(body)
        except orjson.JSONDecodeError:
            raise EngineError(f"{self.name} sent a non-finite logprob, or no JSON") from None

    async def _send_request(
        self,
        path: str,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        timeout_seconds: float | None = None,
    ) -> tuple[int, bytes]:
        """POST `body`, or GET without one. Return the response's status and body."""
        timeout_seconds = min(self._timeout, timeout_seconds or self._timeout)
        timeout = aiohttp.ClientTimeout(timeout_seconds, sock_connect=_METADATA_TIMEOUT_SECONDS)
        try:
            async with self._get_session().request(
                "POST" if body else "GET",
                self._url / path,
                data=body,
                headers={**self._headers, **(headers or {})},
                timeout=timeout,
                allow_redirects=False,
            ) as response:
                response_body = await response.read()
        except TimeoutError:
            raise EngineUnavailableError(
                f"{self.name} did not answer within {timeout_seconds:g} s"
            ) from None
        except aiohttp.ClientError as error:
            raise EngineUnavailableError(
                f"cannot reach SGLang at {self.name}: {get_first_line(error)}"
            ) from None
        if "x-typesafe-request-id" in response.headers:
            raise SystemOneServerError(
                f"{self.name} is a System One server, such as levsgl's, not SGLang; "
                "call it with typesafe-sdk or --endpoint"
            )
        if response.status in (401, 403):
            raise EngineError(f"{self.name} refused the API key; set api_key= or SGLANG_API_KEY")
        return response.status, response_body

    def _get_session(self) -> aiohttp.ClientSession:
        async def count_connection(*_: object) -> None:
            self._connection_count += 1

        if self._session is None:
            trace_config = aiohttp.TraceConfig()
            trace_config.on_connection_create_end.append(count_connection)
            # Below SGLang's 5 s keep-alive, so no request uses a connection that is closing.
            connector = aiohttp.TCPConnector(limit=256, keepalive_timeout=4)
            self._session = aiohttp.ClientSession(connector=connector, trace_configs=[trace_config])
        return self._session


def _serialize_prompts(prompts: Sequence[Prompt]) -> list[orjson.Fragment]:
    """Serialize a shared prefix once, however many prompts begin with it."""
    prefixes = {id(prefix): prefix for prefix, _ in prompts}
    serialized_prefixes = {key: orjson.dumps(prefix)[1:-1] for key, prefix in prefixes.items()}
    parts = (
        (serialized_prefixes[id(prefix)], orjson.dumps(suffix)[1:-1]) for prefix, suffix in prompts
    )
    return [orjson.Fragment(b"[%b]" % b",".join(filter(None, pair))) for pair in parts]
