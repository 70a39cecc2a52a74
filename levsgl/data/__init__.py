"""Readers and writers of CSV and JSON Lines files, and label parsing."""
