"""The interface that deciders and endpoint clients share."""

from typing import Protocol

from levsgl.protocol.request import Effort, Questions, State
from levsgl.protocol.response import Result


class Answerer(Protocol):
    def system_one(
        self, state: State, questions: Questions, *, effort: Effort = ..., orders: int = ...
    ) -> Result: ...

    def close(self) -> None: ...
