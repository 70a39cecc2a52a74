"""Requests, responses and traces: plain data."""
