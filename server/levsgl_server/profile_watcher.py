"""Reloads the calibration profile when its file changes, or on request."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

from levsgl.calibration.profile import Profile
from levsgl.errors import LevsglError

_POLL_INTERVAL_SECONDS = 1.0

_logger = logging.getLogger("levsgl.server")


class ProfileWatcher:
    def __init__(
        self, path: Path, apply_profile: Callable[[Profile], None], on_failure: Callable[[], None]
    ) -> None:
        """`apply_profile` raises `LevsglError` to reject a profile, and then changes nothing."""
        self._path, self._apply_profile, self._on_failure = path, apply_profile, on_failure
        self._reload_event, self._is_closed = threading.Event(), False
        threading.Thread(target=self._run_loop, name="levsgl-profile", daemon=True).start()

    def request_reload(self) -> None:
        self._reload_event.set()

    def close(self) -> None:
        self._is_closed = True
        self._reload_event.set()

    def _run_loop(self) -> None:
        # Unknown at first, because the file may have changed while the model was loading.
        loaded_version: object = None
        while True:
            is_requested = self._reload_event.wait(_POLL_INTERVAL_SECONDS)
            self._reload_event.clear()
            if self._is_closed:
                return
            if (version := self._get_file_version()) != loaded_version or is_requested:
                loaded_version = version
                try:
                    self._apply_profile(Profile.load(self._path))
                except LevsglError as error:
                    _logger.error("the previous profile stays in force: %s", error)
                    self._on_failure()

    def _get_file_version(self) -> tuple[int, ...]:
        try:
            status = self._path.stat()
        except OSError:
            return ()
        return status.st_ino, status.st_size, status.st_mtime_ns
