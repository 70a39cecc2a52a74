"""The decider, limits, pins and metrics of one API key, isolated from those of other keys."""

import secrets
from dataclasses import dataclass

from levsgl.decider import Decider
from levsgl_server.capacity import divide_capacity
from levsgl_server.metrics import ServerMetrics
from levsgl_server.request_limits import RequestLimiter
from levsgl_server.settings import MAX_BUFFERED_BYTES, ServerSettings
from levsgl_server.states import PinnedStateStore


@dataclass
class Caller:
    decider: Decider
    """Replaced when the profile is reloaded."""
    limiter: RequestLimiter
    metrics: ServerMetrics
    states: PinnedStateStore


def create_callers(
    decider: Decider, settings: ServerSettings, server_metrics: ServerMetrics
) -> list[Caller]:
    """Return one caller for each distinct key in `settings`, or a single one without keys."""
    key_count = max(1, len(set(settings.keys)))
    # Each key's quota is fixed, so a quota error reveals nothing about other keys' pins.
    max_pinned_tokens = decider.engine.pin_capacity and decider.engine.pin_capacity // key_count
    shares = (divide_capacity(x, key_count) for x in (settings.max_requests, MAX_BUFFERED_BYTES))
    return [
        Caller(
            decider.partitioned(secrets.token_hex(16)) if key_count > 1 else decider,
            RequestLimiter(request_share, byte_share),
            ServerMetrics(server_metrics) if key_count > 1 else server_metrics,
            PinnedStateStore(settings.max_states, max_pinned_tokens),
        )
        for request_share, byte_share in zip(*shares, strict=True)
    ]
