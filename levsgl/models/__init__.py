"""Checkpoints, their identity and weights, and the model families that have a fast path."""
