"""Engines turn token ids into label logprobs. They never see a question."""
