"""Rondel's own part of an `optimize`."""
