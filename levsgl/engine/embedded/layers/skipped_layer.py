"""A placeholder for a decoder layer whose output is already known."""

from torch import Tensor, nn


class SkippedLayer(nn.Module):
    """It keeps the later layers at their indices, which select their masks and embeddings."""

    def __init__(self, output: Tensor) -> None:
        super().__init__()
        self._output = output

    def forward(self, *_: object, **__: object) -> Tensor:
        return self._output
