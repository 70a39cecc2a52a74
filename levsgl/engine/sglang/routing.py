"""The routing key, which selects a router's worker and a server's data-parallel rank."""

from dataclasses import dataclass

from levsgl.engine.base import Tokens

_MAX_STATE_TOKENS = 128
# A prefix omits a state's last tokens, so one this short cannot tell states apart.
_MIN_STATE_TOKENS = 8


@dataclass(frozen=True)
class RoutingPolicy:
    fixed_token_count: int = 0
    """The token count of the template text that precedes every state."""
    is_state_first: bool = True

    def compute_key(self, prefix: Tokens, suffix: Tokens = ()) -> int:
        """Hash the start of the state, so that a growing state keeps its worker."""
        if not self.is_state_first:
            return _hash_tokens(prefix + suffix)
        has_state = len(prefix) >= self.fixed_token_count + _MIN_STATE_TOKENS
        tokens = prefix if has_state else prefix + suffix
        return _hash_tokens(tokens[: self.fixed_token_count + _MAX_STATE_TOKENS])


def _hash_tokens(tokens: Tokens) -> int:
    # Integer hashes are equal in every process, so all clients choose the same worker.
    return hash(tokens) & 0xFFFFFFFFFFFF
