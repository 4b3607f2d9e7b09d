"""Runs as people read them in a terminal, for the CLI and for scripts."""
