"""A proxy in front of a real SGLang server, which records requests and can alter its settings."""

import json

import httpx2
from starlette.requests import Request
from starlette.responses import Response


class SglangProxy:
    """An ASGI app. With `is_router` it hides `/server_info`, as sglang-router does."""

    def __init__(self, url, is_router=False):
        self._url, self._is_router = url, is_router
        self.setting_overrides = {}
        self.generate_requests = []
        """The headers and JSON body of each `/generate` call."""

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return
        request = Request(scope, receive)
        path, body = scope["path"], await request.body()
        if path == "/generate":
            self.generate_requests.append((request.headers, json.loads(body)))
        async with httpx2.AsyncClient(timeout=120) as client:
            upstream_response = await client.request(
                request.method, self._url + path, content=body, headers=dict(request.headers)
            )
        content = upstream_response.content
        if path.endswith("server_info") and self._is_router:
            content = json.dumps({"router_manager": True})
        elif path.endswith("_info"):
            content = json.dumps(upstream_response.json() | self.setting_overrides)
        # Every call then needs a new connection, as the first one after a restart does.
        response = Response(content, upstream_response.status_code, {"connection": "close"})
        await response(scope, receive, send)
