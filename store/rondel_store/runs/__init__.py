"""Runs and all that they record."""
