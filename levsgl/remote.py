"""A decider on a levsgl server, so that many processes share one model."""

import atexit
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any, NoReturn, Self

import aiohttp
import orjson

from levsgl import errors
from levsgl.calibration.calibrator import Calibrator
from levsgl.decider import Decider
from levsgl.engine.base import Engine, ScoringOutput, detach_on_fork
from levsgl.models.identity import ModelIdentity
from levsgl.program.cancellation import CancellationToken
from levsgl.program.worker_pool import WorkerPool
from levsgl.prompt.filters import format_as_line
from levsgl.protocol.options import RequestOptions
from levsgl.protocol.request import (
    Effort,
    Question,
    Questions,
    Request,
    State,
    parse_questions,
    parse_state,
)
from levsgl.protocol.response import Result
from levsgl.protocol.urls import get_base_url
from levsgl.utils.event_loop import LoopRunner
from levsgl.utils.process import check_owner_process

_ERROR_TYPES: dict[object, type[errors.LevsglError]] = {
    "max_tokens_exceeded": errors.TooManyTokensError,
    "request_too_large": errors.LimitError,
    "api_usage_error": errors.RequestError,
    "engine_unavailable": errors.EngineUnavailableError,
    "overloaded_error": errors.EngineUnavailableError,
}


def _raise_unsupported(*_: object, **__: object) -> NoReturn:
    raise errors.UnsupportedError(
        "programs, pins and profiles need the engine, which a levsgl server does not expose; use "
        "levsgl.load, or levsgl.connect with an SGLang server"
    )


class _ServerConnection(Engine):
    """An engine that scores nothing: the server takes whole requests."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self.url, self._timeout = get_base_url(url if "://" in url else f"http://{url}"), timeout
        self.description = "a levsgl server"
        self._headers = {"Authorization": f"Bearer {api_key or 'none'}"}
        self._session: aiohttp.ClientSession | None = None
        self._runner = LoopRunner("levsgl-client")
        atexit.register(self.close)

    def score(self, *_: object, **__: object) -> Future[ScoringOutput]:
        _raise_unsupported()

    def post(self, path: str, body: object) -> Future[bytes]:
        """Cancelling the future closes the connection, which drops the server's work."""
        return self._runner.submit(self._post(path, format_as_line(body).encode()))

    async def _post(self, path: str, body: bytes) -> bytes:
        self._session = self._session or aiohttp.ClientSession(
            headers={**self._headers, "Content-Type": "application/json"},
            timeout=aiohttp.ClientTimeout(self._timeout),
        )
        try:
            async with self._session.post(
                self.url + path, data=body, allow_redirects=False
            ) as response:
                content = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            reason = errors.get_first_line(error)
            raise errors.EngineUnavailableError(
                f"cannot reach the levsgl server: {reason}"
            ) from None
        if response.status != 200:
            raise _convert_error(response.status, content)
        return content

    def close(self) -> None:
        async def close_session() -> None:
            if self._session:
                await self._session.close()

        self._runner.close(close_session)
        atexit.unregister(self.close)


def _convert_error(status: int, content: bytes) -> errors.LevsglError:
    try:
        detail = orjson.loads(content)["detail"]
        if status == 422:
            return errors.SchemaError([x | {"loc": x["loc"][1:]} for x in detail])
        return _ERROR_TYPES.get(detail["error_type"], errors.EngineError)(detail["message"])
    except (ValueError, LookupError, TypeError):
        return errors.EngineError(f"the server answered HTTP {status}")


class RemoteDecider(Decider):
    """Created by `levsgl.connect`. The server's profile and policy apply."""

    engine: _ServerConnection
    run = arun = pin = apin = backend = cache = with_profile = partitioned = _raise_unsupported

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        # The base constructor takes a prompt builder, which only the server has.
        self.engine, self.worker_pool = _ServerConnection(url, api_key, timeout), WorkerPool()
        self._profile, self._is_view, self._owner_pid = None, False, os.getpid()
        detach_on_fork(self.engine)
        try:
            description = self._fetch_token_count({"state": ""})
        except errors.LevsglError as error:
            self.close()
            raise errors.EngineError(
                f"{error}; connect takes an SGLang or levsgl server and its api_key, and "
                "typesafe-sdk calls any other System One server"
            ) from None
        self.engine.max_prompt_length = description["max_tokens"]
        self.identity = ModelIdentity(
            model=description["model"], endpoint=self.engine.url, is_verified=False
        )

    def answer_request(
        self, request: Request, cancellation: CancellationToken | None = None, **_: bool
    ) -> Result:
        body = request.model_dump(exclude={"questions"})
        body["questions"] = {name: question.wire() for name, question in request.questions.items()}
        return Result.model_validate_json(self._post("/v1/systemone", body, cancellation))

    def count_tokens(self, state: State, questions: Questions | None = None) -> int:
        body = {"state": parse_state(state)}
        if questions is not None:
            body["questions"] = {name: q.wire() for name, q in parse_questions(questions).items()}
        return int(self._fetch_token_count(body)["tokens"])

    def _fetch_token_count(self, body: object) -> Any:
        return orjson.loads(self._post("/v1/tokens", body))

    def _post(
        self, path: str, body: object, cancellation: CancellationToken | None = None
    ) -> bytes:
        check_owner_process(self._owner_pid)
        return (cancellation or CancellationToken()).wait_for_result(self.engine.post(path, body))

    def _check_questions(self, questions: Mapping[str, Question], options: RequestOptions) -> None:
        pass

    def get_calibrator(self, effort: Effort = "high", orders: int = 1) -> Calibrator:
        return Calibrator()

    def has_revised_codes(self, question: Question) -> bool:
        return False

    def with_hidden_states(self, exit_depths: Iterable[int] = ()) -> Self:
        return self
