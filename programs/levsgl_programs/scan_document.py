"""Answer yes-or-no questions about a text of any length, in overlapping windows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import batched
from typing import Any, Literal, NamedTuple

import sglang as sgl
from sglang.lang.interpreter import ProgramState

import levsgl
from levsgl_programs.sentences import split_sentences

type Combination = Literal["any", "all"]

_MAX_WAVE_TOKENS = 65_536
_OVERLAP_FRACTION = 0.125
# Sentences are counted one by one, which is not exactly their count when joined.
_MAX_CONTEXT_FRACTION = 0.9


class Window(NamedTuple):
    start: int
    end: int
    """Character offsets in the text."""
    probability: float
    """P(yes) for this window alone."""


@dataclass(frozen=True)
class Finding:
    answer: bool
    probability: float
    """The highest of the windows' for "any", and the lowest for "all". It is not calibrated."""
    evidence: list[Window]
    """The windows that say yes for "any", or no for "all", the most certain first."""
    windows: list[Window]
    """Every window, in the order of the text."""


@sgl.function
def scan_document(
    s: ProgramState,
    text: str,
    questions: Mapping[str, Any],
    combine: Combination | Mapping[str, Combination] = "any",
    window_tokens: int = 128,
    threshold: float = 0.5,
) -> dict[str, Finding]:
    """Return a finding for each Noul of `questions`. `combine` may be given by question name.

    A window says yes if its probability is at least `threshold`. Windows are short by default,
    because a small model overlooks one sentence among hundreds of other tokens.
    """
    combinations = dict.fromkeys(questions, combine if isinstance(combine, str) else "any")
    combinations |= {} if isinstance(combine, str) else combine
    if len(combinations) > len(questions) or not {*combinations.values()} <= {"any", "all"}:
        raise levsgl.RequestError(
            f"combine must be 'any' or 'all', for known questions: {combine!r:.80}"
        )
    if not isinstance(text, str) or window_tokens < 1:
        raise levsgl.RequestError("scan_document requires a string as text, and window_tokens >= 1")
    overhead = levsgl.count_tokens(s, "", questions)
    if any(dict(question).get("type") != "noul" for question in questions.values()):
        raise levsgl.RequestError("scan_document requires Nouls, since only those can be combined")
    if any(dict(x).get("x_max_error") or dict(x).get("x_coverage") for x in questions.values()):
        raise levsgl.RequestError("scan_document cannot keep a guarantee over several windows")
    available_count = int(_MAX_CONTEXT_FRACTION * (levsgl.get_max_tokens(s) - overhead))
    window_tokens = max(1, min(window_tokens, available_count))
    windows: dict[str, list[Window]] = {name: [] for name in questions}
    wave_size = max(1, _MAX_WAVE_TOKENS // (window_tokens + overhead * len(questions)))
    for spans in batched(_iter_windows(s, text, window_tokens), wave_size):
        branches = []
        for fork, (start, end) in zip(s.fork(len(spans)), spans, strict=True):
            levsgl.read(fork, text[start:end].strip())
            for branch, name in zip(fork.fork(len(questions)), questions, strict=True):
                levsgl.ask(branch, name, questions[name])
                branches.append((branch, name, start, end))
        for branch, name, start, end in branches:
            answer = levsgl.answer(branch, name)
            assert answer.type == "noul"
            windows[name].append(Window(start, end, answer.noul))
    return {
        name: _combine_windows(windows[name], combinations[name] == "any", threshold)
        for name in questions
    }


def _combine_windows(windows: list[Window], is_any: bool, threshold: float) -> Finding:
    ranking = sorted(windows, key=lambda window: window.probability, reverse=is_any)
    evidence = [window for window in ranking if (window.probability >= threshold) == is_any]
    return Finding(bool(evidence) == is_any, ranking[0].probability, evidence, windows)


def _iter_windows(s: ProgramState, text: str, max_tokens: int) -> Iterator[tuple[int, int]]:
    """Yield spans of whole sentences. Each repeats the last eighth of the previous one."""
    window: list[tuple[int, int, int]] = []
    token_count = 0
    for piece in _iter_pieces(s, text, max(1, max_tokens // 4)):
        if window and token_count + piece[2] > max_tokens:
            yield window[0][0], window[-1][1]
            while len(window) > 1 and token_count - window[0][2] >= _OVERLAP_FRACTION * max_tokens:
                token_count -= window.pop(0)[2]
        window.append(piece)
        token_count += piece[2]
    yield window[0][0], window[-1][1]


def _iter_pieces(s: ProgramState, text: str, max_tokens: int) -> Iterator[tuple[int, int, int]]:
    """Yield the start, end and token count of each sentence, or of each part of a long one."""
    overhead, spans = levsgl.count_tokens(s, ""), split_sentences(text)[::-1]
    while spans:
        start, end = spans.pop()
        # A span that is surely too long is not counted, which keeps the whole linear.
        token_count = max_tokens + 1
        if end - start <= 32 * max_tokens:
            token_count = max(1, levsgl.count_tokens(s, text[start:end]) - overhead)
        if token_count <= max_tokens or end - start == 1:
            yield start, end, token_count
            continue
        middle = (start + end) // 2
        middle = text.rfind(" ", max(start, middle - 32), middle) + 1 or middle
        spans += (middle, end), (start, middle)
