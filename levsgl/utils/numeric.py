"""Softmax on short lists, where pure Python is faster than an array library."""

import math
from collections.abc import Sequence


def log_softmax(logits: Sequence[float]) -> list[float]:
    max_logit = max(logits)
    log_normalizer = max_logit + math.log(sum(math.exp(logit - max_logit) for logit in logits))
    return [logit - log_normalizer for logit in logits]


def softmax(logits: Sequence[float]) -> list[float]:
    max_logit = max(logits)
    weights = [math.exp(logit - max_logit) for logit in logits]
    normalizer = sum(weights)
    return [weight / normalizer for weight in weights]
