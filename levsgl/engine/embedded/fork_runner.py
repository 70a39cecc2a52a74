"""Runs any causal model from a copy of transformers' own cache."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache, PreTrainedModel
from transformers.utils.generic import ModelOutput

from levsgl.engine.base import Tokens
from levsgl.errors import EngineError
from levsgl.models.longrope import get_longrope_threshold, select_longrope_factors


class ModelState(NamedTuple):
    """A model's cache after `length` tokens of one sequence. It is never modified."""

    is_long_context: bool
    length: int = 0
    cache: Cache | None = None


class ForkRunner:
    @torch.inference_mode()
    def __init__(self, model: PreTrainedModel) -> None:
        """Raises `EngineError` if `model` returns no cache, or ignores a part of it."""
        self.model = model
        self.longrope_threshold = get_longrope_threshold(model.config.get_text_config())
        output = model(torch.zeros(1, 2, dtype=torch.long, device=model.device), use_cache=True)
        # A model takes its cache under the name that it has in the output.
        names = [name for name, value in output.items() if isinstance(value, Cache)]
        if not names:
            raise EngineError("no transformers cache in the model's output")
        self._cache_name = names[0]
        short_bytes, long_bytes = (
            sum(
                tensor.nbytes
                for tensor in _iter_tensors(self.extend(ModelState(False), (0,) * n).cache)
            )
            for n in (2, 3)
        )
        self.token_bytes = long_bytes - short_bytes
        self._constant_bytes = short_bytes - 2 * self.token_bytes
        self._check_recurrent_states_are_read()

    def _check_recurrent_states_are_read(self) -> None:
        """Some layers resume from their state for one new token, but from zero for several.

        In the parity check, that error can be smaller than bfloat16's rounding.
        """
        state = self.extend(ModelState(False), (0, 0))
        assert state.cache is not None
        layer_states = [getattr(layer, "recurrent_states", None) for layer in state.cache.layers]
        tensors = list(_iter_tensors(layer_states))
        for tensor in tensors:
            tensor.fill_(torch.nan)
        if tensors and self.compute_logits(state, [(0, 0)]).isfinite().all():
            raise EngineError("a recurrent state that is ignored when several tokens follow")

    def estimate_state_bytes(self, length: int) -> int:
        """Return the size of a state of `length` tokens. With a sliding window it is smaller."""
        return self._constant_bytes + length * self.token_bytes

    def extend(self, state: ModelState, tokens: Tokens) -> ModelState:
        """Return the state after `state` and `tokens`."""
        cache = self._run_branches(state, [tokens])[self._cache_name]
        return ModelState(state.is_long_context, state.length + len(tokens), cache)

    def compute_logits(self, state: ModelState, branches: Sequence[Tokens]) -> Tensor:
        """Return [branches, vocabulary]: the logits after `state` and each of `branches`."""
        logits: Tensor = self._run_branches(state, branches)["logits"]
        return logits[:, -1]

    @torch.inference_mode()
    def _run_branches(self, state: ModelState, branches: Sequence[Tokens]) -> ModelOutput:
        model, device = self.model, self.model.device
        # Recurrent and convolution states are updated in place, so one branch needs a copy too.
        cache = copy.deepcopy(state.cache)
        if cache is not None and len(branches) > 1:
            row_indices = torch.zeros(len(branches), dtype=torch.long, device=device)
            cache.reorder_cache(cast(torch.LongTensor, row_indices))
        # Padding on the right needs no mask: no real token attends to it.
        input_ids = pad_sequence([torch.tensor(tokens) for tokens in branches], True).to(device)
        last_tokens = (list(range(len(branches))), [len(tokens) - 1 for tokens in branches])
        with ExitStack() as stack:
            # Not every model's `logits_to_keep` takes a different position for each row.
            stack.enter_context(
                model.get_output_embeddings().register_forward_pre_hook(
                    lambda _, args: args[0][last_tokens][:, None]
                )
            )
            if threshold := self.longrope_threshold:
                is_long = torch.tensor(state.is_long_context, device=device)
                stack.enter_context(
                    select_longrope_factors(model.get_decoder(), threshold, is_long)
                )
            output: ModelOutput = model(input_ids, use_cache=True, **{self._cache_name: cache})
        return output


def _iter_tensors(value: object) -> Iterator[Tensor]:
    """Yield the tensors in `value` and, recursively, in its items and attributes."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iter_tensors(item)
    elif isinstance(value, dict):
        yield from _iter_tensors(list(value.values()))
    elif hasattr(value, "__dict__") and not callable(value):
        yield from _iter_tensors(vars(value))
