"""Spaces the requests of all threads after a server reports a rate limit."""

import threading
import time

from levsgl.errors import StoppedError

_MIN_INTERVAL_SECONDS = 0.01
_MAX_INTERVAL_SECONDS = 10.0
_INTERVAL_DECAY = 0.98


class RateLimiter:
    """Each rejection doubles the interval between requests, and each success shortens it."""

    def __init__(self) -> None:
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._interval_seconds = 0.0
        self._next_request_time = self._last_slowdown_time = 0.0
        self.last_success_time = 0.0
        """On the clock of `time.monotonic`."""

    def acquire(self) -> float:
        """Wait until a request may be sent, and return that time."""
        delay_seconds = 0.0
        while not self._closed.wait(delay_seconds):
            with self._lock:
                now = time.monotonic()
                if (delay_seconds := self._next_request_time - now) <= 0:
                    self._next_request_time = now + self._interval_seconds
                    return now
        raise StoppedError("the endpoint client is closed")

    def record_success(self) -> None:
        with self._lock:
            self.last_success_time = time.monotonic()
            self._interval_seconds *= _INTERVAL_DECAY

    def record_rejection(self, request_time: float, delay_seconds: float) -> bool:
        """Hold every request for `delay_seconds`, and return whether the interval was raised.

        `request_time` is what `acquire` returned. Requests in flight together count as one.
        """
        with self._lock:
            now = time.monotonic()
            if is_new_rejection := request_time >= self._last_slowdown_time:
                self._last_slowdown_time = now
                self._interval_seconds = min(
                    max(2 * self._interval_seconds, _MIN_INTERVAL_SECONDS), _MAX_INTERVAL_SECONDS
                )
            self._next_request_time = max(self._next_request_time, now + delay_seconds)
            return is_new_rejection

    def close(self) -> None:
        """Make every current and later `acquire` raise `StoppedError`."""
        self._closed.set()
