"""The engine that runs on an SGLang server."""
