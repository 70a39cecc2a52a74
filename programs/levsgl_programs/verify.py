"""Check claims against a source, which is read once for all of them."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import sglang as sgl
from sglang.lang.interpreter import ProgramState

import levsgl

# The keys are the options in the prompt: models assign them more probability than the verdicts.
VERDICTS = {"true": "supported", "false": "contradicted", "unknown": "not stated"}


class ClaimVerdict(NamedTuple):
    claim: str
    verdict: str
    probabilities: dict[str, float]


@sgl.function
def verify(s: ProgramState, source: levsgl.State, claims: Sequence[str]) -> list[ClaimVerdict]:
    """Return whether `source` supports, contradicts or does not state each of `claims`."""
    if isinstance(claims, str):
        raise levsgl.RequestError(
            f"verify requires a list as claims; got the string {claims!r:.40}"
        )
    levsgl.read(s, source)
    forks = s.fork(len(claims))
    for fork, claim in zip(forks, claims, strict=True):
        instructions = f'According to the text, is this true, false or unknown: "{claim}"'
        levsgl.ask(
            fork,
            "verdict",
            levsgl.Choice(instructions=instructions, criteria=dict.fromkeys(VERDICTS)),
        )
    answers = [cast(levsgl.ChoiceAnswer, levsgl.answer(fork, "verdict")) for fork in forks]
    return [
        ClaimVerdict(
            claim,
            VERDICTS[answer.choice],
            {VERDICTS[option]: probability for option, probability in answer.probabilities.items()},
        )
        for claim, answer in zip(claims, answers, strict=True)
    ]
