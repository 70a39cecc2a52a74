"""Renders results, traces and reports for terminals, notebooks and HTML pages."""
