"""Find the sentences that moved an answer, by leaving each one out."""

from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from html import escape
from itertools import batched
from typing import Any, NamedTuple

import sglang as sgl
from pydantic_core import to_jsonable_python
from sglang.lang.interpreter import ProgramState

import levsgl
from levsgl_programs.sentences import split_sentences

type FieldPath = tuple[str | int, ...]


class Influence(NamedTuple):
    text: str
    start: int
    end: int
    """Character offsets in the state, or in its string at `path`."""
    effect: float
    """The answer's probability, minus its probability without this text."""
    path: FieldPath = ()
    """The keys and indices that lead to the text in a JSON state."""


class Explanation(list[Influence]):
    """The spans of a state, the most influential first."""

    option: str
    """The answer on the whole state."""
    probability: float

    def _repr_html_(self) -> str:
        scale = max((abs(span.effect) for span in self), default=0) or 1
        paragraphs: dict[FieldPath, str] = {}
        for span in sorted(self, key=lambda span: (str(span.path), span.start)):
            colour = "16,185,129" if span.effect > 0 else "239,68,68"
            style = f"background:rgba({colour},{0.6 * abs(span.effect) / scale:.2f})"
            label = f"<small>{escape('.'.join(map(str, span.path)))}</small> " * bool(span.path)
            paragraphs[span.path] = paragraphs.get(span.path, label) + (
                f'<span style="{style}" title="{span.effect:+.3f}">{escape(span.text)}</span>'
            )
        body = "".join(f'<p style="white-space:pre-wrap">{x}</p>' for x in paragraphs.values())
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><b>{escape(self.option)}</b>, '
            f"{self.probability:.3f}{body}<small>Green supports the answer, and red opposes it. "
            "Point at a sentence for its effect.</small></div>"
        )


@sgl.function
def explain_answer(
    s: ProgramState, state: levsgl.State, question: Any, max_spans: int = 16
) -> Explanation:
    """Return the effect of each sentence of `state` on the answer to `question`, in one wave.

    Adjacent sentences are left out together, and share an effect, if there are over `max_spans`.
    """
    if max_spans < 1:
        raise levsgl.RequestError(f"explain_answer requires max_spans >= 1; got {max_spans}")
    levsgl.count_tokens(s, state)  # Raises levsgl's own error for a state that is not JSON.
    content = to_jsonable_python(state, by_alias=False)
    sentences = [
        (path, text, start, end)
        for path, text in _iter_texts(content, ())
        for start, end in split_sentences(text)
    ]
    groups = list(map(_merge_sentences, batched(sentences, -(-len(sentences) // max_spans) or 1)))
    forks = s.fork(1 + len(groups))
    variants = [content, *(reduce(_remove_span, group, content) for group in groups)]
    for fork, variant in zip(forks, variants, strict=True):
        levsgl.read(fork, variant)
        levsgl.ask(fork, "answer", question)
    original, *others = (_get_probabilities(levsgl.answer(fork, "answer")) for fork in forks)
    option = max(original, key=original.__getitem__)
    explanation = Explanation(
        span._replace(effect=original[option] - other[option])
        for group, other in zip(groups, others, strict=True)
        for span in group
    )
    explanation.sort(key=lambda span: -abs(span.effect))
    explanation.option, explanation.probability = option, original[option]
    return explanation


def _get_probabilities(answer: levsgl.Answer) -> dict[str, float]:
    if answer.type == "noul":
        return {"true": answer.noul, "false": 1 - answer.noul}
    return {str(option): probability for option, probability in answer.probabilities.items()}


def _iter_texts(value: object, path: FieldPath) -> Iterator[tuple[FieldPath, str]]:
    """Yield the strings of `value`. In JSON, one ASCII word is a name or an id, not prose."""
    if isinstance(value, str) and (not path or " " in value.strip() or not value.isascii()):
        yield path, value
    elif isinstance(value, Mapping | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _iter_texts(item, (*path, key))


def _merge_sentences(sentences: Iterable[tuple[FieldPath, str, int, int]]) -> list[Influence]:
    """Return one span for each string that the adjacent `sentences` belong to."""
    spans: dict[FieldPath, Influence] = {}
    for path, text, start, end in sentences:
        start = spans[path].start if path in spans else start
        spans[path] = Influence(text[start:end], start, end, 0.0, path)
    return list(spans.values())


def _remove_span(value: Any, span: Influence, depth: int = 0) -> Any:
    if depth == len(span.path):
        # The last sentence takes the space before it along.
        before, after = value[: span.start], value[span.end :]
        return before + after if after else before.rstrip()
    copy, key = value.copy(), span.path[depth]
    copy[key] = _remove_span(value[key], span, depth + 1)
    return copy
