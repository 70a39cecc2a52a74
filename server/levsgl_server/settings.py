"""The server's access control settings and resource limits."""

import ipaddress
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from levsgl.errors import LevsglError
from levsgl.protocol.error_policy import ErrorPolicy

MAX_BODY_BYTES = 32 * 2**20
MAX_BUFFERED_BYTES = 8 * MAX_BODY_BYTES
MAX_JSON_VALUES = 262_144
BODY_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class FallbackSettings:
    url: str
    key: str | None = field(default=None, repr=False)
    model: str = "jev-latest"
    timeout_seconds: float = 5.0

    def __post_init__(self) -> None:
        if not self.url.startswith(("http://", "https://")) or not self.timeout_seconds > 0:
            raise LevsglError("--fallback needs an http or https URL, and a positive timeout")


@dataclass(frozen=True)
class ServerSettings:
    host: str = "127.0.0.1"
    keys: tuple[str, ...] = field(default=(), repr=False)
    open_to_network: bool = False
    """Allows a host other than loopback with no key."""
    allowed_hosts: tuple[str, ...] = ()
    """Names, besides localhost, by which clients with no key may call the server."""
    max_requests: int = 256
    """The maximum count of requests in flight."""
    max_states: int = 16
    """The maximum count of pinned states for each key."""
    metrics_key: str | None = field(default=None, repr=False)
    """Reads the metrics of the whole server, and nothing else."""
    policy: ErrorPolicy = field(default_factory=ErrorPolicy)
    fallback: FallbackSettings | None = None
    profile_path: Path | None = None
    """The profile to reload when its file changes."""
    log_path: Path | None = None
    max_log_bytes: int = 100 * 2**20

    def __post_init__(self) -> None:
        if not all(key.strip() for key in self.keys):
            raise LevsglError("an API key is empty")
        if self.metrics_key is not None and (
            not (self.keys and self.metrics_key.strip()) or self.metrics_key in self.keys
        ):
            raise LevsglError("--metrics-key needs --api-key, and must differ from every such key")
        if not (self.keys or self.open_to_network or is_loopback(self.host)):
            raise LevsglError(
                f"serving on {self.host!r} would allow unauthenticated network access; "
                "set --api-key (or LEVSGL_API_KEY), or pass --open-to-network"
            )


def build_settings(
    options: Mapping[str, Any], host: str, keys: Sequence[str], metrics_key: str | None = None
) -> ServerSettings:
    """Return the settings in `options`, which `levsgl serve` and `levsgl launch` both parse."""
    fallback = None
    if (url := options["fallback"]) is not None:
        key = os.environ.get("LEVSGL_FALLBACK_KEY")
        fallback = FallbackSettings(
            url, key, options["fallback_model"], options["fallback_timeout"]
        )
    has_profile = options["calibration"] not in (None, "none")
    return ServerSettings(
        host,
        tuple(keys),
        options["open_to_network"],
        tuple(options["allow_host"]),
        metrics_key=metrics_key,
        policy=ErrorPolicy.from_pairs(options["max_error"]),
        fallback=fallback,
        profile_path=Path(options["calibration"]) if has_profile else None,
        log_path=None if options["log"] is None else Path(options["log"]),
        max_log_bytes=options["log_max_mib"] * 2**20,
    )


def read_environment_keys() -> tuple[str, ...]:
    """Return the comma-separated keys in `LEVSGL_API_KEY`, including empty ones."""
    value = os.environ.get("LEVSGL_API_KEY")
    return () if value is None else tuple(key.strip() for key in value.split(","))


def is_loopback(host: str) -> bool:
    return host == "localhost" or (is_ip_address(host) and ipaddress.ip_address(host).is_loopback)


def is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
