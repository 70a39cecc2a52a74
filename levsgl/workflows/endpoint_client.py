"""A client for any System One server, with the `Answerer` interface of a decider."""

import threading
import time
from collections.abc import Iterable
from typing import Any, Self

import typesafe_sdk

from levsgl.errors import EngineError, EngineUnavailableError, RequestError, get_first_line
from levsgl.models.identity import ModelIdentity
from levsgl.protocol.answer_validation import find_answer_error
from levsgl.protocol.request import Effort, Question, Questions, parse_questions
from levsgl.protocol.response import Result
from levsgl.protocol.urls import get_base_url
from levsgl.utils.progress import print_progress_message
from levsgl.workflows.rate_limiter import RateLimiter

_INVALID_REQUEST_STATUSES = {400, 413, 422}
_RATE_LIMIT_STATUSES = {429, 529}
_DEFAULT_RETRY_DELAY_SECONDS = 1.0
_MIN_REPORTED_DELAY_SECONDS = 5.0


class EndpointClient:
    profile = None
    """The server applies its own calibration."""

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        model: str = "jev-latest",
        timeout: float = 600.0,
    ) -> None:
        self.url = get_base_url(url)
        self.model = model
        self._timeout, self._rate_limiter = timeout, RateLimiter()
        self._served_model: str | None = None
        self._lock = threading.Lock()
        # The SDK retries each request alone, so it cannot slow down the other threads.
        retried_statuses = typesafe_sdk.RetryPolicy().http_statuses - _RATE_LIMIT_STATUSES
        try:
            # A key is always given, or the SDK would send the hosted API's to another host.
            self._client = typesafe_sdk.TypeSafeClient(
                base_url=self.url,
                api_key=api_key or "none",
                model=model,
                timeout=timeout,
                retry=typesafe_sdk.RetryPolicy(http_statuses=retried_statuses),
                compression=False,  # SGLang's own route refuses zstd.
            )
        except typesafe_sdk.TypeSafeError as error:
            raise EngineError(f"{url}: {get_first_line(error)}") from None

    @property
    def identity(self) -> ModelIdentity:
        """The requested model and, after the first response, the model that serves it."""
        return ModelIdentity.model_validate(
            {
                "model": self.model,
                "endpoint": self.url,
                "is_verified": False,
                "numerics": self._served_model and f"serving {self._served_model}",
            }
        )

    def has_revised_codes(self, question: Question) -> bool:
        return False

    def with_hidden_states(self, exit_depths: Iterable[int] = ()) -> Self:
        return self

    def get_calibrator(self, effort: Effort = "high", orders: int = 1) -> None:
        return None

    def system_one(
        self, state: Any, questions: Questions, *, effort: Effort = "high", orders: int = 1
    ) -> Result:
        parsed_questions = parse_questions(questions)
        wire_questions = {name: question.wire() for name, question in parsed_questions.items()}
        extra_body: dict[str, str | int] = (
            {} if (effort, orders) == ("high", 1) else {"x_effort": effort, "x_orders": orders}
        )
        try:
            result = self._send_request(state, wire_questions, extra_body)
        except typesafe_sdk.TypeSafeAPIConnectionError as error:
            raise EngineUnavailableError(
                f"cannot reach {self.url}: {get_first_line(error)}"
            ) from None
        except typesafe_sdk.TypeSafeError as error:
            reason = get_first_line(error)
            if isinstance(error, typesafe_sdk.TypeSafeAPIError) and (
                error.status in _INVALID_REQUEST_STATUSES
            ):
                raise RequestError(f"{self.url} refused the request: {reason}") from None
            raise EngineError(f"{self.url} failed: {reason}") from None
        self._check_served_model(result)
        for name, question in parsed_questions.items():
            if answer_error := find_answer_error(question, result.answers.get(name)):
                raise EngineError(f"{self.url} gave an invalid answer to {name!r}: {answer_error}")
        return result

    def _send_request(
        self, state: Any, wire_questions: Any, extra_body: dict[str, str | int]
    ) -> Result:
        """Retry under a rate limit, until no request has been accepted for `timeout` seconds."""
        start_time = time.monotonic()
        while True:
            request_time = self._rate_limiter.acquire()
            try:
                result = self._client.system_one(
                    state, wire_questions, response_model=Result, extra_body=extra_body
                )
            except typesafe_sdk.TypeSafeAPIError as error:
                if error.status not in _RATE_LIMIT_STATUSES:
                    raise
                delay_seconds = _get_retry_delay_seconds(error)
                deadline = max(start_time, self._rate_limiter.last_success_time) + self._timeout
                if time.monotonic() + delay_seconds > deadline:
                    raise EngineUnavailableError(
                        f"{self.url} accepts no request within {self._timeout:g} s; run again "
                        f"later: {get_first_line(error)}"
                    ) from None
                is_new_rejection = self._rate_limiter.record_rejection(request_time, delay_seconds)
                if is_new_rejection and delay_seconds >= _MIN_REPORTED_DELAY_SECONDS:
                    print_progress_message(
                        f"{self.url} is limiting requests; waiting {delay_seconds:.0f} s"
                    )
            else:
                self._rate_limiter.record_success()
                return result

    def _check_served_model(self, result: Result) -> None:
        """Raise unless `result` names the same model and profile as the first response."""
        fields = result.model_dump(include={"model", "x_profile_id"}, exclude_none=True)
        served_model = " with the profile ".join(fields.values())
        with self._lock:
            if self._served_model is None:
                self._served_model = served_model
        if served_model != self._served_model:
            raise EngineError(
                f"the model at {self.url} changed during the run, "
                f"from {self._served_model} to {served_model}"
            )

    def close(self) -> None:
        self._rate_limiter.close()
        self._client.close()


def _get_retry_delay_seconds(error: typesafe_sdk.TypeSafeAPIError) -> float:
    # This class parses `retry-after` and `retry-after-ms`, whatever the status.
    delay_ms = typesafe_sdk.TypeSafeRateLimitError(error.status, None, error.headers).retry_after_ms
    return _DEFAULT_RETRY_DELAY_SECONDS if delay_ms is None else delay_ms / 1000
