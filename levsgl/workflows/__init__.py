"""Whole jobs on a decider or an endpoint: batch, calibrate, train, benchmark and diagnostics."""
