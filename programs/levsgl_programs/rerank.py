"""Order passages by how well they answer a query. The query is the shared prefix."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import sglang as sgl
from sglang.lang.interpreter import ProgramState

import levsgl


class Ranked(NamedTuple):
    passage: str
    probability: float
    place: int
    """The passage's index in `passages`."""


@sgl.function
def rerank(s: ProgramState, query: str, passages: Sequence[str]) -> list[Ranked]:
    """Return `passages` by descending probability that each answers `query`."""
    if isinstance(passages, str):
        raise levsgl.RequestError(
            f"rerank requires a list as passages; got the string {passages!r:.40}"
        )
    levsgl.read(s, query)
    forks = s.fork(len(passages))
    for fork, passage in zip(forks, passages, strict=True):
        instructions = f'Is the text answered by this passage: "{passage}"?'
        levsgl.ask(fork, "relevant", levsgl.Noul(instructions=instructions))
    answers = [cast(levsgl.NoulAnswer, levsgl.answer(fork, "relevant")) for fork in forks]
    ranking = [Ranked(passages[i], answer.noul, i) for i, answer in enumerate(answers)]
    return sorted(ranking, key=lambda entry: -entry.probability)
