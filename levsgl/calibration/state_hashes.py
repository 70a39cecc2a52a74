"""A set of states, stored without their text as one string of fixed-length hashes."""

import hashlib
from collections.abc import Iterable

from levsgl.calibration.observation import Observation

_HASH_LENGTH = 12


def hash_state(observation: Observation) -> str:
    return hashlib.sha256(observation.group.encode()).hexdigest()[:_HASH_LENGTH]


def encode_state_hashes(observations: Iterable[Observation]) -> str:
    return "".join(sorted(set(map(hash_state, observations))))


def decode_state_hashes(encoded_hashes: str) -> set[str]:
    starts = range(0, len(encoded_hashes), _HASH_LENGTH)
    return {encoded_hashes[start : start + _HASH_LENGTH] for start in starts}
