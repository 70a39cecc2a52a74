"""The System One protocol over HTTP: translation, authentication and limits around a decider.

Nothing is imported here, because every SGLang launch imports the plugin's entry point.
"""
