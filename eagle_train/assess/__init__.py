"""Measure a head, and check it."""
