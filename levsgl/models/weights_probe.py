"""Fixed prompts whose answers tell apart weights that cannot be read."""

from levsgl.models.identity import ModelIdentity
from levsgl.protocol.answerer import Answerer
from levsgl.protocol.request import parse_questions

# Stored identities hold the answers, so these must never change. None has a correct answer,
# which keeps the probabilities away from 0 and 1, where all models agree.
_STATE = "Sam wrote on Tuesday: it was fine, I suppose. Maybe next time."
_NOUL_INSTRUCTIONS = (
    "Will Sam come back?",
    "Is Sam older than 35?",
    "Was it about food?",
    "Is Sam being polite?",
)
_CHOICE_OPTIONS = {
    "What does Sam drink?": ("tea", "coffee"),
    "When did Sam write?": ("morning", "evening"),
    "Which pet does Sam have?": ("cat", "dog"),
    "How does Sam feel?": ("bored", "tired"),
}


def fetch_probe_probabilities(answerer: Answerer) -> tuple[float, ...]:
    """Return the probability of each probe question's first option, from one request."""
    nouls = [{"type": "noul", "instructions": text} for text in _NOUL_INSTRUCTIONS]
    choices = [
        {"type": "choice", "instructions": text, "criteria": dict.fromkeys(options)}
        for text, options in _CHOICE_OPTIONS.items()
    ]
    questions = parse_questions({f"q{i}": body for i, body in enumerate([*nouls, *choices])})
    result = answerer.system_one(_STATE, questions)
    return tuple(
        round(result.get_distribution(name, question)[0], 4) for name, question in questions.items()
    )


def add_probe_probabilities(identity: ModelIdentity, answerer: Answerer) -> ModelIdentity:
    """Return `identity` with the probe answers of `answerer`, which must be uncalibrated."""
    probabilities = identity.probe_probabilities or fetch_probe_probabilities(answerer)
    return identity.model_copy(update={"probe_probabilities": probabilities})
