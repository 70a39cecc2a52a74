"""Latency and throughput of a decider or an endpoint, on cold states."""

import random
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from levsgl.data.reader import RecordReader
from levsgl.errors import DataError, RequestError
from levsgl.protocol.answerer import Answerer
from levsgl.protocol.request import Content, Effort, Request, parse_body
from levsgl.protocol.response import Result
from levsgl.utils.concurrency import map_in_order
from levsgl.utils.progress import track_progress

_WORDS = "order parcel invoice account refund delay password card plan team report error".split()  # noqa: SIM905


@dataclass(frozen=True)
class LatencyMeasurement:
    """One workload's measurements. `questions` and the token counts are means per request."""

    name: str
    questions: float
    p50_ms: float
    p95_ms: float
    p99_ms: float
    decisions_per_second: float
    input_tokens: float
    computed_tokens: float | None
    """None if the server does not report `x_computed_tokens`."""
    saving: float | None = None
    """The speedup over sending each question as a separate request on a cold cache."""


def read_requests(path: str | Path, request_count: int) -> list[Request]:
    """Return `request_count` requests from the file at `path`, repeating them if necessary."""
    requests = []
    for record in islice(RecordReader(path), request_count):
        try:
            if record.error:
                raise RequestError(record.error)
            requests.append(parse_body(Request, record.fields))
        except RequestError as error:
            raise DataError(f"{path}, line {record.line_number}: {error}") from None
    return list(islice(cycle(requests), request_count))


def add_random_prefix(state: Content) -> Content:
    """Return `state` with a random first word, so that it misses every cache."""
    word = "".join(secrets.choice("bcdfghjklmnpqrstvwxz") for _ in range(6))
    if isinstance(state, str):
        return f"{word} {state}"
    return [word, *state] if isinstance(state, list) else {word: 0, **state}


def measure_requests(
    answerer: Answerer,
    name: str,
    requests: Sequence[Request],
    concurrency: int = 1,
    effort: Effort = "high",
) -> LatencyMeasurement:
    """Time `requests` on cold states, `concurrency` at a time, after one warm-up request."""

    def time_request(request: Request) -> tuple[float, Result]:
        state, start_time = add_random_prefix(request.state), time.perf_counter()
        result = answerer.system_one(state, request.questions, effort=effort)
        return time.perf_counter() - start_time, result

    time_request(_generate_request(1, 8, 0))
    start_time = time.perf_counter()
    latencies_seconds, results = zip(
        *track_progress(
            map_in_order(time_request, requests, concurrency), len(requests), "requests"
        ),
        strict=True,
    )
    elapsed_seconds, decision_count = (
        time.perf_counter() - start_time,
        sum(len(result.answers) for result in results),
    )
    p50, p95, p99 = (1000 * np.quantile(latencies_seconds, (0.5, 0.95, 0.99))).tolist()
    computed_token_counts = [result.usage.x_computed_tokens for result in results]
    return LatencyMeasurement(
        name,
        decision_count / len(results),
        p50,
        p95,
        p99,
        decision_count / elapsed_seconds,
        float(np.mean([result.usage.input_tokens or 0 for result in results])),
        None if None in computed_token_counts else float(np.mean(computed_token_counts)),
    )


def sweep_request_sizes(
    answerer: Answerer,
    questions: Sequence[int] = (1, 8, 32),
    words: Sequence[int] = (100, 400),
    repeats: int = 3,
    concurrency: int = 1,
    effort: Effort = "high",
) -> list[LatencyMeasurement]:
    """Time `repeats` requests for each count in `questions` and each state size in `words`.

    A request with one question is always timed, as the baseline of `LatencyMeasurement.saving`.
    """
    timings = []
    for word_count in words:
        size_timings = [
            measure_requests(
                answerer,
                f"{word_count} words",
                [_generate_request(question_count, word_count, seed) for seed in range(repeats)],
                concurrency,
                effort,
            )
            for question_count in sorted({1, *questions})
        ]
        timings += [
            replace(timing, saving=timing.questions * size_timings[0].p50_ms / timing.p50_ms)
            for timing in size_timings
        ]
    return timings


def build_timing_rows(timings: Sequence[LatencyMeasurement]) -> list[list[str]]:
    """Return `timings` as rows of table cells, after a header row."""
    rows = [
        [
            "state",
            "questions",
            "p50 ms",
            "p95 ms",
            "p99 ms",
            "decisions/s",
            "tokens in",
            "computed",
            "vs singly",
        ]
    ]
    for timing in timings:
        integer_cells = [
            f"{value:,.0f}"
            for value in (timing.questions, timing.p50_ms, timing.p95_ms, timing.p99_ms)
        ]
        computed_tokens = "" if timing.computed_tokens is None else f"{timing.computed_tokens:,.0f}"
        speedup = f"{timing.saving:.1f}×" if timing.saving else ""
        rows.append(
            [
                timing.name,
                *integer_cells,
                f"{timing.decisions_per_second:,.1f}",
                f"{timing.input_tokens:,.0f}",
                computed_tokens,
                speedup,
            ]
        )
    return rows


def _generate_request(question_count: int, word_count: int, seed: int) -> Request:
    generator = random.Random(seed)
    nouls = {
        f"q{index}": {
            "type": "noul",
            "instructions": f"Is the {generator.choice(_WORDS)} named {index + 1} times?",
        }
        for index in range(question_count)
    }
    return parse_body(
        Request, {"state": " ".join(generator.choices(_WORDS, k=word_count)), "questions": nouls}
    )
