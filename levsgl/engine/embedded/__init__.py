"""The engine that runs in the caller's process, on torch and transformers."""
