"""Decisions as SGLang programs, and the executor that batches their selects."""
