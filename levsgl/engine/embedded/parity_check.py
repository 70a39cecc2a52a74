"""Compares a fast path with the model's own forward pass, on the device that will run it."""

import random
from collections.abc import Callable, Sequence
from itertools import batched

import torch
from torch import Tensor
from transformers import PreTrainedModel

from levsgl.engine.base import ScoringPrompt, Tokens
from levsgl.errors import get_first_line

type ScorePrompts = Callable[[Sequence[ScoringPrompt]], list[list[float]]]

MIN_PARITY_SLOT_COUNT = 512
"""The cache capacity that the check's prompts need."""

PARITY_PREFIX_LENGTH = 130

_LABEL_COUNT = 256
_SUFFIX_LENGTHS = (24, 20, 28, 30, 12, 18, 16, 36, 22)
# Relative to the logits' norm. bfloat16 rounding comes to about 0.03, and branches that attend to
# each other to over 0.2.
_MAX_FLOAT32_ERROR, _MAX_HALF_PRECISION_ERROR = 0.01, 0.1


class ParityCheck:
    """Three batches of three branches on one prefix: one cold, then two cached."""

    @torch.inference_mode()
    def __init__(
        self, model: PreTrainedModel, max_float32_error: float = _MAX_FLOAT32_ERROR
    ) -> None:
        """Compute the expected logits with `model`, which must not have been converted yet."""
        generator = random.Random(0)
        token_ids = range(model.config.get_text_config().vocab_size // 2)

        def sample_tokens(token_count: int) -> Tokens:
            return tuple(generator.choices(token_ids, k=token_count))

        prefix, label_token_ids = sample_tokens(PARITY_PREFIX_LENGTH), sample_tokens(_LABEL_COUNT)
        self._prompts = [
            ScoringPrompt(prefix, sample_tokens(suffix_length), label_token_ids)
            for suffix_length in _SUFFIX_LENGTHS
        ]
        input_ids = [
            torch.tensor([prefix + prompt.suffix], device=model.device) for prompt in self._prompts
        ]
        logits = [model(ids, use_cache=False, logits_to_keep=1).logits[0, -1] for ids in input_ids]
        self._expected_logits = _center_rows(torch.stack(logits)[:, label_token_ids].float().cpu())
        is_float32 = model.dtype == torch.float32
        self._max_error = max_float32_error if is_float32 else _MAX_HALF_PRECISION_ERROR

    def find_mismatch(self, score_prompts: ScorePrompts) -> str | None:
        """Return why the logprobs from `score_prompts` cannot be trusted, or None if they can."""
        try:
            logprobs = [row for batch in batched(self._prompts, 3) for row in score_prompts(batch)]
        except Exception as error:
            return f"it failed with {get_first_line(error)}"
        logit_errors = _center_rows(torch.tensor(logprobs)) - self._expected_logits
        errors = logit_errors.norm(dim=1) / self._expected_logits.norm(dim=1)
        # The two worst rows are ignored, since rounding can route a token to another expert.
        error_quantile = errors.quantile(0.75)
        if error_quantile < self._max_error:
            return None
        return f"its logits differ from a plain forward pass by {error_quantile:.1%}"


def _center_rows(logits: Tensor) -> Tensor:
    return logits - logits.mean(-1, keepdim=True)
