"""Training a dual-exit LoRA adapter, and exporting it for SGLang."""
