"""Scoring a decider or an endpoint against labels."""
