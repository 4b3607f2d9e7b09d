"""Coding agents: running a maker's own program as a step, and reading its events."""
