"""Keeps a model's int8 weights and their measured accuracy in the user's cache directory."""

import shutil
from contextlib import suppress
from pathlib import Path

import platformdirs
from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from levsgl.engine.embedded.layers.int8_linear import QuantizedWeight
from levsgl.errors import DataError
from levsgl.utils.files import read_model, write_atomically

CACHE_DIRECTORY = platformdirs.user_cache_path("levsgl", appauthor=False) / "int8"
_MAX_CACHED_MODEL_COUNT = 3


class Int8Accuracy(BaseModel):
    """The largest change among a prompt's label probabilities."""

    mean_drift: float
    """From float32 to int8, averaged over the prompts."""
    max_batch_variation: float
    """From a prompt among others to the same prompt alone."""


class Int8Cache:
    """Everything here can be computed again, so a failed read or write is not an error."""

    def __init__(self, key: str) -> None:
        self._accuracy_path = CACHE_DIRECTORY / f"{key}.json"
        self._weights_directory = CACHE_DIRECTORY / key

    def read_accuracy(self) -> Int8Accuracy | None:
        with suppress(DataError):
            return read_model(Int8Accuracy, self._accuracy_path, "record of an int8 check")
        return None

    def write_accuracy(self, accuracy: Int8Accuracy) -> None:
        with suppress(DataError):
            write_atomically(self._accuracy_path, accuracy.model_dump_json())

    def mark_used_and_evict(self) -> None:
        """Mark these weights as the most recently used, and delete the least recently used."""
        with suppress(OSError):
            CACHE_DIRECTORY.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._weights_directory.mkdir(exist_ok=True)
            self._weights_directory.touch()
            directories = sorted(CACHE_DIRECTORY.glob("*/"), key=lambda x: -x.stat().st_mtime_ns)
            for directory in directories[_MAX_CACHED_MODEL_COUNT:]:
                shutil.rmtree(directory)

    def read_weight(self, name: str) -> QuantizedWeight | None:
        with suppress(OSError, SafetensorError):
            return QuantizedWeight(**load_file(self._get_weight_path(name)))
        return None

    def write_weight(self, name: str, weight: QuantizedWeight) -> None:
        with suppress(DataError):
            write_atomically(self._get_weight_path(name), save(weight._asdict()))

    def delete_weights(self) -> None:
        shutil.rmtree(self._weights_directory, ignore_errors=True)

    def _get_weight_path(self, name: str) -> Path:
        return self._weights_directory / f"{name}.safetensors"
