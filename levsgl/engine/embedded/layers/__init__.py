"""Layers that replace or extend a transformers model's own, to run it over a token tree."""
