"""Agreement between two servers on the same requests. It needs no labels."""

__lazy_modules__ = ["scipy.stats"]

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import binomtest

from levsgl.evaluation.metrics import compute_ratio_interval
from levsgl.protocol.request import Content, Question
from levsgl.protocol.response import get_option_labels

DIFFERENCE_COLUMNS = (
    "line",
    "question",
    "answer",
    "probability",
    "other answer",
    "other probability",
    "state",
)
_MAX_QUESTION_COUNT = 50


class AnswerPair(NamedTuple):
    line_number: int
    name: str
    state: Content
    question: Question
    probabilities: list[float]
    other_probabilities: list[float]

    @property
    def is_equal(self) -> bool:
        """Whether the other server has this answer first, or tied for first after rounding."""
        index = self.probabilities.index(max(self.probabilities))
        return self.other_probabilities[index] == max(self.other_probabilities)

    @property
    def distance(self) -> float:
        """The total variation distance."""
        return float(np.abs(np.subtract(self.probabilities, self.other_probabilities)).sum() / 2)


@dataclass
class AgreementReport:
    failed_count: int = 0
    """The requests that either side refused, or that were invalid."""
    _distances: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    _differences: list[AnswerPair] = field(default_factory=list)
    _request_counts: list[tuple[int, int]] = field(default_factory=list)
    """The equal answers and all the answers of each request."""
    _latencies_ms: dict[str, list[float]] = field(
        default_factory=lambda: {"levsgl": [], "other": []}
    )

    @property
    def request_count(self) -> int:
        return len(self._request_counts)

    def add_request(
        self, pairs: Sequence[AnswerPair], latency_ms: float | None, other_latency_ms: float | None
    ) -> None:
        differences = [pair for pair in pairs if not pair.is_equal]
        self._differences += differences
        self._request_counts.append((len(pairs) - len(differences), len(pairs)))
        for pair in pairs:
            self._distances[pair.name].append(pair.distance)
        for side, value in zip(self._latencies_ms, (latency_ms, other_latency_ms), strict=True):
            self._latencies_ms[side] += [] if value is None else [value]

    def get_difference_rows(self) -> list[list[object]]:
        """Return the answers that differ under `DIFFERENCE_COLUMNS`, the farthest apart first."""
        rows = []
        for pair in sorted(self._differences, key=lambda pair: -pair.distance):
            row: list[object] = [pair.line_number, pair.name]
            for probabilities in (pair.probabilities, pair.other_probabilities):
                label = get_option_labels(pair.question)[probabilities.index(max(probabilities))]
                row += label, round(max(probabilities), 3)
            rows.append([*row, pair.state])
        return rows

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that `levsgl compare --json` prints."""
        difference_counts = Counter(pair.name for pair in self._differences)
        names = sorted(self._distances, key=lambda name: -len(self._distances[name]))
        equal_counts, answer_counts = np.array(self._request_counts).T
        overall = _summarize_distances(
            list(chain(*self._distances.values())), len(self._differences)
        )
        # A request's answers are correlated, so whole requests are resampled too.
        lower, upper = compute_ratio_interval(equal_counts, answer_counts)
        overall["interval"] = min(lower, overall["interval"][0]), max(upper, overall["interval"][1])
        return {
            "requests": self.request_count,
            "failed": self.failed_count,
            "overall": overall,
            "questions": {
                name: _summarize_distances(self._distances[name], difference_counts[name])
                for name in names[:_MAX_QUESTION_COUNT]
            },
            "latency_ms": {
                side: {f"p{q}": float(np.percentile(values, q)) for q in (50, 95)}
                for side, values in self._latencies_ms.items()
                if values
            },
            "differences": [
                dict(zip(DIFFERENCE_COLUMNS, x, strict=True)) for x in self.get_difference_rows()
            ],
        }


def format_agreement(summary: dict[str, Any]) -> tuple[list[list[str]], list[str]]:
    """Return a table and its notes, given `AgreementReport.to_dict()`."""
    rows = [["question", "n", "agreement", "95%", "mean distance"]]
    for name, x in [*summary["questions"].items(), ("all", summary["overall"])]:
        interval = "{:.2f}-{:.2f}".format(*x["interval"])
        rows.append(
            [name, str(x["count"]), f"{x['agreement']:.3f}", interval, f"{x['distance']:.3f}"]
        )
    notes = [
        f"{summary['requests']:,} requests were compared, and {summary['failed']:,} could not be. "
        f"{len(summary['differences']):,} answers differ. Agreement is not accuracy."
    ]
    notes += [
        f"Latency of {side}: {x['p50']:,.0f} ms at the median, {x['p95']:,.0f} ms at p95."
        for side, x in summary["latency_ms"].items()
    ]
    return rows, notes


def _summarize_distances(distances: Sequence[float], difference_count: int) -> dict[str, Any]:
    test = binomtest(len(distances) - difference_count, len(distances))
    interval = tuple(map(float, test.proportion_ci(method="wilson")))
    return {
        "count": len(distances),
        "agreement": float(test.statistic),
        "interval": interval,
        "distance": float(np.mean(distances)),
    }
