"""`levsgl compare`: replays logged requests, and measures agreement with another server."""

import json
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pydantic import ValidationError

from levsgl.data.reader import RecordReader
from levsgl.data.record import InputRecord
from levsgl.errors import DataError, EngineError, EngineUnavailableError, RequestError
from levsgl.evaluation.agreement import AgreementReport, AnswerPair
from levsgl.protocol.answer_validation import find_answer_error
from levsgl.protocol.answerer import Answerer
from levsgl.protocol.request import Effort, Request, parse_body
from levsgl.protocol.response import Result, get_distribution
from levsgl.utils.concurrency import map_in_order
from levsgl.utils.progress import print_progress_message, track_progress


@dataclass(frozen=True)
class _Replay:
    pairs: list[AnswerPair]
    latency_ms: float | None = None
    other_latency_ms: float | None = None
    error: str | None = None


def compare_traffic(
    traffic: RecordReader,
    answerer: Answerer,
    other: Answerer | None,
    *,
    effort: Effort = "high",
    orders: int = 1,
    concurrency: int = 1,
) -> AgreementReport:
    """Compare `answerer` with `other`, or without one with the responses recorded in `traffic`."""
    report, request_count = AgreementReport(), sum(1 for _ in traffic)
    replay_record = partial(_replay_record, answerer, other, effort, orders)
    with closing(map_in_order(replay_record, traffic, concurrency)) as replays:
        for replay in track_progress(replays, request_count, "requests"):
            if replay.error:
                print_progress_message(f"{traffic.path}, {replay.error}")
                report.failed_count += 1
            else:
                report.add_request(replay.pairs, replay.latency_ms, replay.other_latency_ms)
    if not report.request_count:
        raise DataError(f"no request in {traffic.path} could be compared")
    return report


def open_traffic(path: str | Path, needs_responses: bool) -> RecordReader:
    """Return a reader of the requests at `path`, after checking that it has what is needed."""
    traffic = RecordReader(path)
    required_keys = {"answers", "response"} if needs_responses else {"questions", "request"}
    if not any(required_keys & record.fields.keys() for record in traffic):
        raise DataError(
            f"{path} has no recorded responses; name a server with --against-endpoint"
            if needs_responses
            else f"{path} has no requests; each line needs a state and questions"
        )
    return traffic


def _replay_record(
    answerer: Answerer, other: Answerer | None, effort: Effort, orders: int, record: InputRecord
) -> _Replay:
    fields = record.fields
    try:
        if record.error:
            raise RequestError(record.error)
        body = fields.get("request", fields)
        if isinstance(body, dict):
            body = {
                key: body[key] for key in body.keys() & {"state", "questions", "assets", "images"}
            }
        request = parse_body(Request, body)
        questions = {name: q.remove_guarantees() for name, q in request.questions.items()}
        if other:
            other_result, other_latency_ms = _fetch_other_result(
                partial(other.system_one, request.state, questions)
            )
        else:
            other_result, other_latency_ms = _parse_recorded_result(record)
        for name, question in questions.items():
            if error := find_answer_error(question, other_result.answers.get(name)):
                raise RequestError(f"the other answer to {name!r} is invalid: {error}")
        result, latency_ms = _time_call(
            partial(answerer.system_one, request.state, questions, effort=effort, orders=orders)
        )
    except RequestError as error:
        return _Replay([], error=f"line {record.line_number}: {error}")
    pairs = [
        AnswerPair(
            record.line_number,
            name,
            request.state,
            question,
            *(get_distribution(x.answers[name], question) for x in (result, other_result)),
        )
        for name, question in questions.items()
    ]
    return _Replay(pairs, latency_ms, other_latency_ms)


def _fetch_other_result(call: Callable[[], Result]) -> tuple[Result, float | None]:
    """One bad response fails only its request, since a replay may be long or cost money."""
    try:
        return _time_call(call)
    except EngineUnavailableError:
        raise
    except EngineError as error:
        raise RequestError(str(error)) from None


def _time_call(call: Callable[[], Result]) -> tuple[Result, float | None]:
    start_time = time.perf_counter()
    return call(), 1000 * (time.perf_counter() - start_time)


def _parse_recorded_result(record: InputRecord) -> tuple[Result, float | None]:
    response, latency_ms = (
        record.fields.get("response", record.fields),
        record.fields.get("latency_ms"),
    )
    answers = response.get("answers") if isinstance(response, dict) else None
    try:
        result = Result.model_validate_json(
            json.dumps({"model": "", "usage": {}, "answers": answers})
        )
    except ValidationError:
        raise RequestError("it has no valid recorded answers") from None
    return result, latency_ms if isinstance(latency_ms, int | float) else None
