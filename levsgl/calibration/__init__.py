"""Maps label logprobs to calibrated probabilities. It has no dependency on a tokenizer."""
