"""What saved runs and resume records need from a decider or an endpoint client."""

from collections.abc import Iterable
from typing import Protocol, Self

from levsgl.calibration.calibrator import Calibrator
from levsgl.calibration.profile import Profile
from levsgl.errors import EngineError
from levsgl.models.identity import ModelIdentity, are_probes_close
from levsgl.models.weights_probe import fetch_probe_probabilities
from levsgl.protocol.answerer import Answerer
from levsgl.protocol.request import Effort, Question


class IdentifiedAnswerer(Answerer, Protocol):
    @property
    def identity(self) -> ModelIdentity: ...

    @property
    def profile(self) -> Profile | None: ...

    def has_revised_codes(self, question: Question) -> bool:
        """Whether the label codes of `question` differ from those that levsgl 0.1 gave it."""

    def with_hidden_states(self, exit_depths: Iterable[int] = ...) -> Self:
        """Return an answerer whose results keep hidden states, where it can read them."""

    def get_calibrator(self, effort: Effort = ..., orders: int = ...) -> Calibrator | None:
        """Return the calibrator that it applies, or None if that is on a server."""


def fetch_identity(answerer: IdentifiedAnswerer) -> ModelIdentity:
    """Return the identity to store for `answerer`, probing it if its weights are unverified."""
    identity = answerer.identity
    if identity.is_verified or identity.probe_probabilities:
        return identity
    first_probabilities, second_probabilities = (
        fetch_probe_probabilities(answerer) for _ in range(2)
    )
    # An endpoint that samples its answers would never match its own record.
    probabilities = (
        first_probabilities if are_probes_close(first_probabilities, second_probabilities) else None
    )
    # Read again, because an endpoint's identity includes the model name in its responses.
    return answerer.identity.model_copy(update={"probe_probabilities": probabilities})


def check_weights_unchanged(answerer: IdentifiedAnswerer, identity: ModelIdentity) -> None:
    """Raise `EngineError` if an endpoint no longer gives the probe answers in `identity`."""
    if not (identity.endpoint and identity.probe_probabilities):
        return
    if are_probes_close(identity.probe_probabilities, fetch_probe_probabilities(answerer)):
        return
    # An endpoint that samples its answers has no probe answers, and is not compared.
    probabilities = fetch_identity(answerer).probe_probabilities
    if probabilities and not are_probes_close(identity.probe_probabilities, probabilities):
        raise EngineError(
            f"the model at {identity.endpoint} changed during the run: it answers the probe "
            "prompts differently; discard this run's output and start again"
        )
