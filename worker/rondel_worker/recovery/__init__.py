"""Noticing that a worker is lost, and taking over its work."""
