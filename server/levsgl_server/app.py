"""The routes. Each converts a JSON body to one call on the caller's decider."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import date
from functools import partial

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from levsgl import __version__
from levsgl.decider import Decider
from levsgl.errors import EngineUnavailableError
from levsgl.protocol.request import parse_body
from levsgl.protocol.response import Result
from levsgl_server import decisions
from levsgl_server.authentication import METRICS_PATHS, AuthenticationMiddleware
from levsgl_server.callers import Caller
from levsgl_server.errors import HttpError, build_error_response
from levsgl_server.health import HealthCheck
from levsgl_server.schema import (
    SystemOneRequest,
    TokenRequest,
    TokenResponse,
    add_body_schemas,
    describe_json_body,
)
from levsgl_server.service import DecisionService
from levsgl_server.settings import ServerSettings
from levsgl_server.states import PinRequest, PinResponse


def create_app(decider: Decider, settings: ServerSettings | None = None) -> FastAPI:
    """Return the ASGI app that serves `decider`. `settings` defaults to loopback with no key."""
    settings = settings or ServerSettings()
    service, health_check = DecisionService(decider, settings), HealthCheck(decider)
    models = list_models(decider.model)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await service.close()

    app = FastAPI(
        title="levsgl",
        version=__version__,
        lifespan=lifespan,
        redoc_url=None,
        redirect_slashes=False,
    )
    app.add_middleware(AuthenticationMiddleware, settings=settings, service=service)
    app.state.service = service

    @app.exception_handler(HTTPException)
    async def handle_http_exception(_: Request, error: HTTPException) -> Response:
        error_type = "not_found_error" if error.status_code == 404 else "api_usage_error"
        response = build_error_response(HttpError(error.status_code, error_type, error.detail))
        response.headers.update(error.headers or {})
        return response

    @app.post(
        "/v1/systemone",
        response_model=Result,
        openapi_extra=describe_json_body(SystemOneRequest),
        name="system_one",
    )
    async def answer_questions(request: Request) -> Response:
        """Answer typed questions about one state."""
        caller = _get_caller(request)
        answer = partial(service.answer, caller, request_id=request.scope["levsgl.request_id"])
        with caller.metrics.track_request():
            result = await caller.limiter.handle_request(request, answer)
        timing_headers = {"server-timing": f"engine;dur={1000 * result.get_engine_seconds():.1f}"}
        return Response(
            result.model_dump_json(), headers=timing_headers, media_type="application/json"
        )

    @app.post("/v1/decisions", openapi_extra=describe_json_body(decisions.DecisionsRequest))
    async def answer_decisions(request: Request) -> Response:
        """Answer the same questions in the shape of SGLang's route."""
        caller = _get_caller(request)
        run_in_worker = caller.decider.worker_pool.run_cancellable
        version = decisions.get_prompt_format_version(caller.decider.prompt_builder.format.name)

        async def answer(body: object) -> Response:
            parsed = await run_in_worker(lambda _: parse_body(decisions.DecisionsRequest, body))
            converted_body = await run_in_worker(
                lambda _: decisions.convert_request(parsed, version)
            )
            request_id = request.scope["levsgl.request_id"]
            result = await service.answer(caller, converted_body, request_id, has_label_mass=True)
            return JSONResponse(decisions.convert_result(parsed, result, version))

        with caller.metrics.track_request():
            return await caller.limiter.handle_request(request, answer)

    @app.post("/v1/tokens", openapi_extra=describe_json_body(TokenRequest))
    async def count_tokens(request: Request) -> TokenResponse:
        """Count the tokens of a state, or of its longest prompt for some questions."""
        caller = _get_caller(request)
        decider = caller.decider

        def build_response(body: object, _: object) -> TokenResponse:
            parsed = parse_body(TokenRequest, body)
            token_count = decider.count_tokens(parsed.state, parsed.questions)
            return TokenResponse(
                model=decider.model, tokens=token_count, max_tokens=decider.max_tokens
            )

        return await caller.limiter.handle_request(
            request, lambda body: decider.worker_pool.run_cancellable(partial(build_response, body))
        )

    @app.post("/v1/states", status_code=201, openapi_extra=describe_json_body(PinRequest))
    async def pin_state(request: Request) -> PinResponse:
        """Hold a state in the cache, to be named by `x_state_id`."""
        caller = _get_caller(request)

        async def add_state(body: object) -> PinResponse:
            return await caller.states.add_state(
                caller.decider,
                await caller.decider.worker_pool.run_cancellable(
                    lambda _: parse_body(PinRequest, body)
                ),
            )

        return await caller.limiter.handle_request(request, add_state)

    @app.delete("/v1/states/{state_id}", status_code=204)
    async def release_state(request: Request, state_id: str) -> None:
        _get_caller(request).states.remove_state(state_id)

    @app.get("/v1/models")
    async def get_models() -> dict[str, list[dict[str, str]]]:
        return models

    @app.get("/health")
    async def get_health() -> dict[str, str]:
        if not await health_check.is_ready():
            raise EngineUnavailableError("the engine does not answer")
        return {"status": "ready"}

    async def get_metrics(request: Request) -> Response:
        caller: Caller | None = request.scope["levsgl.caller"]
        metrics = caller.metrics if caller else service.metrics
        return Response(metrics.render_metrics(), media_type=CONTENT_TYPE_LATEST)

    for path in METRICS_PATHS:
        app.get(path, response_class=Response)(get_metrics)
    add_body_schemas(app)
    return app


def list_models(model: str) -> dict[str, list[dict[str, str]]]:
    """Return the body of `/v1/models`: `model` and its aliases."""
    descriptions = {model: "The open model that this server runs."}
    descriptions |= dict.fromkeys(("jev-latest", "jev-preview"), f"An alias of {model}.")
    current_date = date.today().isoformat()
    return {
        "models": [
            {"name": name, "description": description, "release_date": current_date}
            for name, description in descriptions.items()
        ]
    }


def _get_caller(request: Request) -> Caller:
    caller: Caller = request.scope["levsgl.caller"]
    return caller
