"""Runs as people read them, for the CLI and for scripts."""
