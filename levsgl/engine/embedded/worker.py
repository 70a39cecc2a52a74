"""The thread that owns a model and its cache."""

import atexit
import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from levsgl.engine.base import CacheScope, Engine, ReleasePin, ScoringOutput, ScoringPrompt, Tokens
from levsgl.engine.embedded.scoring_request import ScoringRequest
from levsgl.errors import StoppedError


class WorkerEngine(Engine):
    """Advances all requests one bounded step at a time, on a thread of its own."""

    def __init__(self, longrope_threshold: int | None = None) -> None:
        self._longrope_threshold = longrope_threshold
        self._requests: list[ScoringRequest] = []
        self._pending_actions: list[Callable[[], None]] = []
        self._condition = threading.Condition()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run_loop, name="levsgl-engine", daemon=True)
        self._thread.start()
        # A daemon thread that is inside torch when the interpreter exits aborts the process.
        atexit.register(self.close)

    @abstractmethod
    def _run_step(self, requests: list[ScoringRequest]) -> None:
        """Advance `requests`, given oldest first, by one forward pass."""

    @abstractmethod
    def _release_request(self, request: ScoringRequest) -> None:
        """Release what a finished or cancelled `request` holds."""

    @abstractmethod
    def _release_model(self) -> None: ...

    def score(self, rows: Sequence[ScoringPrompt], scope: CacheScope) -> Future[ScoringOutput]:
        return self._submit_request(ScoringRequest(rows, scope, self._longrope_threshold))

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify()
        self._thread.join()
        atexit.unregister(self.close)

    def _submit_pin(self, tokens: Tokens, scope: CacheScope) -> Future[ReleasePin]:
        prompts = [ScoringPrompt(tokens, (), ())]
        request = ScoringRequest(prompts, scope, self._longrope_threshold, is_pin=True)
        return self._submit_request(request)

    def _submit_request(self, request: ScoringRequest) -> Future[Any]:
        if not self._post_action(lambda: self._requests.append(request)):
            raise StoppedError("the decider is closed")
        return request.future

    def _post_action(self, action: Callable[[], None]) -> bool:
        """Run `action` on the engine's thread, between steps. False if the engine is closed."""
        with self._condition:
            if not self._is_closed:
                self._pending_actions.append(action)
                self._condition.notify()
            return not self._is_closed

    def _run_loop(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(
                    lambda: self._is_closed or self._pending_actions or self._requests
                )
                actions, self._pending_actions = self._pending_actions, []
                is_closed = self._is_closed
            for action in actions:
                action()
            if is_closed:
                break
            for request in [request for request in self._requests if request.future.done()]:
                self._requests.remove(request)
                self._release_request(request)
            try:
                if self._requests:
                    self._run_step(self._requests)
            except Exception as error:
                for request in self._requests:
                    request.set_error(error)
        for request in self._requests:
            request.set_error(StoppedError("the decider is closed"))
        self._release_model()
