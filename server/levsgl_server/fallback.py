"""Sends the questions that abstain to a stronger System One server."""

import logging

import aiohttp
from pydantic import ValidationError

from levsgl.errors import EngineError
from levsgl.protocol.answer_validation import find_answer_error
from levsgl.protocol.request import Question, Request
from levsgl.protocol.response import Answer, Result
from levsgl.protocol.urls import get_base_url
from levsgl_server.settings import FallbackSettings

_logger = logging.getLogger("levsgl.server")


class Fallback:
    """Used only from the event loop."""

    def __init__(self, settings: FallbackSettings) -> None:
        self._settings, self._url = settings, f"{get_base_url(settings.url)}/v1/systemone"
        self._session: aiohttp.ClientSession | None = None

    async def replace_abstentions(self, request: Request, result: Result) -> Result:
        """Return `result` with the other server's answers, or unchanged if that server fails."""
        questions = {
            name: request.questions[name].remove_guarantees()
            for name, answer in result.answers.items()
            if answer.x_abstain
        }
        if not questions:
            return result
        try:
            other = await self._fetch_result(request, questions)
        except (aiohttp.ClientError, TimeoutError, ValidationError, EngineError) as error:
            # Other messages could quote a state.
            reason = error if isinstance(error, EngineError) else type(error).__name__
            _logger.warning("the fallback failed, so its questions stay abstained: %s", reason)
            return result
        answers: dict[str, Answer] = {
            name: answer.model_copy(
                update={
                    "x_fallback": other.model,
                    "x_abstain": False,
                    "x_calibration": None,
                    "x_set": result.answers[name].x_set,
                    "x_per_option": result.answers[name].x_per_option,
                }
            )
            for name in questions
            if not (answer := other.answers[name]).x_abstain
        }
        return result.replace_answers(answers)

    async def _fetch_result(self, request: Request, questions: dict[str, Question]) -> Result:
        settings = self._settings
        self._session = self._session or aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(settings.timeout_seconds),
            headers={
                "Authorization": f"Bearer {settings.key or 'none'}",
            },
        )
        wire_questions = {name: question.wire() for name, question in questions.items()}
        body = {"model": settings.model, "state": request.state, "questions": wire_questions}
        async with self._session.post(self._url, json=body, allow_redirects=False) as response:
            if response.status != 200:
                raise EngineError(f"HTTP {response.status}")
            result = Result.model_validate_json(await response.read())
        if any(find_answer_error(q, result.answers.get(name)) for name, q in questions.items()):
            raise EngineError("an answer is missing or invalid")
        return result

    async def close(self) -> None:
        if self._session:
            await self._session.close()
