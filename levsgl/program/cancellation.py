"""The deadline and the cancellation flag of one call."""

import math
import threading
import time
from concurrent.futures import CancelledError, Future
from typing import Any

from levsgl.errors import DeadlineError, RequestError, StoppedError


class CancellationToken:
    def __init__(self, timeout: float | None = None) -> None:
        """`timeout` is in seconds from now. None means no deadline."""
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise RequestError(f"timeout must be a positive number of seconds, not {timeout!r}")
        self._timeout = timeout
        self._deadline = time.monotonic() + min(timeout or math.inf, threading.TIMEOUT_MAX / 2)
        self._is_cancelled = False
        self._pending_futures: set[Future[Any]] = set()

    def cancel(self) -> None:
        """Cancel the pending engine calls, and make later ones raise. Thread-safe."""
        self._is_cancelled = True
        for future in self._pending_futures.copy():
            future.cancel()

    def raise_if_cancelled(self) -> None:
        """Raise `StoppedError` after `cancel`, or `DeadlineError` after the deadline."""
        if self._is_cancelled:
            raise StoppedError("the call was cancelled")
        if time.monotonic() > self._deadline:
            raise self._build_deadline_error()

    def _build_deadline_error(self) -> DeadlineError:
        return DeadlineError(f"no answer within the timeout of {self._timeout} s")

    def wait_for_result[T](self, future: Future[T]) -> T:
        """Return the result of `future`. On cancellation or timeout, cancel it and raise."""
        self._pending_futures.add(future)
        try:
            self.raise_if_cancelled()
            return future.result(self._deadline - time.monotonic())
        except CancelledError:
            raise StoppedError("the call was cancelled") from None
        except TimeoutError:
            raise self._build_deadline_error() from None
        finally:
            future.cancel()
            self._pending_futures.discard(future)
